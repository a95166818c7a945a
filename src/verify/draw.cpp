// Each unusual choice is rare, so that a route which declines all of them still gets many cases.
#include <algorithm>

#include "core/numbers.hpp"
#include "verify/case.hpp"
#include "verify/random.hpp"

namespace foveal::verify {
namespace {

using enum DType;

void draw_shape(Random& random, Case& c) {
  c.batch = random.between(1, 4);
  c.kv_heads = random.pick({1, 1, 2, 3});
  c.heads = c.kv_heads * random.pick({1, 1, 1, 2, 3, 4, 4, 5, 7, 8});
  c.queries = random.between(1, random.pick({1, 1, 4, 16, 32, 80, 200, 300}));
  c.keys = random.between(1, random.pick({8, 32, 100, 300, 300, 700}));
  if (random.chance(0.15F)) c.keys = c.queries;
  if (c.queries > 80) c.batch = std::min(c.batch, 2);
  c.d = c.dv = random.pick({16, 32, 64, 64, 64, 96, 128, 128, 128, 256});
  if (random.chance(0.2F)) c.d = c.dv = 8 * random.between(1, 32);
  if (random.chance(0.06F)) c.d = c.dv = random.between(1, 140);
  if (random.chance(0.06F)) c.dv = random.pick({1, 13, 32, 64, 128});
}

/// Gemma 4's global layers, MLA and DeepSeek V4.
void widen(Random& random, Case& c) {
  c.d = random.pick({288, 384, 512, 512, 576, 576});
  c.dv = random.pick({std::min(c.d, 512), std::min(c.d, 512), 256});
  c.queries = std::min(c.queries, 90);
  if (random.chance(0.4F)) c.heads = c.kv_heads * random.pick({16, 24, 128});
  if (c.heads > 32) c.queries = std::min(c.queries, 3);
}

void draw_dtypes(Random& random, Case& c) {
  c.dtype = c.k_dtype = c.v_dtype = random.pick({f16, f16, f16, bf16, bf16, bf16, f32, f32});
  if (c.dtype == f32 && random.chance(0.25F)) {
    c.k_dtype = random.pick({f16, bf16});
    c.v_dtype = random.pick({c.k_dtype, c.k_dtype, f16, f32});
  }
  if (!random.chance(0.12F)) return;
  c.k_dtype = c.v_dtype = random.pick({fp8, fp8, q8_0, q4_0});
  if (random.chance(0.3F)) c.v_dtype = random.pick({c.dtype, fp8, q8_0, q4_0});
  if (is_blocked(c.k_dtype) || is_blocked(c.v_dtype)) {
    c.d = round_up(c.d, kBlockChannels);
    c.dv = round_up(c.dv, kBlockChannels);
  }
  if (c.k_dtype == fp8 || c.v_dtype == fp8) c.scales = static_cast<Scales>(random.between(0, 4));
}

std::vector<int> draw_lengths(Random& random, int batch, int capacity) {
  std::vector<int> lengths(batch);
  for (int& length : lengths) {
    length = random.chance(0.3F) ? random.pick({0, 1, capacity}) : random.between(1, capacity);
  }
  return lengths;
}

void draw_batch(Random& random, Case& c) {
  if (random.chance(0.6F)) return;
  c.cache = random.pick({Cache::partial, Cache::packed, Cache::paged, Cache::paged});
  c.page = random.pick({1, 3, 8, 16, 16, 48, 64, 256});
  c.k_lengths = draw_lengths(random, c.batch, c.keys);
  c.packed_q = random.chance(c.cache == Cache::packed ? 0.85F : 0.4F);
  if (!c.packed_q) return;
  c.q_lengths = draw_lengths(random, c.batch, c.queries);
  c.max_q = random.chance(0.6F);
  if (random.chance(0.3F)) c.padding = random.between(1, 70);
  if (random.chance(0.1F)) {
    c.cache = Cache::dense;
    c.k_lengths.clear();
  }
}

void draw_visibility(Random& random, Case& c) {
  c.causal = random.chance(0.5F);
  if (random.chance(0.25F)) {
    const int before = random.between(0, random.pick({4, c.keys}));
    c.window = Window{before, random.pick({0, before, random.between(0, c.keys)})};
  }
  if (random.chance(0.15F)) c.q_start = random.pick({0, random.between(-c.queries, c.keys + 8)});
  c.q_starts = !c.q_start && random.chance(0.08F);
  if (random.chance(0.1F)) c.ranges = random.pick({Ranges::random, Ranges::documents});
  if (random.chance(0.05F)) c.indices = random.between(0, 80);
}

void draw_scores(Random& random, Case& c) {
  constexpr std::array kAxes{"bhqk", "bhqk", "b1qk", "1hqk", "b11k", "h1k", "qk", "k", "bhq1"};
  if (random.chance(0.09F)) c.mask = random.pick(kAxes);
  if (random.chance(0.11F)) c.bias = random.pick(kAxes);
  if (random.chance(0.07F)) c.softcap = random.pick({0.5, 2.0, 30.0, 50.0});
  if (random.chance(0.15F)) c.scale = random.pick({0.0, -1.0, 0.3, 0.8}) / std::sqrt(c.d);
  c.alibi = random.chance(0.07F);
  c.sinks = random.chance(0.12F);
  c.narrow_options = (c.alibi || c.sinks || !c.bias.empty()) && random.chance(0.5F);
  c.lse = random.chance(0.7F);
  c.batch_invariant = random.chance(0.06F);
  c.rising = !is_quantized(c.k_dtype) && random.chance(0.1F);
}

void draw_layouts(Random& random, Case& c) {
  using enum Layout;
  const auto layout = [&] {
    if (random.chance(0.05F)) return random.pick({odd, spread, reversed, broadcast});
    return random.pick({contiguous, contiguous, contiguous, transposed, padded});
  };
  c.q_layout = layout();
  c.kv_layout = layout();
  c.out_layout = layout();
  if (random.chance(0.2F)) c.option_layout = random.pick({transposed, padded, odd, spread});
  if (random.chance(0.04F)) c.offset = random.between(1, 3);
  if (c.k_dtype == c.v_dtype && random.chance(0.2F)) {
    c.sharing = c.dv <= c.d && random.chance(0.4F) ? Sharing::v_in_k : Sharing::interleaved;
  }
}

void draw_fp8_queries(Random& random, Case& c) {
  if (!random.chance(0.08F)) return;
  c.dtype = fp8;
  c.rising = false;
  if (!is_quantized(c.k_dtype) || !is_quantized(c.v_dtype)) {
    c.k_dtype = c.v_dtype = random.chance(0.85F) ? fp8 : bf16;
  }
  using enum Scales;
  c.scales = random.pick({none, tensor, tensor, head, head, head, token, block});
}

}  // namespace

std::vector<Case> typical_cases() {
  return {{.batch = 2, .queries = 300, .keys = 300, .heads = 4, .d = 128, .causal = true},
          {.keys = 5000, .heads = 8, .kv_heads = 2, .d = 128, .dtype = bf16},
          {.batch = 3,
           .queries = 90,
           .keys = 3000,
           .heads = 4,
           .packed_q = true,
           .q_lengths = {1, 90, 1},
           .cache = Cache::paged,
           .k_lengths = {3000, 200, 17},
           .causal = true},
          {.batch = 2, .keys = 900, .heads = 8, .cache = Cache::paged, .indices = 300},
          {.batch = 9, .queries = 8, .keys = 8, .heads = 4, .kv_heads = 4},
          {.batch = 9, .queries = 8, .keys = 8, .heads = 4, .kv_heads = 4, .dtype = f32},
          {.queries = 300,
           .keys = 700,
           .heads = 4,
           .d = 128,
           .dtype = fp8,
           .scales = Scales::head,
           .causal = true}};
}

Case draw_case(uint64_t seed) {
  Random random(~seed);
  Case c{.seed = seed};
  draw_shape(random, c);
  if (seed % 12 == 0) widen(random, c);
  draw_dtypes(random, c);
  draw_batch(random, c);
  draw_visibility(random, c);
  draw_scores(random, c);
  draw_layouts(random, c);
  draw_fp8_queries(random, c);
  // A route may round q plus its bias to 16 bits, which rising scores would magnify.
  if (!c.rising && random.chance(0.06F)) c.qkv_bias = random.pick({"qkv", "qkv", "qkv", "kv"});
  // The rows of a mask or a bias have to agree with `max_q`.
  if (c.packed_q && c.mask.empty() && c.bias.empty() && random.chance(0.25F)) {
    c.low_max_q = random.pick({0, 1, c.queries / 3});
  }
  return c;
}

}  // namespace foveal::verify
