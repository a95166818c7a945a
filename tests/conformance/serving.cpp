// What an inference engine asks of a call: few rows over long paged caches, in fp8 and in MLA's
// layouts, with any head ratio, and trees of draft tokens.
#include "conformance/spoil.hpp"
#include "conformance/sweep.hpp"

namespace foveal::verify {
namespace {

using enum DType;

/// A ragged batch of up to `queries` new tokens, in 16 bits.
Case& add_step(Sweep& sweep, Case shape) {
  Random& random = sweep.random;
  Case& c = sweep.add(std::move(shape));
  c.dtype = random.pick({f16, bf16, bf16});
  if (!is_quantized(c.k_dtype)) c.k_dtype = c.v_dtype = c.dtype;
  c.causal = c.causal || random.chance(0.7F);
  c.cache = random.pick({Cache::paged, Cache::paged, Cache::paged, Cache::partial, Cache::packed});
  c.page = random.pick(kPageSizes);
  c.k_lengths = sweep.lengths(c.batch, 0, c.keys);
  c.k_lengths.back() = c.keys;
  c.packed_q = c.max_q = random.chance(0.7F);
  if (c.packed_q) c.q_lengths = sweep.lengths(c.batch, random.chance(0.3F) ? 0 : 1, c.queries);
  if (c.packed_q) c.padding = random.between(0, 2);
  if (c.packed_q && c.queries > 1 && !c.tree_mask && random.chance(0.3F)) c.low_max_q = 1;
  if (!c.tree_mask && random.chance(0.3F)) c.window = Window{random.between(0, c.keys), 0};
  if (random.chance(0.3F)) c.kv_layout = Layout::transposed;
  if (random.chance(0.15F)) c.softcap = 30;
  c.sinks = random.chance(0.3F);
  c.lse = random.chance(0.7F);
  return c;
}

Cases grouped_queries(uint64_t seed) {
  Sweep sweep(seed);
  Random& random = sweep.random;
  for (const int d : {64, 80, 128, 192, 256, 512}) {
    for (const DType cache : {f16, f16, fp8, fp8, fp8}) {
      const int kv_heads = random.pick({1, 2, 3, 8});
      const int group = kv_heads == 1 ? random.pick({8, 16, 71}) : random.pick({1, 4, 5, 7});
      const bool is_large = d * kv_heads * group > 4096;
      Case& c = add_step(sweep, {.batch = is_large ? 2 : random.pick({1, 3, 13}),
                                 .queries = random.pick({1, 1, 3}),
                                 .keys = is_large ? 150 : random.pick({40, 300, 700}),
                                 .heads = kv_heads * group,
                                 .kv_heads = kv_heads,
                                 .d = d,
                                 .dv = d == 192 ? 128 : d,
                                 .k_dtype = cache});
      c.scales = random.pick({Scales::none, Scales::tensor, Scales::head, Scales::token});
      c.rising = cache != fp8 && random.chance(0.3F);
    }
  }
  return sweep.cases;
}

Cases latent_caches(uint64_t seed) {
  Sweep sweep(seed);
  Random& random = sweep.random;
  for (const DType cache : {f16, fp8, fp8, fp8_ds_mla}) {
    for (const int heads : {5, 16, 16, 40}) {
      Case& c = add_step(sweep, {.batch = random.pick({1, 3}),
                                 .queries = random.pick({1, 1, 2}),
                                 .keys = random.pick({70, 300}),
                                 .heads = heads,
                                 .d = kDsMlaChannels,
                                 .dv = kLatentChannels,
                                 .k_dtype = cache,
                                 .sharing = Sharing::v_in_k});
      c.scales = random.pick({Scales::tensor, Scales::token});
      if (cache != f16 && random.chance(0.3F)) c.indices = random.pick({1, 33, 128});
    }
  }
  return sweep.cases;
}

/// Chunks of prompts over fp8 and over pages of a few keys, which may be copied first.
Cases chunks(uint64_t seed) {
  Sweep sweep(seed);
  Random& random = sweep.random;
  for (const int d : {64, 96, 128, 256, 512, kDsMlaChannels}) {
    for (const DType cache : {f16, fp8, d == kDsMlaChannels ? fp8_ds_mla : fp8}) {
      const bool is_latent = d == kDsMlaChannels || (d == 512 && random.chance(0.5F));
      Case& c = add_step(sweep, {.batch = 2,
                                 .queries = d > 256 ? 40 : 110,
                                 .keys = 330,
                                 .heads = 2,
                                 .kv_heads = random.pick({1, 2}),
                                 .d = d,
                                 .dv = std::min(d, kLatentChannels),
                                 .k_dtype = cache,
                                 .sharing = is_latent ? Sharing::v_in_k : Sharing::separate});
      c.scales = random.pick({Scales::tensor, Scales::head, Scales::token});
      if (cache == f16) c.page = random.pick({1, 1, 3, 4});
    }
  }
  return sweep.cases;
}

TEST_P(Routes, ServeChunksOfPrompts) { check(chunks(176)); }

/// No slab of rows divides these groups.
TEST_P(Routes, ServePrimeNumbersOfHeads) {
  Sweep sweep(178);
  for (const int heads : {37, 71, 131}) {
    for (const auto& [queries, cache] : {std::pair{1, f16}, {1, fp8}, {3, f16}})
      add_step(sweep,
               {.batch = 2, .queries = queries, .keys = 200, .heads = heads, .k_dtype = cache});
  }
  check(sweep.cases);
}

TEST_P(Routes, ServeGroupedQueries) { check(grouped_queries(171)); }

TEST_P(Routes, ServeLatentCaches) { check(latent_caches(172)); }

TEST_P(Routes, ServeBesideHiddenNan) {
  check(grouped_queries(173), spoil_hidden);
  check(latent_caches(174), spoil_hidden);
  check(chunks(177), spoil_hidden);
}

TEST_P(Routes, ServeTreesOfDrafts) {
  Sweep sweep(175);
  Random& random = sweep.random;
  for (const int drafts : {1, 4, 31, 70}) {
    for (const int d : {64, 128, 128, 256, 512}) {
      Case& c = add_step(sweep, {.batch = 2,
                                 .queries = drafts,
                                 .keys = random.pick({20, 150, 260}),
                                 .heads = d > 128 ? 2 : 4,
                                 .kv_heads = random.pick({1, 2}),
                                 .d = d,
                                 .k_dtype = random.pick({f16, f16, fp8}),
                                 .tree_mask = true});
      c.causal = random.chance(0.5F);
      c.q_starts = random.chance(0.2F);
      c.batch_invariant = random.chance(0.2F);
      c.option_layout = random.pick({Layout::contiguous, Layout::transposed, Layout::spread});
      if (random.chance(0.2F)) c.mask = "b1qk";
      if (random.chance(0.2F)) c.bias = "bhqk";
      if (random.chance(0.1F)) c.indices = 20;
      if (random.chance(0.3F)) c.ranges = Ranges::random;
    }
  }
  check(sweep.cases);
}

/// Even a third of these keys is more than the tensor cores may sum in one go.
TEST_P(Routes, ServeVeryLongCaches) {
  if (!is_fast()) GTEST_SKIP() << "it is for a GPU";
  check_all({{.keys = 100'000, .heads = 9, .d = 16, .dtype = bf16, .cache = Cache::paged}});
}

/// Each draft token has a window of its own.
TEST_P(Routes, ServeDraftsInWindowsOverFp8) {
  check_all({{.batch = 2,
              .queries = 8,
              .keys = 1200,
              .heads = 2,
              .d = 256,
              .dtype = bf16,
              .k_dtype = fp8,
              .scales = Scales::tensor,
              .cache = Cache::paged,
              .k_lengths = {1200, 1027},
              .causal = true,
              .window = Window::of(1024)}});
}

}  // namespace
}  // namespace foveal::verify
