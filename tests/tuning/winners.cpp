// `tune`, the cache that it fills and what the planner makes of it.
#include "tuning/winners.hpp"

#include <sys/resource.h>

#include <csignal>
#include <fstream>

#include "core/support.hpp"
#include "core/validate.hpp"
#include "dispatch/planner.hpp"
#include "dispatch/tune.hpp"
#include "foveal/foveal.h"
#include "platform/files.hpp"
#include "tuning/memo.hpp"
#include "tuning/store.hpp"

namespace foveal::verify {
namespace {

namespace fs = std::filesystem;
using tuning::load_entry;
using tuning::save_entry;
using tuning::Section;

class TuningCache : public WithCacheDir {
 protected:
  void TearDown() override {
    set_settings({});
    forget();
    WithCacheDir::TearDown();
  }

  /// As a new process with the same cache folder.
  static void forget() { ++tuning::generation; }

  static std::string stderr_of(const std::function<void()>& action) {
    testing::internal::CaptureStderr();
    action();
    return testing::internal::GetCapturedStderr();
  }

  [[nodiscard]] fs::path only_entry() const {
    return *fs::directory_iterator(folder_ / "tuning/routes");
  }

  /// Stores the plan that is estimated slowest as the winner for `kCase`.
  static Plan store_a_winner() {
    const Sample sample(kCase);
    const Problem p = validate(sample.call);
    const Plan last = Planner(p, "", {}).every_plan().back();
    EXPECT_NE(last.route, plan(p, "", {}).route);
    tuning::store_winner(p, "", {}, {last.route, last.variant});
    return last;
  }

  static Plan plan_of(const Case& c) { return plan(validate(Sample(c).call), "", {}); }

  static inline const Case kCase{.queries = 40, .keys = 300, .heads = 4, .kv_heads = 2};
};

TEST_F(TuningCache, TuneTimesEveryVariantAndTouchesNoArray) {
  for (const Case& c : typical_cases()) {
    const Sample sample(c);
    std::vector<std::vector<std::byte>> before;
    for (const Block& b : sample.memory.blocks()) before.emplace_back(b.data(), b.data() + b.bytes);
    const Plan untuned = plan(validate(sample.call), "", {});
    const Tuning tuning = tune(sample.call, {}, {.time_limit = 1000});
    EXPECT_TRUE(tuning.saved);
    EXPECT_EQ(tuning.candidates[0].route, untuned.route->name);
    for (const Candidate& candidate : tuning.candidates) EXPECT_EQ(candidate.skipped, "");
    for (size_t i = 0; i < before.size(); ++i) {
      EXPECT_EQ(std::memcmp(before[i].data(), sample.memory.blocks()[i].data(), before[i].size()),
                0);
    }
    forget();
    const Candidate& winner = tuning.candidates[tuning.winner];
    const Plan tuned = plan(validate(sample.call), "", {});
    EXPECT_EQ(std::tie(tuned.route->name, tuned.variant.tile, tuned.variant.splits),
              std::tie(winner.route, winner.tile, winner.splits));
    EXPECT_EQ(faults_of(sample), "");
  }
}

TEST_F(TuningCache, ARouteThatIsFastBecauseItIsWrongLoses) {
  const Sample sample(kCase);
  const Context context;
  Staging staging({}, context);
  const tuning::AttentionOutputs outputs(sample.call, staging, context);
  static const Plan right = plan(outputs.problem(), "", context);
  std::array routes{*right.route, *right.route, *right.route};
  routes[0].launch = [](const Problem&, Variant, std::byte*, const Context&) {};
  routes[1].launch = [](const Problem& p, Variant variant, std::byte* memory, const Context& c) {
    Problem fewer_keys = p;
    fewer_keys.max_keys /= 2;
    right.route->launch(fewer_keys, variant, memory, c);
  };
  routes[2].launch = [](const Problem&, Variant, std::byte*, const Context&) {
    throw Error(ErrorKind::device, "broke");
  };
  std::vector plans{right};
  for (const Route& route : routes) plans.push_back({right.backend, &route, right.variant});
  const Tuning tuning = tuning::race_plans(plans, outputs, context, {.time_limit = 1000});
  EXPECT_EQ(tuning.winner, 0);
  EXPECT_THAT(tuning.candidates[1].skipped, HasSubstr("differs"));
  EXPECT_THAT(tuning.candidates[2].skipped, HasSubstr("differs"));
  EXPECT_EQ(tuning.candidates[3].skipped, "broke");
}

TEST_F(TuningCache, AWinnerServesItsBucketAlone) {
  const Plan winner = store_a_winner();
  forget();
  const auto is_tuned = [&](void (*change)(Case&)) {
    Case c = kCase;
    change(c);
    return plan_of(c).route == winner.route;
  };
  EXPECT_EQ(plan_of(kCase).variant, winner.variant);
  EXPECT_TRUE(is_tuned([](Case& c) { c.keys = 257; }));
  EXPECT_TRUE(is_tuned([](Case& c) { c.keys = 512; }));
  EXPECT_FALSE(is_tuned([](Case& c) { c.keys = 513; }));
  EXPECT_FALSE(is_tuned([](Case& c) { c.causal = true; }));
  EXPECT_FALSE(is_tuned([](Case& c) { c.kv_layout = Layout::transposed; }));
  EXPECT_FALSE(is_tuned([](Case& c) { c.dtype = DType::f32; }));
  EXPECT_FALSE(is_tuned([](Case& c) { c.batch_invariant = true; }));
  const Explanation explanation = explain(Sample(kCase).call);
  EXPECT_EQ(explanation.route, winner.route->name);
  EXPECT_THAT(explanation.verdicts,
              testing::Contains(testing::Field(&Verdict::reason, HasSubstr("tuning measured"))));
  set_setting("tuning", "off");
  EXPECT_FALSE(is_tuned([](Case&) {}));
  set_setting("tuning", "on");
  clear_tuning();
  EXPECT_FALSE(is_tuned([](Case&) {}));
}

TEST_F(TuningCache, ADamagedOrForeignEntryCostsOneWarning) {
  const Route* untuned = plan_of(kCase).route;
  store_a_winner();
  const fs::path path = only_entry();
  const std::string good = *read_start(path, 4096);
  const auto resealed = [&](std::string_view from, std::string_view to) {
    std::string body = good.substr(0, good.rfind("\ncheck "));
    body.replace(body.find(from), from.size(), to);
    std::array<char, 32> check{};
    std::snprintf(check.data(), check.size(), "\ncheck %016llx\n",
                  static_cast<unsigned long long>(stable_hash(body)));
    return body + check.data();
  };
  std::string flipped = good;
  flipped[good.rfind("\ncheck ") - 1] ^= 1;
  for (const auto& [text, warning] : std::vector<std::pair<std::string, std::string>>{
           {"", "is damaged"},
           {good.substr(0, good.size() / 2), "is damaged"},
           {flipped, "is damaged"},
           {std::string(1 << 20, '\xFF'), "is damaged"},
           {"foveal tuning 2\n{}", "has another version's format"},
           {resealed("Foveal ", "Foveal 9"), "belongs to another device, version or shape"},
           {resealed("winner cpu", "winner tpu"), "names a route that this build lacks"}}) {
    std::ofstream(path, std::ios::binary) << text;
    forget();
    EXPECT_THAT(stderr_of([&] { EXPECT_EQ(plan_of(kCase).route, untuned); }),
                HasSubstr(path.string() + ": it " + warning));
    EXPECT_EQ(stderr_of([] { plan_of(kCase); }), "");
  }
}

TEST_F(TuningCache, AWinnerThatTheRouteDoesNotOfferIsNotRun) {
  const Sample sample(kCase);
  for (const Route& route : backend_for(DeviceKind::cpu).routes()) {
    for (const Variant variant : {Variant{-7, 1}, Variant{0, INT32_MIN}, Variant{1, INT32_MAX}}) {
      tuning::store_winner(validate(sample.call), "", {}, {&route, variant});
      EXPECT_EQ(faults_of(sample), "") << route.name;
    }
  }
}

TEST_F(TuningCache, AFolderThatCannotBeWrittenIsNoError) {
  // Permissions would not stop root.
  std::ofstream(folder_) << "a file";
  EXPECT_EQ(stderr_of([] {
              EXPECT_FALSE(tune(Sample({}).call).saved);
              const Plan winner = store_a_winner();
              EXPECT_EQ(plan_of(kCase).route, winner.route);
            }),
            "");
}

TEST_F(TuningCache, EightWritersAtOnceLoseNothing) {
  const auto key = [](int writer, int n) { return std::to_string(100 * writer + n); };
  std::vector<Child> writers;
  for (int writer = 0; writer < 8; ++writer) {
    writers.emplace_back([=] {
      bool is_whole = true;
      for (int n = 0; n < 25; ++n) {
        is_whole &= save_entry(Section::gemms, key(writer, n), "winner of " + key(writer, n));
        is_whole &= save_entry(Section::gemms, "shared", std::string(400 * writer + 1, 'x'));
        is_whole &= load_entry(Section::gemms, "shared").has_value();
      }
      return is_whole;
    });
  }
  for (int writer = 0; writer < 8; ++writer) {
    ASSERT_TRUE(writers[writer].succeeds());
    for (int n = 0; n < 25; ++n) {
      EXPECT_EQ(load_entry(Section::gemms, key(writer, n)), "winner of " + key(writer, n));
    }
  }
}

/// The limit on a file's size kills the writer after just that many bytes.
TEST_F(TuningCache, AWriterKilledMidWriteLosesNothing) {
  save_entry(Section::gemms, "other", "untouched");
  save_entry(Section::gemms, "key", "old");
  for (const rlim_t bytes : {0, 1, 30, 500, 1000}) {
    EXPECT_FALSE(Child([=] {
                   const rlimit limit{bytes, bytes};
                   std::signal(SIGXFSZ, [](int) { std::raise(SIGKILL); });
                   setrlimit(RLIMIT_FSIZE, &limit);
                   save_entry(Section::gemms, "key", std::string(1000, 'x'));
                   return true;
                 }).succeeds());
    EXPECT_EQ(load_entry(Section::gemms, "key"), "old");
    EXPECT_EQ(load_entry(Section::gemms, "other"), "untouched");
  }
  EXPECT_TRUE(save_entry(Section::gemms, "key", "new"));
  EXPECT_EQ(load_entry(Section::gemms, "key"), "new");
}

TEST_F(TuningCache, TuneRefusesWhatItCannotMeasure) {
  const auto refusal = [](const Case& c, double limit = 1) {
    return error_from([&] { tune(Sample(c).call, {}, {.time_limit = limit}); });
  };
  EXPECT_THAT(refusal({.batch_invariant = true}), HasSubstr("batch_invariant"));
  EXPECT_THAT(refusal({.queries = 0}), HasSubstr("no tokens"));
  EXPECT_THAT(refusal({}, std::nan("")), HasSubstr("time_limit"));
  set_setting("tuning", "off");
  EXPECT_THAT(refusal({}), HasSubstr("FOVEAL_TUNING"));
}

TEST_F(TuningCache, ThroughTheCAbi) {
  const std::vector<float> values(2 * 64 * 8, 0.5F);
  const std::array<int64_t, 4> shape{1, 64, 2, 8};
  const foveal_tensor x = foveal_contiguous(values.data(), FOVEAL_F32, 4, shape.data());
  foveal_call call{};
  call.struct_size = sizeof call;
  call.q = call.k = call.v = &x;
  foveal_tuning tuning{};
  tuning.struct_size = sizeof tuning;
  ASSERT_EQ(foveal_tune(&call, nullptr, 0, &tuning), FOVEAL_OK) << foveal_last_error();
  const char* route = nullptr;
  ASSERT_EQ(foveal_explain(&call, nullptr, &route, nullptr), FOVEAL_OK);
  EXPECT_STREQ(tuning.route, route);
  EXPECT_GT(tuning.tuned_seconds, 0);
  EXPECT_LE(tuning.tuned_seconds, tuning.untuned_seconds);
  EXPECT_TRUE(tuning.saved != 0 && tuning::has_entries(Section::routes));
  EXPECT_EQ(foveal_clear_tuning(), FOVEAL_OK);
  EXPECT_FALSE(tuning::has_entries(Section::routes));

  const char* text = nullptr;
  EXPECT_EQ(foveal_set_setting("score_budget", "2048 KiB"), FOVEAL_OK);
  EXPECT_EQ(foveal_get_setting("score_budget", &text), FOVEAL_OK);
  EXPECT_STREQ(text, "2MiB");
  EXPECT_EQ(foveal_set_setting("tuning", nullptr), FOVEAL_INVALID_VALUE);
  EXPECT_EQ(foveal_get_setting("budget", &text), FOVEAL_INVALID_VALUE);
  EXPECT_THAT(foveal_last_error(), HasSubstr("'budget'"));
}

}  // namespace
}  // namespace foveal::verify
