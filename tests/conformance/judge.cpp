// The judge passes a right route and fails each kind of wrong one.
#include <gmock/gmock.h>

#include "conformance/suite.hpp"
#include "core/validate.hpp"

namespace foveal::verify {
namespace {

using testing::HasSubstr;

void launch_exactly(const Problem& p) {
  const auto write = [&](Slot slot, int head, const ExactRow& row) {
    for (int c = 0; c < p.dv; ++c) {
      store_number(p.out.row(slot, head) + c * p.out.channel_stride, p.out.dtype,
                   static_cast<float>(row.out[c]));
    }
    if (p.lse) store(p.lse.at(slot.outer, slot.token, head), static_cast<float>(row.lse));
  };
  for (int head = 0; head < p.heads; ++head) {
    for (int index = 0; index < p.batch; ++index) {
      const Sequence s = sequence_of(p, index);
      for (int query = 0; query < s.queries; ++query) {
        write(query_slot(p, s, query), head, attend_exactly(p, s, query, head));
      }
    }
    for (int token = first_padding_token(p); token < p.q.token_count; ++token) {
      write({0, token}, head, {std::vector<double>(p.dv)});
    }
  }
}

using Kernel = void (*)(Problem, std::byte* workspace);

/// What the suite says of a route whose second variant is `kernel`.
std::string verdict_on(const Case& c, Kernel kernel, Depth depth = Depth::full) {
  static Kernel current;
  current = kernel;
  const Route route{
      .name = "test",
      .serves = kMasksAndScores | kRaggedBatches | kEveryFormat | kDsMlaCache | kTreeMask |
                kQkvBias | kBatchInvariance | Features{Feature::indices},
      .wrappers = {kOutputPass},
      .unavailable = [](Device) { return Refusal(); },
      .bid = [](const Problem&, const Context&) { return Bid{}; },
      .variants =
          [](const Problem&, const Context&) {
            return std::vector<Variant>{{0, 1}, {1, 1}};
          },
      .workspace_bytes = [](const Problem&, Variant, const Context&) { return size_t{16}; },
      .launch =
          [](const Problem& p, Variant variant, std::byte* workspace, const Context&) {
            variant.tile == 0 ? launch_exactly(p) : current(p, workspace);
          }};
  return try_route(route, {}, Sample(c), Judge::kDefaultEffort, {}, depth).failure;
}

void change(const Problem& p, Slot slot, int head, int channel, float factor) {
  store_number(p.out.row(slot, head) + channel * p.out.channel_stride, p.out.dtype,
               p.out.number(slot, head, channel) * factor);
}

const Case kPlain{
    .batch = 2, .queries = 9, .keys = 40, .heads = 2, .dtype = DType::bf16, .causal = true};

TEST(Judge, PassesARightRoute) {
  for (int seed = 0; seed < scaled(300); ++seed) {
    const Case c = draw_case(seed);
    if (int64_t{c.queries} * c.keys * c.heads > 2000) continue;
    ASSERT_EQ(verdict_on(c, [](Problem p, std::byte*) { launch_exactly(p); }), "");
  }
}

TEST(Judge, FailsWrongMathematics) {
  const std::string verdict =
      verdict_on(kPlain, [](Problem p, std::byte*) { ++p.after, launch_exactly(p); });
  EXPECT_THAT(verdict, HasSubstr("(0,1)ok (1,1)WRONG"));
  EXPECT_THAT(verdict, HasSubstr(" of 36 judged rows are wrong, in sequences 0-1, queries 0-7"));
  EXPECT_THAT(
      verdict_on(kPlain, [](Problem p, std::byte*) { p.scale *= 1.01F, launch_exactly(p); }),
      HasSubstr("WRONG"));
}

TEST(Judge, ABriefTrialMeetsEachVariantOverSeveralSizes) {
  std::vector<std::string> verdicts;
  for (Case c = kPlain; c.keys < kPlain.keys + 8; ++c.keys) {
    verdicts.push_back(verdict_on(
        c, [](Problem p, std::byte*) { ++p.after, launch_exactly(p); }, Depth::brief));
  }
  EXPECT_THAT(verdicts, testing::Contains(""));
  EXPECT_THAT(verdicts, testing::Contains(HasSubstr("(1,1)WRONG")));
  EXPECT_THAT(verdicts, testing::Each(testing::Not(HasSubstr("(0,1)"))));
}

TEST(Judge, FailsOneWrongElement) {
  EXPECT_THAT(verdict_on(kPlain,
                         [](Problem p, std::byte*) {
                           launch_exactly(p);
                           store_number(p.out.row({1, 4}, 1) + 17 * p.out.channel_stride,
                                        p.out.dtype, p.out.number({1, 4}, 1, 17) + 0.1F);
                         }),
              testing::AllOf(HasSubstr("sequence 1 query 4 head 1"), HasSubstr("[17] is")));
}

TEST(Judge, FailsAMeanErrorJustOverTheBound) {
  const Case c{.queries = 16, .keys = 40, .dtype = DType::f32};
  EXPECT_THAT(verdict_on(c,
                         [](Problem p, std::byte*) {
                           launch_exactly(p);
                           for (int i = 0; i < 16 * p.dv; ++i)
                             change(p, {0, i / p.dv}, 0, i % p.dv, 1 + 2.4e-6F);
                         }),
              HasSubstr("the mean error of 16 rows is 1."));
}

TEST(Judge, AllowsTheRoundingOfALargeScoreBesideASinkAndNoMore) {
  const Sample sample({.dtype = DType::f32, .scale = 1, .sinks = true});
  fill(sample.call.q, 0.75);
  fill(sample.call.k, -0.75);
  const Judge judge(sample.call);
  const auto verdict_with_score_off_by = [&](int ulps) {
    const Placement placed(sample.memory, {});
    Problem p = validate(placed(sample.call));
    p.scale += static_cast<float>(ulps) * 0x1p-23F;
    launch_exactly(p);
    return judge(placed.collect(sample.call)).failure;
  };
  EXPECT_EQ(verdict_with_score_off_by(3), "");
  EXPECT_THAT(verdict_with_score_off_by(12), HasSubstr("times the tolerance"));
}

TEST(Judge, FailsAWrongLse) {
  EXPECT_THAT(verdict_on(kPlain,
                         [](Problem p, std::byte*) {
                           launch_exactly(p);
                           store(p.lse.at(0, 3, 1), p.lse.number(0, 3, 1) * kLog2E);
                         }),
              HasSubstr("lse is"));
}

TEST(Judge, FailsUnwrittenRows) {
  EXPECT_THAT(verdict_on(kPlain, [](Problem p, std::byte*) { --p.heads, launch_exactly(p); }),
              HasSubstr("18 of 36 rows are unwritten"));
  EXPECT_THAT(verdict_on({.packed_q = true, .padding = 2},
                         [](Problem p, std::byte*) { p.q.token_count = 1, launch_exactly(p); }),
              HasSubstr("2 of 3 judged rows are wrong"));
}

TEST(Judge, FailsAnEmptyRowThatIsNotZero) {
  EXPECT_THAT(verdict_on({.keys = 0},
                         [](Problem p, std::byte*) {
                           launch_exactly(p), store_number(p.out.data, p.out.dtype, 1e-6F);
                         }),
              HasSubstr("WRONG"));
}

TEST(Judge, FailsStrayWrites) {
  EXPECT_THAT(verdict_on({.queries = 2, .out_layout = Layout::padded},
                         [](Problem p, std::byte*) {
                           launch_exactly(p), p.out.data[p.dv * p.out.channel_stride] = {};
                         }),
              HasSubstr("memory around out was written"));
  EXPECT_THAT(
      verdict_on(kPlain, [](Problem p, std::byte*) { launch_exactly(p), p.lse.data[-1] = {}; }),
      HasSubstr("memory around lse was written"));
  EXPECT_THAT(
      verdict_on(kPlain,
                 [](Problem p, std::byte* workspace) { launch_exactly(p), workspace[16] = {}; }),
      HasSubstr("memory after the workspace was written"));
}

TEST(Judge, KnowsWhereARowOfBlocksEnds) {
  for (const DType dtype : {DType::q8_0, DType::q4_0}) {
    Memory memory;
    const Tensor row = memory.output(dtype, {1, 64});
    const auto strays_at = [&](int64_t byte) {
      static_cast<std::byte*>(row.data)[byte] = {};
      return has_stray_writes(Placement(memory, {}).collect(row), row);
    };
    EXPECT_FALSE(strays_at(row_bytes(dtype, 64) - 1)) << name(dtype);
    EXPECT_TRUE(strays_at(row_bytes(dtype, 64))) << name(dtype);
  }
}

TEST(Judge, FailsReadsOfUnusedCacheSlots) {
  EXPECT_THAT(verdict_on({.keys = 9, .cache = Cache::partial, .k_lengths = {8}},
                         [](Problem p, std::byte*) { p.kv_lengths = {}, launch_exactly(p); }),
              HasSubstr("not finite"));
}

TEST(Judge, FailsBitsThatDependOnTheWorkspace) {
  EXPECT_THAT(verdict_on({.dtype = DType::f32},
                         [](Problem p, std::byte* workspace) {
                           launch_exactly(p);
                           *p.out.data ^= *workspace & std::byte{1};
                           *workspace = {};
                         }),
              HasSubstr("a second run gave other bits"));
}

}  // namespace
}  // namespace foveal::verify
