// A second operation gets the planner, the tuner, `explain` and the doctor by having routes. This
// one stores the number of keys, times a weight, as the `lse` of the first row.
#include <thread>

#include "core/support.hpp"
#include "core/validate.hpp"
#include "dispatch/tune.hpp"
#include "tuning/memo.hpp"
#include "tuning/winners.hpp"
#include "verify/doctor.hpp"

namespace foveal::verify {
namespace {

constexpr Operation kCounting{200};
constexpr float kWeight = 3;

struct Counting : Problem {
  explicit Counting(const Call& call) : Problem(validate(call)) { operation = kCounting; }
  float weight = kWeight;
};

/// It is estimated at `Microseconds`, takes `Sleep` milliseconds and is off by `Error`.
template <int Microseconds, int Sleep = 0, int Error = 0>
Route counter(std::string_view name) {
  return {.name = name,
          .evidence = Evidence::hardware,
          .operation = kCounting,
          .serves = kMasksAndScores,
          .unavailable = [](Device) { return Refusal(); },
          .bid =
              [](const Problem& p, const Context&) {
                return p.lse && p.query_tokens() > 0 ? Bid{.seconds = Microseconds * 1e-6}
                                                     : Bid{"it needs a row"};
              },
          .variants = [](const Problem&, const Context&) { return std::vector<Variant>(1); },
          .workspace_bytes = [](const Problem&, Variant, const Context&) { return size_t{0}; },
          .launch =
              [](const Problem& p, Variant, std::byte*, const Context&) {
                std::this_thread::sleep_for(std::chrono::milliseconds(Sleep));
                store(p.lse.data, static_cast<const Counting&>(p).weight * p.max_keys + Error);
              }};
}

class Operations : public WithCacheDir {
 protected:
  void TearDown() override {
    examiners().erase(kCounting);
    clear_tuning();
    WithCacheDir::TearDown();
  }

  const Sample sample_{{.keys = 7}};
  const Counting counting_{sample_.call};
  const Route& attention_route_ = *find_route("cpu.prefill").second;
};

TEST_F(Operations, EachIsPlannedAmongItsOwnRoutes) {
  const std::vector routes{counter<2>("slow"), attention_route_, counter<1>("fast")};
  run(Planner(routes, counting_, "", {}).plan(), counting_, {});
  EXPECT_EQ(load<float>(counting_.lse.data), 21);

  using testing::ElementsAre;
  using testing::Field;
  const Explanation explanation = Planner(routes, counting_, "", {}).explain();
  EXPECT_EQ(explanation.route, "fast");
  EXPECT_THAT(explanation.verdicts,
              ElementsAre(Field(&Verdict::route, "slow"), Field(&Verdict::route, "fast")));
  EXPECT_EQ(Planner(routes, validate(sample_.call), "", {}).plan().route->name, "cpu.prefill");
  EXPECT_THAT(error_from([&] { (void)Planner(routes, counting_, "cpu.prefill", {}).plan(); },
                         ErrorKind::unsupported),
              HasSubstr("cpu.prefill: it computes another operation"));
}

TEST_F(Operations, EachHasItsOwnTunedWinners) {
  struct Count final : tuning::Outputs {
    explicit Count(const Counting& counting) : p(counting) {}
    [[nodiscard]] const Problem& problem() const override { return p; }
    void poison() const override { store(p.lse.data, std::nanf("")); }
    [[nodiscard]] tuning::Sample sample() const override { return {{load<float>(p.lse.data)}}; }
    [[nodiscard]] double tolerance() const override { return 0; }
    const Counting& p;
  };
  const std::vector routes{counter<1, 20>("boastful"), counter<2, 0, 1>("wrong"),
                           counter<3>("modest"), attention_route_};
  const Tuning tuning = tuning::tune_routes(routes, Count(counting_), "", {}, {.time_limit = 1000});
  EXPECT_THAT(tuning.candidates.at(1).skipped, HasSubstr("differs"));
  ++tuning::generation;
  EXPECT_EQ(Planner(routes, counting_, "", {}).plan().route->name, "modest");
  EXPECT_EQ(tuning::stored_winner(routes, validate(sample_.call), "", {}).route, nullptr);
}

TEST_F(Operations, TheDoctorJudgesEachByItsOwnReference) {
  if (FOVEAL_SANITIZE) GTEST_SKIP() << "it draws hundreds of cases";
  examiners()[kCounting] = {
      [](const Sample& sample, const Place& place) -> std::shared_ptr<const Problem> {
        return std::make_shared<Counting>(placed_call(sample.call, place));
      },
      [](const Sample& sample, int64_t /*effort*/) -> std::function<Finding(const Results&)> {
        const Call& host = sample.call;
        return [&host, right = kWeight * validate(host).max_keys](const Results& results) {
          const auto* count = static_cast<const std::byte*>(results.lse.view(*host.lse).data);
          return Finding{load<float>(count) == right ? "" : " miscounted"};
        };
      }};
  EXPECT_TRUE(examine(counter<1>("right"), {}).passed());
  const Checkup wrong = examine(counter<1, 0, 1>("wrong"), {});
  EXPECT_THAT(wrong.failures, testing::Contains(HasSubstr("miscounted")));
}

}  // namespace
}  // namespace foveal::verify
