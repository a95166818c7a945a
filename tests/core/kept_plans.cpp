#include "dispatch/kept_plans.hpp"

#include "core/operands.hpp"
#include "core/step.hpp"
#include "core/support.hpp"
#include "core/validate.hpp"
#include "tuning/winners.hpp"

namespace foveal::verify {
namespace {

class StepPlans : public WithCacheDir {
 protected:
  void TearDown() override {
    set_settings(saved_);
    clear_tuning();
    WithCacheDir::TearDown();
  }

  /// Whether the step had to plan. What it gives must be what a call without it gets.
  bool plans_anew(const Call& call, ThreadPool* threads = nullptr) {
    const Problem p = validate(call);
    const size_t before = step_.state().plans.size();
    const Plan kept = kept_plan(call, p, {.threads = threads, .step = &step_});
    const Plan fresh = plan(p, call.route, {.threads = threads});
    EXPECT_EQ(kept.route->name, fresh.route->name);
    EXPECT_EQ(kept.variant, fresh.variant);
    return step_.state().plans.size() != before;
  }

  /// Nothing is launched, so the arrays may seem to be anywhere.
  static void move(Tensor& t, int64_t bytes) {
    t.data = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(t.data) + bytes);
  }

  const Settings saved_ = settings();
  const Sample sample_{{.queries = 40, .keys = 300, .heads = 4, .kv_heads = 2, .lse = false}};
  Step step_{{}};
};

TEST_F(StepPlans, ServeTheSameCallOnOtherArraysUntilTheReset) {
  EXPECT_TRUE(plans_anew(sample_.call));
  Call next_layer = sample_.call;
  for_each_input(next_layer, [](std::string_view, Tensor& t) { move(t, int64_t{1} << 40); });
  EXPECT_FALSE(plans_anew(next_layer));
  step_.reset();
  EXPECT_TRUE(plans_anew(next_layer));
}

TEST(Step, HoldsOnlyWhatItWasGivenUntilTheReset) {
  const Sample sample({.batch = 2, .queries = 5, .keys = 40, .mask = "b1qk"});
  const Problem p = validate(sample.call);
  Step step({});
  const auto hold = [&] { return step.state().hold_of(p, p.mask); };
  EXPECT_FALSE(hold());
  step.hold(*sample.call.mask);
  const std::optional<int> first = hold();
  step.hold(*sample.call.mask);
  ASSERT_TRUE(first && hold());
  EXPECT_NE(hold(), first);

  Tensor some_rows = *sample.call.mask;
  some_rows.shape[2] = 4;
  step.hold(some_rows);
  EXPECT_FALSE(hold());
  step.hold(*sample.call.mask);
  step.reset();
  EXPECT_FALSE(hold());
}

TEST_F(StepPlans, AreNotSharedByCallsThatARouteCanTellApart) {
  const std::vector<void (*)(Call&)> changes{
      [](Call&) {},
      [](Call& call) { move(call.q, -2); },
      [](Call& call) { call.k.strides[1] = 0; },
      [](Call& call) { call.k.shape[1] = call.v.shape[1] = 100; },
      [](Call& call) { call.v.data = call.k.data; },
      [](Call& call) {
        call.out->strides = {0, 64, 40 * 64, 1};
      },
      [](Call& call) { call.causal = true; },
      [](Call& call) {
        call.window = Window{3, 4};
      },
      [](Call& call) {
        call.window = Window{3, 5};
      },
      [](Call& call) { call.q_start = int64_t{0}; },
      [](Call& call) { call.scale = 0.5; },
      [](Call& call) { call.softcap = 0.5; },
      [](Call& call) { call.alibi = Tensor::contiguous(call.q.data, DType::f32, {4}); },
      [](Call& call) { call.sinks = Tensor::contiguous(call.q.data, DType::f32, {4}); },
      [](Call& call) { call.batch_invariant = true; },
      [](Call& call) { call.route = "cpu.decode"; }};
  for (const bool is_first_layer : {true, false}) {
    for (size_t i = 0; i < changes.size(); ++i) {
      Call call = sample_.call;
      changes[i](call);
      EXPECT_EQ(plans_anew(call), is_first_layer) << "change " << i;
    }
  }
}

TEST_F(StepPlans, FollowTheThreadsTheSettingsAndTuning) {
  struct Many final : ThreadPool {
    [[nodiscard]] int size() const override { return 97; }
    void run(int /*workers*/, const std::function<void(int)>& /*work*/) override {}
  } many;
  const Call& call = sample_.call;
  EXPECT_TRUE(plans_anew(call));
  EXPECT_TRUE(plans_anew(call, &many));
  tuning::store_winner(validate(call), "", {}, {find_route("cpu.decode").second, {}});
  EXPECT_TRUE(plans_anew(call));
  set_settings({.tuning = false});
  EXPECT_TRUE(plans_anew(call));
  set_settings({.tuning = true});
  EXPECT_TRUE(plans_anew(call));
  clear_tuning();
  EXPECT_TRUE(plans_anew(call));
}

TEST_F(StepPlans, GiveRightResultsForCallsOfEveryKind) {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    const Sample sample(draw_case(seed));
    for (int layer = 0; layer < 2; ++layer) {
      EXPECT_EQ(faults_of(sample, {.step = &step_}), "") << describe(sample.spec);
    }
  }
}

TEST(Step, KeepsDirectCallsOffTheBytesThatAGraphRewrites) {
  constexpr size_t kSchedule = 1000;
  std::vector<std::byte> memory(Step::bytes(8));
  Step step(memory);
  const std::byte* of_graph = step.state().take(kSchedule, true);
  ASSERT_NE(of_graph, nullptr);
  step.reset();
  int taken = 0;
  while (const std::byte* room = step.state().take(kSchedule, false)) {
    EXPECT_TRUE(room + kSchedule <= of_graph || of_graph + kSchedule <= room);
    ++taken;
  }
  EXPECT_GT(taken, 0);
}

}  // namespace
}  // namespace foveal::verify
