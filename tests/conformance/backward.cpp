// Every backward route against the float64 gradients. Gradients start as poison, and the second run
// of each variant has to give the same bits.
#include "verify/backward.hpp"

#include <gmock/gmock.h>

#include "conformance/dropout.hpp"
#include "conformance/suite.hpp"
#include "core/backward.hpp"

namespace foveal::verify {
namespace {

using enum DType;

class BackwardRoutes : public Routes {
 protected:
  /// In each dtype. The forward pass runs again after the edit.
  void check_edited(const Case& c, const Edit& edit) {
    check_all(in_each_dtype(c), [&](Sample& sample) {
      edit(sample);
      attention(sample.call);
    });
  }
};

Tensor tokens(const Tensor& rows, int first, int count) { return slice(rows, 1, first, count); }

TEST_P(BackwardRoutes, RandomCalls) {
  Cases cases;
  for (int seed = 0; seed < 150; ++seed) cases.push_back(draw_case(90000 + seed));
  check(cases);
}

TEST_P(BackwardRoutes, EachOptionOverSeveralTiles) {
  Cases cases;
  const auto next = [&]() -> Case& {
    return cases.emplace_back(Case{.seed = 4 * cases.size(),
                                   .batch = 2,
                                   .queries = 160,
                                   .keys = 300,
                                   .heads = 4,
                                   .kv_heads = 2,
                                   .d = 8,
                                   .dtype = kFloats[cases.size() % kFloats.size()]});
  };
  next().causal = true;
  next().window = Window{70, 20};
  next().ranges = Ranges::documents;
  next().mask = "b1qk";
  next().alibi = true;
  next().sinks = true;
  next().softcap = 2;
  next().rising = true;
  next().batch_invariant = true;
  next().block_mask = MaskedBlocks{};
  next().block_mask = MaskedBlocks{.queries = 64, .heads = 2, .differs_by_sequence = true};
  next().block_mask = MaskedBlocks{.queries = 1, .keys = 100, .heads = 4, .has_partial = false};
  for (const char* axes : {"bhqk", "1hqk", "b1qk", "qk", "b11k", "k", "bhq1"}) next().bias = axes;
  check(cases);
}

TEST_P(BackwardRoutes, Dropout) { check(dropout_cases()); }

TEST_P(BackwardRoutes, WideHeadsAndLargeGroups) {
  check({{.queries = 110, .keys = 140, .d = 512, .dtype = bf16, .causal = true},
         {.queries = 9, .keys = 30, .heads = 2, .d = 1024, .dv = 3, .dtype = f32},
         {.queries = 3, .keys = 40, .heads = 301, .d = 24, .dv = 40, .bias = "1hqk"}});
}

TEST_P(BackwardRoutes, EmptyAxesGiveZeros) {
  check_all({{.queries = 0, .keys = 9, .bias = "k", .sinks = true},
             {.queries = 9, .keys = 0, .sinks = true},
             {.batch = 0, .queries = 3, .keys = 9, .bias = "qk", .sinks = true}});
}

TEST_P(BackwardRoutes, ARowWithoutKeysAddsNothing) {
  const Case c{.batch = 2, .queries = 20, .keys = 20, .heads = 2, .mask = "b1qk"};
  check_edited(c, [](Sample& s) {
    fill(slice(*s.call.mask, 2, 19, 1), 0);
    fill(tokens(s.call.q, 19, 1), NAN);
    fill(tokens(s.gradients->out, 19, 1), NAN);
  });
}

TEST_P(BackwardRoutes, ScoresFarBelowZero) {
  for (const int keys : {64, 70}) {
    check_edited({.queries = 20, .keys = keys}, [](Sample& s) {
      fill(slice(s.call.q, 3, 0, 1), 30);
      fill(slice(s.call.k, 3, 0, 1), -32);
    });
  }
}

/// Equal keys have equal weights, which an `lse` of this size has lost.
TEST_P(BackwardRoutes, HugeScoresWithoutABias) {
  for (const double sign : {1, -1}) {
    check_edited({.queries = 20, .keys = 70, .d = 16}, [&](Sample& s) {
      fill(s.call.k, 1);
      fill(slice(s.call.q, 3, 0, 1), 0x1p15);
      fill(slice(s.call.k, 3, 0, 1), sign * 0x1p15);
    });
  }
}

TEST_P(BackwardRoutes, ABiasThatSwampsTheScoresLeavesEqualWeights) {
  for (const double bias : {-1e9, double{std::numeric_limits<float>::lowest()}}) {
    check_edited({.queries = 20, .keys = 200, .d = 16, .bias = "qk"},
                 [&](Sample& s) { fill(slice(*s.call.bias, 0, 3, 5), bias); });
  }
}

TEST_P(BackwardRoutes, PaddingRowsGetZeros) {
  const Case c{.batch = 2,
               .queries = 5,
               .keys = 5,
               .packed_q = true,
               .q_lengths = {3, 5},
               .padding = 2,
               .cache = Cache::packed,
               .k_lengths = {3, 7}};
  check_edited(c, [](Sample& s) { fill(slice(*s.call.kv_offsets, 0, 2, 1), 8); });
}

TEST_P(BackwardRoutes, KeysOfSequencesWithoutQueriesGetZeros) {
  check_all(in_each_dtype({.batch = 3,
                           .queries = 5,
                           .keys = 9,
                           .heads = 4,
                           .d = 256,
                           .packed_q = true,
                           .q_lengths = {0, 5, 0},
                           .cache = Cache::packed,
                           .k_lengths = {7, 9, 4}}));
}

TEST_P(BackwardRoutes, ALargeSink) {
  check_edited({.queries = 20, .keys = 70, .heads = 2, .sinks = true},
               [](Sample& s) { fill(*s.call.sinks, 50); });
}

TEST_P(BackwardRoutes, HiddenKeysNeverMatter) {
  for (const double value : {double{NAN}, double{kInfinity}, 3e38}) {
    const auto spoil = [value](const Sample& s) {
      fill(tokens(s.call.k, 21, 3), value);
      fill(tokens(s.call.v, 21, 3), value);
    };
    const Case plain{.queries = 30, .keys = 40, .heads = 2, .d = 32};
    Case masked = plain;
    masked.mask = "k";
    masked.softcap = 5;
    check_edited(masked, [&](Sample& s) {
      fill(slice(*s.call.mask, 0, 21, 3), 0);
      spoil(s);
    });
    Case biased = plain;
    biased.bias = "qk";
    // Whole tiles of keys too, which nothing but the bias hides.
    for (const int keys : {40, 128}) {
      biased.keys = keys;
      check_edited(biased, [&](Sample& s) {
        fill(slice(*s.call.bias, 1, 21, 3), -kInfinity);
        spoil(s);
      });
    }
  }
}

TEST_P(BackwardRoutes, NanReachesOnlyTheRowsAndKeysThatMeetIt) {
  const Case c{.queries = 60, .keys = 60, .heads = 2, .kv_heads = 2, .window = Window{5, 0}};
  const auto spoil = [](const Tensor& rows) { fill(slice(tokens(rows, 30, 1), 3, 7, 1), NAN); };
  check_edited(c, [&](Sample& s) { spoil(s.call.q); });
  check_edited(c, [&](Sample& s) { spoil(s.call.k); });
  check_edited(c, [&](Sample& s) { spoil(s.call.v); });
  check_edited(c, [&](Sample& s) { spoil(s.gradients->out); });
}

/// A judge that passed everything would make the tests above empty.
TEST_P(BackwardRoutes, FailWithTheResultsOfAnotherForwardPass) {
  Sample sample = backward_sample({.queries = 30, .keys = 40, .dtype = f32});
  if (!accepts(sample)) return;
  Call other = sample.call;
  other.scale = 0.12501;
  attention(other);
  EXPECT_THAT(try_route(route(), device(), sample).failure, testing::HasSubstr("tolerance"));
}

INSTANTIATE_TEST_SUITE_P(Conformance, BackwardRoutes,
                         testing::ValuesIn(every_route(Operation::backward)), target_name);

}  // namespace
}  // namespace foveal::verify
