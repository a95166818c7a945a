// Calls whose queries or cache are fp8.
#include "conformance/sweep.hpp"

namespace foveal::verify {
namespace {

using enum DType;

/// Adds the case with q, k and v in fp8, and scales that one factor for each head can express.
Case& add_fp8(Sweep& sweep, const Case& c) {
  Case& added = sweep.add(c);
  added.dtype = added.k_dtype = added.v_dtype = fp8;
  added.scales = sweep.random.pick({Scales::none, Scales::tensor, Scales::head, Scales::head});
  return added;
}

TEST_P(Routes, Fp8AroundTileEdges) {
  Sweep sweep(81);
  for (const int d : {64, 128, 256}) {
    for (const int keys : kKeyTiles) {
      const int kv_heads = sweep.random.between(1, 2);
      add_fp8(sweep, {.batch = sweep.random.between(1, 2),
                      .queries = sweep.near(kRowTiles),
                      .keys = keys + sweep.random.between(-1, 1),
                      .heads = kv_heads * sweep.random.pick({1, 1, 3, 4}),
                      .kv_heads = kv_heads,
                      .d = d});
    }
  }
  check(sweep.cases);
}

TEST_P(Routes, Fp8RaggedBatches) {
  Sweep sweep(82);
  for (const int d : {64, 128, 256}) {
    for (const int queries : kQueryCounts) {
      for (const Cache cache : {Cache::partial, Cache::packed, Cache::paged, Cache::paged}) {
        Case& c = add_fp8(sweep, {.batch = 3,
                                  .queries = queries,
                                  .keys = 600,
                                  .heads = 4,
                                  .kv_heads = 2,
                                  .d = d,
                                  .packed_q = cache == Cache::packed || sweep.random.chance(0.5F),
                                  .cache = cache,
                                  .k_lengths = sweep.lengths(3, 0, 600),
                                  .page = sweep.random.pick({1, 3, 16, 64, 256}),
                                  .sinks = sweep.random.chance(0.2F)});
        if (c.packed_q) c.q_lengths = sweep.lengths(3, 0, queries);
        if (sweep.random.chance(0.2F)) c.window = Window::of(sweep.near(kKeyTiles));
      }
    }
  }
  check(sweep.cases);
}

TEST_P(Routes, Fp8CacheUnderWiderQueries) {
  Sweep sweep(87);
  Random& random = sweep.random;
  for (const int d : {64, 72, 128, 192, 256}) {
    for (const int queries : kQueryCounts) {
      for (const int page : {1, 16}) {
        sweep.add({.batch = 3,
                   .queries = queries,
                   .keys = 600,
                   .heads = 8,
                   .kv_heads = 2,
                   .d = d,
                   .k_dtype = fp8,
                   .scales = random.pick({Scales::tensor, Scales::head}),
                   .cache = page == 1 || random.chance(0.7F) ? Cache::paged : Cache::partial,
                   .k_lengths = sweep.lengths(3, 0, 600),
                   .page = page,
                   .softcap = random.chance(0.2F) ? std::optional(30.0) : std::nullopt,
                   .kv_layout = d == 72 ? Layout::padded : Layout::contiguous});
      }
    }
  }
  check(sweep.cases);
}

TEST_P(Routes, Fp8QueriesWithAnyScalesAndCache) {
  Sweep sweep(83);
  for (const Scales scales : {Scales::head, Scales::token, Scales::block}) {
    for (const DType cache : {fp8, bf16, q8_0}) {
      for (const int queries : kQueryCounts) {
        Case& c = add_fp8(sweep, {.batch = 2,
                                  .queries = queries,
                                  .keys = queries == 5 ? 16 : 200,
                                  .heads = 4,
                                  .kv_heads = 2,
                                  .d = sweep.random.pick({32, 96, 128})});
        c.k_dtype = c.v_dtype = cache;
        c.scales = scales;
        if (sweep.random.chance(0.2F)) c.indices = 40;
      }
    }
  }
  check(sweep.cases);
}

const Case kSeveralBlocks{.queries = 20, .keys = 400, .heads = 2, .d = 128, .dtype = fp8};

/// Whole numbers keep the dot products exact on tensor cores that sum in few bits.
TEST_P(Routes, Fp8ScoresOfAnySize) {
  Cases cases;
  for (const double scale : {1e-8, 0.05, 0.9, 3.0, 1e4, 1e9, 1e20}) {
    cases.emplace_back(kSeveralBlocks).scale = scale;
  }
  for (const float size : {1.0F, 256.0F}) {
    check(cases, [&](Sample& s) {
      fill(s.call.q, size);
      // The largest dot product is negative, and several keys of several blocks have it.
      fill(s.call.k, [&](const Index& at) { return at[3] <= (at[1] + 20) % 77 ? -size : 0; });
    });
  }
}

TEST_P(Routes, Fp8WithExtremeBiases) {
  Case c = kSeveralBlocks;
  c.bias = "qk";
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  // By query, for the first keys and for the rest.
  static constexpr std::array<std::array<float, 2>, 7> kBiases{{{kLowest, kLowest},
                                                                {kLowest, 0},
                                                                {0, kLowest},
                                                                {-kInfinity, kLowest},
                                                                {-kInfinity, -kInfinity},
                                                                {0, -200},
                                                                {-200, 0}}};
  check_all({c}, [](Sample& s) {
    fill(*s.call.bias, [](const Index& at) { return kBiases[at[0] % 7][at[1] < 150 ? 0 : 1]; });
  });
}

/// Among small whole numbers, some keys outweigh the others by more than e4m3 or f32 can hold.
TEST_P(Routes, Fp8WithSuddenLargeScores) {
  Case c = kSeveralBlocks;
  c.keys = 1000;
  // Rows of one warp, of several warps and of several warpgroups meet different leaps.
  for (const int period : {1, 8, 32}) {
    c.queries = 5 * period - period / 2;
    check_all({c}, [&](Sample& s) {
      static constexpr std::array<float, 5> kQueries{0, 1, 4, -16, 16};
      Random random(period);
      for (const Tensor& t : {s.call.q, s.call.k})
        fill(t, [&](const Index& /*at*/) { return random.between(-1, 1); });
      fill(slice(s.call.q, 3, 0, 1), [&](const Index& at) { return kQueries[at[1] / period]; });
      fill(slice(s.call.k, 3, 0, 1), [](const Index& at) {
        if (at[1] == 400 || at[1] == 520) return 20;
        return at[1] == 700 || at[1] == 800 ? 128 : 0;
      });
    });
  }
}

/// Beside the first key each of the others is too small for e4m3, but together they count.
TEST_P(Routes, Fp8KeepsManySmallWeights) {
  const int keys = is_fast() ? 65'536 : 1024;
  check_all({{.queries = 8, .keys = keys, .dtype = fp8, .scale = 13.0 / 64}}, [](Sample& s) {
    fill(s.call.q, 1);
    fill(s.call.k, [](const Index& at) { return at[1] == 0 ? 1 : 0; });
    fill(s.call.v, [](const Index& at) { return at[1] == 0 ? 1 : -1; });
  });
}

/// Values of one sign make the sums grow, so that an accumulator of few bits drops the late keys.
TEST_P(Routes, Fp8IsAsAccurateOverALongContext) {
  const auto error_over = [&](int keys) {
    const Sample sample({.queries = 8, .keys = keys, .dtype = fp8});
    if (!accepts(sample)) return 0.0;
    const std::span values(static_cast<uint8_t*>(sample.call.v.data), sample.call.v.elements());
    for (uint8_t& code : values) code &= 0x7F;
    const Outcome outcome =
        try_route(route(), device(), sample, Judge::kDefaultEffort, {}, depth());
    EXPECT_EQ(outcome.failure, "");
    return outcome.error;
  };
  const double short_error = error_over(1024);
  // Rounding to bf16 is most of both errors, and scatters by far less than this.
  EXPECT_LE(error_over(scaled(131'072)), 1.5 * short_error);
}

}  // namespace
}  // namespace foveal::verify
