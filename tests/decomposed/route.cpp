// The decomposed route's shared source and the hipBLASLt layer, against the stand-in.
#include "conformance/spoil.hpp"
#include "conformance/suite.hpp"
#include "core/support.hpp"
#include "core/validate.hpp"
#include "decomposed/blocking.hpp"
#include "decomposed/gemm.hpp"
#include "decomposed/host_platform.hpp"
#include "tuning/memo.hpp"

namespace foveal::verify {
namespace {

using enum DType;
using enum StandIn::Fault;
using decomposed::Blocking;
using testing::Each;
using testing::Not;

class Decomposed : public WithCacheDir {
 protected:
  void SetUp() override {
    WithCacheDir::SetUp();
    library = {};
    host().is_capturing = false;
    host().most_score_bytes = 0;
    set_settings({});
    start_anew();
  }
  void TearDown() override {
    EXPECT_EQ(library.complaints, "");
    EXPECT_EQ(library.live_objects, 0);
    set_settings({});
    WithCacheDir::TearDown();
  }

  /// As a new process with the same cache folder.
  static void start_anew() {
    restart_host_platform();
    ++tuning::generation;
  }

  /// Judges every variant, in a guarded workspace. Returns whether the route accepted.
  static bool expect_right(const Sample& sample) {
    const Outcome outcome = try_route(host_route(), {}, sample, 1 << 18);
    EXPECT_EQ(outcome.failure, "");
    return !outcome.refusal;
  }

  static Plan plan_for(const Problem& p) {
    return {&backend_for(DeviceKind::cpu), &host_route(), own_variant(host_route(), p, {})};
  }
  static Blocking blocking_of(const Case& c) {
    return Blocking::of(plan_for(validate(Sample(c).call)).variant);
  }

  /// One call. Returns the candidates that it ran.
  std::vector<int> attend(const Sample& sample, const Context& context = {}) {
    const Placement placed(sample.memory, {});
    const Problem p = validate(placed(sample.call));
    library.runs.clear();
    library.multiplications = 0;
    run(plan_for(p), p, context);
    EXPECT_EQ(Judge(sample.call, 1 << 18)(placed.collect(sample.call)).failure, "");
    return library.runs;
  }
  std::vector<int> attend(const Case& c = kSmall) { return attend(Sample(c)); }

  static inline const Case kSmall{.queries = 8, .keys = 40, .heads = 2, .d = 16};
  StandIn& library = host().library;
};

TEST_F(Decomposed, RandomCallsUnderRandomBudgets) {
  library.candidates = {{.workspace_bytes = 1000}};
  int accepted = 0;
  for (uint64_t seed = 0; accepted < scaled(150); ++seed) {
    Case c = draw_case(seed);
    if (int64_t{c.batch} * c.heads * c.queries * c.keys * (c.d + c.dv) > 1 << 23) continue;
    const int64_t budget = int64_t{round_up(c.keys + 1, 32)} * 4 << seed % 4 * 4;
    set_settings({.score_budget = budget});
    host().most_score_bytes = 0;
    accepted += expect_right(Sample(c)) ? 1 : 0;
    ASSERT_LE(host().most_score_bytes, budget) << describe(c);
  }
}

TEST_F(Decomposed, HiddenKeysNeverAffectARow) {
  int accepted = 0;
  for (uint64_t seed = 0; accepted < scaled(60); ++seed) {
    const Case c = draw_case(seed);
    if (!c.causal && !c.window && c.mask.empty() && c.bias.empty()) continue;
    if (int64_t{c.batch} * c.heads * c.queries * c.keys * (c.d + c.dv) > 1 << 22) continue;
    Sample sample(c);
    spoil_hidden(sample);
    accepted += expect_right(sample) ? 1 : 0;
  }
  for (const Case& c : in_each_dtype({.queries = 3, .keys = 9000, .d = 32, .bias = "k"})) {
    Sample sample(c);
    fill(*sample.call.bias, [](const Index& at) { return at[0] % 9 == 0 ? -kInfinity : 0; });
    spoil_hidden(sample);
    EXPECT_TRUE(expect_right(sample));
  }
}

TEST_F(Decomposed, LongRowsAreSummedInParts) {
  EXPECT_TRUE(expect_right(Sample({.queries = 9, .keys = 9000, .d = 32, .dtype = f32})));
  EXPECT_TRUE(expect_right(Sample({.queries = 2, .keys = 33'001, .d = 8, .alibi = true})));
}

TEST_F(Decomposed, ALibraryWithoutBf16GetsF32) {
  library.multiplies_bf16 = false;
  EXPECT_TRUE(expect_right(Sample({.queries = 20, .keys = 50, .heads = 2, .dtype = bf16})));
}

TEST_F(Decomposed, DeclinesWhatOnlyTheDeviceKnows) {
  for (const Cache cache : {Cache::partial, Cache::packed, Cache::paged}) {
    EXPECT_THAT(
        refusal_of(host_route(), {}, Sample({.packed_q = true, .cache = cache})).value_or(""),
        HasSubstr("it does not serve q_offsets or kv_"));
  }
}

TEST_F(Decomposed, AMissingOrOldLibraryIsNamed) {
  library.version = 300;
  EXPECT_EQ(error_from([&] { attend(); }, ErrorKind::unsupported),
            "hipBLASLt has version 300, expected at least 1000");
  EXPECT_THAT(
      error_from([] { decomposed::open_hipblaslt("libabsent.so"); }, ErrorKind::unsupported),
      HasSubstr("cannot load libabsent.so"));
}

TEST_F(Decomposed, MultipliesOnlyTheKeysThatABlockSees) {
  Case c{.queries = 1024, .keys = 1024, .heads = 2, .d = 8};
  const auto share_of_all_pairs = [&] {
    attend(c);
    return library.multiplications / (2.0 * 1024 * 1024 * (8 + 8));
  };
  EXPECT_EQ(share_of_all_pairs(), 1);
  c.causal = true;
  EXPECT_LT(share_of_all_pairs(), 0.54);
  c.window = Window::of(64);
  EXPECT_LE(share_of_all_pairs(), (64 + 64) / 1024.0);
}

TEST_F(Decomposed, KeysAndValuesAreNotCopied) {
  const Sample sample({.keys = 4096, .heads = 8, .kv_heads = 2, .d = 128});
  const Problem p = validate(sample.call);
  EXPECT_LT(workspace_bytes(plan_for(p), p, {}), 8 * 4096 * 4 + 32'768);
}

TEST_F(Decomposed, HeadsAreGroupedAndThenQueriesCutToFitTheBudget) {
  const Case c{.queries = 64, .keys = 256, .heads = 8, .kv_heads = 4, .d = 8};
  constexpr int kHeadBytes = 64 * 256 * 4;
  using testing::FieldsAre;
  set_settings({.score_budget = 4 * kHeadBytes});
  EXPECT_THAT(blocking_of(c), FieldsAre(64, 4, false));
  set_settings({.score_budget = 4 * kHeadBytes, .f16_scores = true});
  EXPECT_THAT(blocking_of(c), FieldsAre(64, 8, true));
  set_settings({.score_budget = kHeadBytes / 4});
  EXPECT_THAT(blocking_of(c), FieldsAre(16, 1, false));
  set_settings({.score_budget = 1024});
  EXPECT_TRUE(expect_right(Sample(c)));
  set_settings({.score_budget = 1023});
  EXPECT_EQ(refusal_of(host_route(), {}, Sample(c)),
            "score_budget is 1023, expected at least 1KiB for one row of scores");
}

// bf16's bound leaves room for the rounding of f16 scores, so these are judged as usual.
TEST_F(Decomposed, F16ScoresWithEveryOption) {
  set_settings({.f16_scores = true});
  int accepted = 0;
  for (uint64_t seed = 0; accepted < scaled(40); ++seed) {
    const Case c = draw_case(seed);
    if (c.dtype != bf16 || c.scale || c.rising) continue;
    if (int64_t{c.batch} * c.heads * c.queries * c.keys * (c.d + c.dv) > 1 << 23) continue;
    accepted += expect_right(Sample(c)) ? 1 : 0;
  }
}

TEST_F(Decomposed, F16ScoresSaturateAndHiddenKeysWeighNothing) {
  set_settings({.f16_scores = true});
  // All products are beyond f16, upwards and then downwards, and key 3 is hidden in three ways.
  for (const double key : {300.0, -300.0}) {
    for (Case c : {Case{.mask = "k"}, Case{.bias = "k"}, Case{.causal = true, .q_start = 2}}) {
      c.keys = 4;
      c.lse = false;
      const Sample sample(c);
      fill(sample.call.q, 300);
      fill(sample.call.k, key);
      fill(slice(sample.call.v, 1, 3, 1), 60'000);
      if (sample.call.mask) fill(*sample.call.mask, [](const Index& at) { return at[0] != 3; });
      if (sample.call.bias) {
        fill(*sample.call.bias, [](const Index& at) { return at[0] == 3 ? -kInfinity : 0; });
      }
      fill(slice(sample.call.v, 1, 0, 3), [](const Index& at) { return at[1]; });
      const Problem p = validate(sample.call);
      run(plan_for(p), p, {});
      EXPECT_EQ(p.out.number({}, 0, 0), 1) << describe(c);
    }
  }
}

TEST_F(Decomposed, F16ScoresAddTheirBiasInF32) {
  set_settings({.f16_scores = true});
  const Sample sample({.queries = 8, .keys = 50, .dtype = bf16, .bias = "qk"});
  // f16's steps are 4 wide here.
  fill(*sample.call.bias, [](const Index& at) { return 5000 + at[1] % 3; });
  attend(sample);
}

class GemmTuning : public Decomposed {
 protected:
  void SetUp() override {
    Decomposed::SetUp();
    library.candidates = {{4e-3}, {5e-3}, {1e-3, 4096}, {2e-3}};
  }
  const std::vector<int> kFirstPicks{0, 0};
  const std::vector<int> kWinners{2, 2};
};

TEST_F(GemmTuning, TheFastestOfSixtyWinsAndIsNotSoughtAgain) {
  library.candidates.resize(70, {3e-3});
  library.candidates[59].seconds = 5e-4;
  library.candidates[60].seconds = 1e-4;
  EXPECT_GT(attend().size(), 2 * 60);
  EXPECT_EQ(library.candidates_wanted, 60);
  EXPECT_THAT(attend(), testing::ElementsAre(59, 59));
  start_anew();
  EXPECT_THAT(attend(), testing::ElementsAre(59, 59));
}

TEST_F(GemmTuning, FastCandidatesThatFailOrAreWrongLose) {
  for (const auto fault : {unusable, fails, writes_nothing, one_wrong_element}) {
    library.candidates.push_back({.seconds = 1e-6, .fault = fault});
  }
  attend();
  EXPECT_EQ(attend(), kWinners);
}

TEST_F(GemmTuning, AWinnerThatStopsWorkingGivesWayToTheFirstPick) {
  attend();
  library.candidates[2].fault = fails;
  EXPECT_THAT(attend(), testing::ElementsAre(2, 0, 2, 0));
}

TEST_F(GemmTuning, TheWorkspaceHoldsTheLargestWishOfAnyCandidate) {
  library.candidates[1].workspace_bytes = 1 << 20;
  library.candidates[3].workspace_bytes = decomposed::kMostGemmWorkspace + 1;
  EXPECT_TRUE(expect_right(Sample(kSmall)));
  EXPECT_THAT(library.runs, testing::AllOf(testing::Contains(1), Each(Not(3))));
}

TEST_F(GemmTuning, AGrowingCacheTunesOnceForABucket) {
  Case c = kSmall;
  c.keys = 65;
  attend(c);
  for (c.keys = 66; c.keys < 72; ++c.keys) EXPECT_EQ(attend(c), kWinners);
  c.keys = 129;
  EXPECT_GT(attend(c).size(), 2);
}

TEST_F(GemmTuning, PartsOfASumAreTunedBeforeAnyIsAdded) {
  attend({.queries = 4, .keys = 5000, .d = 8, .dtype = f32});
}

TEST_F(GemmTuning, NeverRunsDuringACapture) {
  set_settings({.tuning = false});
  attend();
  set_settings({});
  host().is_capturing = true;
  EXPECT_EQ(attend(), kFirstPicks);
  host().is_capturing = false;
  attend();
  host().is_capturing = true;
  EXPECT_EQ(attend(), kWinners);
  EXPECT_THAT(error_from([&] { attend(Sample(kSmall), {.stream = this}); }, ErrorKind::unsupported),
              HasSubstr("cannot start during a graph capture"));
}

TEST_F(GemmTuning, EachStreamHasItsHandle) {
  attend();
  attend(Sample(kSmall), {.stream = this});
}

TEST_F(GemmTuning, WaitsForOperandsThatCanShowAWrongResult) {
  library.candidates[2].fault = one_wrong_element;
  const Sample zeros(kSmall);
  for (const Tensor& t : {zeros.call.q, zeros.call.v}) fill(t, 0);
  EXPECT_THAT(attend(zeros), Each(0));
  attend();
  EXPECT_THAT(attend(), Each(3));
}

TEST_F(GemmTuning, ACallWithANanKeepsItsAlgorithmsAndStoresNone) {
  const Sample spoilt(kSmall);
  fill(slice(spoilt.call.q, 1, 0, 1), std::nan(""));
  attend(spoilt);
  attend();
  EXPECT_EQ(attend(spoilt), kFirstPicks);
  start_anew();
  attend();
  EXPECT_EQ(attend(), kWinners);
}

TEST_F(GemmTuning, TheRoutesSettingOverridesTheOverallOne) {
  set_settings({.tuning = false});
  EXPECT_EQ(attend(), kFirstPicks);
  set_settings({.tuning = false, .decomposed_tuning = true});
  attend();
  EXPECT_EQ(attend(), kWinners);
  set_settings({.decomposed_tuning = false});
  EXPECT_EQ(attend(), kFirstPicks);
}

TEST_F(GemmTuning, AnotherLibraryVersionOrListUsesNoOldWinner) {
  attend();
  start_anew();
  library.candidates.resize(2);
  EXPECT_EQ(attend(), kFirstPicks);
  start_anew();
  ++library.version;
  library.candidates = {{4e-3}, {1e-3}, {5e-3}};
  attend();
  EXPECT_THAT(attend(), Each(1));
}

TEST_F(GemmTuning, LogsALineForEachShape) {
  set_settings({.tuning_log = true});
  library.candidates[1].fault = fails;
  testing::internal::CaptureStderr();
  attend();
  attend();
  EXPECT_THAT(
      testing::internal::GetCapturedStderr(),
      testing::MatchesRegex("(foveal: tuned (score|value) GEMM f16 to f32, 1 x [^:]*: timed "
                            "3 of 4 candidates in [0-9]+ ms; winner #3 1000.0 us, first "
                            "pick #1 4000.0 us\n){2}"));
}

}  // namespace
}  // namespace foveal::verify
