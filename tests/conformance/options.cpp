// Each option and each kind of cache, for decoding and for prompts.
#include "conformance/sweep.hpp"

namespace foveal::verify {
namespace {

using enum DType;

TEST_P(Routes, EachOptionAlone) {
  const std::vector<void (*)(Case&)> options{
      [](Case& c) { c.mask = "bhqk"; },
      [](Case& c) { c.mask = "b11k"; },
      [](Case& c) { c.bias = "bhqk"; },
      [](Case& c) { c.bias = "hqk", c.narrow_options = true; },
      [](Case& c) { c.ranges = Ranges::random; },
      [](Case& c) { c.ranges = Ranges::documents; },
      [](Case& c) { c.indices = 40; },
      [](Case& c) { c.alibi = true; },
      [](Case& c) { c.softcap = 2; },
      [](Case& c) { c.softcap = 50; },
      [](Case& c) { c.sinks = true; },
      [](Case& c) { c.q_starts = c.causal = true; },
      [](Case& c) { c.scale = -0.08; },
      [](Case& c) { c.lse = false; },
      [](Case& c) { c.batch_invariant = true; },
      [](Case& c) { c.sharing = Sharing::v_in_k; },
      [](Case& c) { c.q_layout = c.kv_layout = Layout::broadcast; },
      [](Case& c) { c.q_layout = c.kv_layout = c.out_layout = Layout::reversed; },
      [](Case& c) { c.q_layout = c.kv_layout = c.out_layout = Layout::spread; },
  };
  Sweep sweep(8);
  for (const auto option : options) {
    for (const int queries : kQueryCounts) {
      for (const int keys : {15, 333}) {
        option(sweep.add({.batch = 2,
                          .queries = queries,
                          .keys = keys,
                          .heads = 4,
                          .kv_heads = 2,
                          .d = sweep.random.pick({64, 128})}));
      }
    }
  }
  check(sweep.cases);
}

TEST_P(Routes, QkvBias) {
  // The keys' part shows only through the cap, the sinks and lse, and the values' part in no row
  // that is empty.
  const std::vector<void (*)(Case&)> companions{
      [](Case& c) { c.lse = false; },
      [](Case& c) { c.qkv_bias = "q"; },
      [](Case& c) { c.qkv_bias = "k"; },
      [](Case& c) { c.qkv_bias = "v", c.lse = false; },
      [](Case& c) { c.softcap = 2, c.lse = false; },
      [](Case& c) { c.sinks = true, c.lse = false; },
      [](Case& c) { c.softcap = 3, c.sinks = c.alibi = c.narrow_options = true; },
      [](Case& c) { c.causal = true, c.q_start = -2, c.lse = false; },
      [](Case& c) { c.bias = "b1qk", c.dv = 32; },
      [](Case& c) { c.indices = 40, c.softcap = 2; },
      [](Case& c) { c.rotary = 8, c.batch_invariant = true; },
      [](Case& c) { c.k_dtype = c.v_dtype = q8_0; },
      [](Case& c) { c.d = c.dv = 13, c.option_layout = Layout::spread; },
      [](Case& c) {
        c.packed_q = c.sinks = true, c.padding = 3, c.q_lengths = {c.queries, 1};
      },
  };
  Sweep sweep(21);
  for (const auto companion : companions) {
    for (const int queries : kQueryCounts) {
      for (const int keys : {15, 333}) {
        companion(sweep.add({.batch = 2,
                             .queries = queries,
                             .keys = keys,
                             .heads = 4,
                             .kv_heads = 2,
                             .d = sweep.random.pick({64, 128}),
                             .qkv_bias = "qkv"}));
      }
    }
  }
  check(sweep.cases);
}

TEST_P(Routes, PagedAndRaggedBatches) {
  Sweep sweep(9);
  const auto add = [&](Cache cache, int page) {
    const Case base{
        .batch = 6, .keys = 520, .heads = 8, .kv_heads = 2, .cache = cache, .page = page};
    for (const std::vector<int>& q_lengths :
         {std::vector<int>{}, {1, 4, 0, 2, 3, 1}, {1, 140, 1, 0, 33, 1}}) {
      for (const bool windowed : {false, true}) {
        Case& c = sweep.add(base);
        c.d = c.dv = sweep.random.pick({64, 128});
        c.k_lengths = {sweep.near(kKeyTiles), 520,     sweep.random.between(0, 1), 77,
                       sweep.near(kKeyTiles), 2 * page};
        c.q_lengths = q_lengths;
        c.packed_q = !q_lengths.empty();
        c.queries = c.packed_q ? q_lengths[1] : 1;
        c.max_q = sweep.random.chance(0.7F);
        c.padding = c.packed_q ? sweep.random.pick({0, 0, 5}) : 0;
        if (windowed) c.window = Window{sweep.random.between(20, 200), 0};
        if (sweep.random.chance(0.3F)) c.sharing = Sharing::interleaved;
      }
    }
    Case& brief = sweep.add(base);
    brief.queries = brief.keys = 16;
    brief.packed_q = brief.max_q = true;
    brief.q_lengths = sweep.lengths(brief.batch, 0, 16);
    brief.k_lengths = sweep.lengths(brief.batch, 0, 16);
  };
  for (const int page : kPageSizes) add(Cache::paged, page);
  for (const Cache cache : {Cache::partial, Cache::packed}) add(cache, 100);
  check(sweep.cases);
}

TEST_P(Routes, ListedKeysAroundTileEdges) {
  Sweep sweep(15);
  for (const int tile : kKeyTiles) {
    for (const int step : {-1, 0, 1}) {
      Case& c =
          sweep.add({.batch = 2,
                     .queries = sweep.random.pick({1, 3, 20}),
                     .keys = 700,
                     .heads = 2 * sweep.random.pick({1, 4, 17}),
                     .kv_heads = 2,
                     .d = sweep.head_size(),
                     .k_dtype = sweep.random.pick({f16, f16, fp8, q8_0}),
                     .cache = sweep.random.pick({Cache::partial, Cache::packed, Cache::paged}),
                     .k_lengths = sweep.lengths(2, 1, 700),
                     .indices = tile + step});
      c.sinks = sweep.random.chance(0.3F);
    }
  }
  check(sweep.cases);
}

TEST_P(Routes, PromptsOverAnFp8Cache) {
  Sweep sweep(15);
  for (const DType dtype : {f16, bf16}) {
    for (const Cache cache : {Cache::dense, Cache::partial, Cache::packed, Cache::paged}) {
      // A GPU gets more tiles than it has processors, of one block of keys and of many.
      for (const int keys : {40, 130, is_fast() ? 2500 : 300}) {
        const int batch = is_fast() && keys < 200 ? 50 : 2;
        Case& c = sweep.add({.batch = batch,
                             .queries = 70,
                             .keys = keys,
                             .heads = 8,
                             .kv_heads = 2,
                             .d = sweep.random.pick({64, 112, 128}),
                             .dtype = dtype,
                             .k_dtype = fp8,
                             .scales = Scales::head,
                             .cache = cache,
                             .causal = true,
                             .batch_invariant = sweep.random.chance(0.3F)});
        if (cache != Cache::dense) c.k_lengths = sweep.lengths(batch, 1, keys);
        if (sweep.random.chance(0.3F)) c.scale = -0.1;
      }
    }
  }
  check(sweep.cases);
}

TEST_P(Routes, QuantizedCaches) {
  Sweep sweep(10);
  const auto add = [&](DType k, DType v, Scales scales) {
    for (const int queries : kQueryCounts) {
      for (const Cache cache : {Cache::partial, Cache::paged}) {
        const int keys = queries == 5 && cache == Cache::partial ? 16 : 400;
        sweep.add({.batch = 2,
                   .queries = queries,
                   .keys = keys,
                   .heads = 8,
                   .kv_heads = 2,
                   .d = sweep.random.pick({32, 64, 96, 128, 128, 256}),
                   .k_dtype = k,
                   .v_dtype = v,
                   .scales = scales,
                   .cache = cache,
                   .k_lengths = sweep.lengths(2, 1, keys)});
      }
    }
  };
  for (const Scales scales :
       {Scales::none, Scales::tensor, Scales::head, Scales::token, Scales::block}) {
    add(fp8, fp8, scales);
  }
  for (const auto& [k, v] :
       {std::pair{q8_0, q8_0}, {q4_0, q4_0}, {q8_0, q4_0}, {q8_0, f16}, {f16, q4_0}}) {
    add(k, v, Scales::none);
  }
  add(fp8, q8_0, Scales::head);
  check(sweep.cases);
}

}  // namespace
}  // namespace foveal::verify
