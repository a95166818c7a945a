// Random calls, and calls around every size at which a kernel changes its behaviour.
#include <cstdlib>

#include "conformance/sweep.hpp"

namespace foveal::verify {
namespace {

TEST_P(Routes, TypicalCalls) { check_all(typical_cases()); }

TEST_P(Routes, RandomCalls) {
  const int wanted = scaled(is_fast() ? 400 : 250);
  uint64_t seed = 0;
  while (accepted() < wanted && seed < 4000) {
    Cases cases;
    while (std::ssize(cases) < std::max(wanted / 4, 8)) cases.push_back(draw_case(seed++));
    check_all(cases);
  }
  EXPECT_GT(accepted(), 0) << "the route accepts no case: " << refusals();
}

TEST_P(Routes, RowsAroundTileEdges) {
  Sweep sweep(1);
  for (const int tile : kRowTiles) {
    for (const int group : {1, 3, 4}) {
      for (const int step : {-1, 0, 1}) {
        sweep.add({.batch = 2,
                   .queries = std::max(tile / group + step, 1),
                   .keys = sweep.near(kKeyTiles),
                   .heads = group,
                   .d = sweep.head_size()});
      }
    }
  }
  check(sweep.cases);
}

TEST_P(Routes, KeysAroundTileEdges) {
  Sweep sweep(2);
  for (const int tile : kKeyTiles) {
    for (const int keys : {tile - 1, tile, tile + 1, 2 * tile, 2 * tile + 1, 3 * tile - 1}) {
      sweep.add({.queries = sweep.random.pick({1, 1, 3}),
                 .keys = keys,
                 .heads = 4,
                 .d = sweep.head_size()});
      for (const int d : is_fast() ? std::vector{64, 96, 128, 192, 256} : std::vector{64}) {
        sweep.add({.queries = sweep.near(kRowTiles), .keys = keys, .d = d});
      }
    }
  }
  check(sweep.cases);
}

/// Routes hand over to each other at small counts of queries and keys.
TEST_P(Routes, EveryShortLength) {
  Sweep sweep(3);
  for (int length = 1; length <= 66; ++length) {
    const int d = sweep.random.pick({16, 32, 64, 128});
    sweep.add({.batch = 3, .queries = length, .keys = length, .heads = 3, .kv_heads = 3, .d = d});
    sweep.add({.queries = length, .keys = 200 + length, .heads = 2, .d = d});
  }
  check(sweep.cases);
}

TEST_P(Routes, WindowsAroundTileEdges) {
  Sweep sweep(4);
  for (const int tile : kKeyTiles) {
    for (const int queries : {1, 7, 300}) {
      const int before = tile + sweep.random.between(-2, 1);
      Case& c = sweep.add({.queries = queries,
                           .keys = 600 + sweep.near(kKeyTiles),
                           .heads = 2,
                           .d = sweep.head_size(),
                           .window = Window{before, sweep.random.pick({0, 1, before})}});
      if (sweep.random.chance(0.4F)) c.q_start = sweep.random.pick({0, -tile, tile, c.keys - 1});
    }
  }
  check(sweep.cases);
}

TEST_P(Routes, WindowsOverFewKeys) {
  Sweep sweep(14);
  for (int before = 0; before < 20; ++before) {
    const Window window{before, sweep.random.between(0, 3)};
    sweep.add({.batch = 2, .queries = sweep.random.between(1, 30), .keys = 30, .window = window});
  }
  check(sweep.cases);
}

TEST_P(Routes, ExtremePositions) {
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  Sweep sweep(5);
  for (const int64_t start :
       {-kMost - 1, -(int64_t{1} << 32), int64_t{INT32_MAX}, int64_t{1} << 32, kMost}) {
    for (const int queries : kQueryCounts) {
      const int keys = queries == 5 ? 14 : 70;
      sweep.add({.queries = queries, .keys = keys, .causal = true, .q_start = start});
      sweep.add({.queries = queries, .keys = keys, .window = Window{kMost, 5}, .q_start = start});
      sweep.add({.queries = queries, .keys = keys, .window = Window{std::abs(start / 2), kMost}});
    }
  }
  check(sweep.cases);
}

TEST_P(Routes, HeadSizes) {
  std::vector<std::pair<int, int>> sizes{{192, 128}, {576, 512}, {64, 128}, {128, 64},
                                         {256, 8},   {1, 1024},  {1024, 1}};
  for (int d = 8; d <= 256; d += 8) sizes.emplace_back(d, d);
  for (const int d :
       {1, 2, 3, 7, 15, 17, 31, 33, 63, 65, 100, 127, 129, 255, 257, 320, 512, 1000, 1024}) {
    sizes.emplace_back(d, d);
  }
  Sweep sweep(6);
  for (const auto& [d, dv] : sizes) {
    for (const int queries :
         is_fast() ? std::vector{1, 1, 9, 70, 200, 200} : std::vector{1, 9, 70}) {
      Case& c = sweep.add({.queries = queries,
                           .keys = queries == 9 ? 13 : 210,
                           .heads = 4,
                           .kv_heads = 2,
                           .d = d,
                           .dv = dv});
      if (dv <= d && sweep.random.chance(0.25F)) c.sharing = Sharing::v_in_k;
    }
  }
  check(sweep.cases);
}

TEST_P(Routes, WideHeadsWithSharedOrListedKeys) {
  Sweep sweep(14);
  for (const Cache cache : {Cache::partial, Cache::paged}) {
    for (const Sharing sharing : {Sharing::separate, Sharing::v_in_k}) {
      for (const int page : {1, 16, 64}) {
        for (const int listed : {0, 130}) {
          // A GPU gets more tiles than it has processors.
          const int batch = is_fast() ? sweep.random.pick({3, 70}) : 2;
          Case& c = sweep.add({.batch = batch,
                               .queries = sweep.random.between(1, 2),
                               .keys = 330,
                               .heads = sweep.random.pick({16, 128}),
                               .d = sweep.random.pick({512, 576}),
                               .dv = 512,
                               .cache = cache,
                               .page = page,
                               .causal = true,
                               .sinks = listed > 0,
                               .sharing = sharing});
          for (int i = 0; i < batch; ++i) c.k_lengths.push_back(sweep.random.between(0, c.keys));
          if (listed > 0) c.indices = listed;
        }
      }
    }
  }
  sweep.add({.queries = 70,
             .keys = 4500,
             .heads = 2,
             .d = 512,
             .causal = true,
             .batch_invariant = true,
             .rising = true});
  check(sweep.cases);
}

TEST_P(Routes, HeadRatios) {
  Sweep sweep(7);
  for (const int group : {2, 3, 5, 6, 7, 8, 12, 16, 17, 32, 48, 64, 71, 128, 130, 200}) {
    for (const int queries : {1, 2, 11, 600 / group}) {
      const int kv_heads = sweep.random.between(1, 2);
      sweep.add({.batch = 2,
                 .queries = queries,
                 .keys = queries == 2 ? 14 : 150,
                 .heads = group * kv_heads,
                 .kv_heads = kv_heads,
                 .d = sweep.random.pick({64, 128})});
    }
  }
  check(sweep.cases);
}

/// A persistent kernel has to carry its pipeline from one tile to the next, empty ones included.
TEST_P(Routes, MoreTilesThanProcessors) {
  const int many = is_fast() ? 8 : 1;
  Sweep sweep(11);
  for (const int d : is_fast() ? std::vector{64, 128, 256} : std::vector{32}) {
    const int batch = many * 128 / std::max(d, 128);
    sweep.add({.batch = batch,
               .queries = 650,
               .keys = 650,
               .heads = 8,
               .kv_heads = 2,
               .d = d,
               .causal = true});
    sweep.add({.batch = batch, .queries = 400, .keys = 130, .heads = 12, .kv_heads = 12, .d = d});
    sweep.add({.batch = 40 * batch, .queries = 12, .keys = 12, .heads = 6, .kv_heads = 6, .d = d});
    sweep.add({.batch = 25 * batch, .keys = 200, .heads = 8, .kv_heads = 2, .d = d});
    sweep.add({.batch = 25 * batch,
               .keys = 300,
               .heads = 8,
               .kv_heads = 2,
               .d = d,
               .cache = Cache::paged,
               .k_lengths = sweep.lengths(25 * batch, 0, 300)});
    Case& mixed = sweep.add({.batch = 30 * batch,
                             .queries = 300,
                             .keys = 300,
                             .heads = 8,
                             .kv_heads = 2,
                             .d = d,
                             .packed_q = true,
                             .cache = Cache::paged,
                             .causal = true});
    mixed.k_lengths = sweep.lengths(mixed.batch, 0, 300);
    for (const int keys : mixed.k_lengths)
      mixed.q_lengths.push_back(sweep.random.pick({1, 1, 1, 1, 0, 3, 3, keys}));
  }
  check(sweep.cases);
}

TEST_P(Routes, LongKeysWithRisingScores) {
  Sweep sweep(12);
  for (const int keys : is_fast() ? std::vector{2049, 8191, 40'000} : std::vector{2049, 9000}) {
    for (const int queries : kQueryCounts) {
      for (const bool rising : {false, true}) {
        Case& c = sweep.add({.queries = queries,
                             .keys = keys,
                             .heads = 2,
                             .d = is_fast() ? sweep.random.pick({64, 128}) : 64,
                             .rising = rising});
        if (queries == 5) c.cache = Cache::paged;
      }
    }
  }
  check(sweep.cases);
}

TEST_P(Routes, NothingToDo) {
  Sweep sweep(13);
  for (const Cache cache : {Cache::dense, Cache::partial, Cache::packed, Cache::paged}) {
    for (const bool packed_q : {false, true}) {
      sweep.add({.batch = 0,
                 .queries = 3,
                 .keys = 3,
                 .packed_q = packed_q,
                 .padding = packed_q ? 2 : 0,
                 .cache = cache});
      sweep.add({.batch = 2,
                 .queries = 0,
                 .keys = 3,
                 .packed_q = packed_q,
                 .padding = packed_q ? 2 : 0,
                 .cache = cache});
      for (const int queries : kQueryCounts) {
        sweep.add({.batch = 2,
                   .queries = queries,
                   .keys = 0,
                   .packed_q = packed_q,
                   .cache = cache,
                   .sinks = queries == 5});
      }
    }
  }
  check(sweep.cases);
}

}  // namespace
}  // namespace foveal::verify
