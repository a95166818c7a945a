// What a row cannot see never affects it, NaN and infinities included, whatever hides the key.
// The judge expects the rows that do see one to be non-finite, and all others to be right.
#include <algorithm>

#include "conformance/spoil.hpp"
#include "conformance/sweep.hpp"
#include "core/validate.hpp"

namespace foveal::verify {
namespace {

using enum DType;

/// Prompts, draft tokens, single queries over keys that get split, short sequences and wide heads.
const Cases kShapes{
    {.queries = 150, .keys = 150, .heads = 2, .kv_heads = 2},
    {.batch = 2, .queries = 40, .keys = 333, .heads = 2, .d = 128},
    {.batch = 2, .queries = 4, .keys = 700, .heads = 4, .kv_heads = 2, .d = 128},
    {.batch = 2, .queries = 1, .keys = 2100, .heads = 4},
    {.batch = 5, .queries = 12, .keys = 14, .heads = 2, .kv_heads = 2},
    {.queries = 3, .keys = 200, .heads = 16, .d = 576, .dv = 512, .sharing = Sharing::v_in_k},
    {.queries = 20, .keys = 90, .heads = 2, .d = 512}};

void draw_quantized_cache(Random& random, Case& c) {
  const bool is_wide = c.d > 256;
  c.k_dtype = c.v_dtype = random.pick({fp8, fp8, fp8, q8_0, q4_0, nvfp4});
  if (is_wide && c.d == c.dv && random.chance(0.5F)) c.k_dtype = c.v_dtype = fp8_bf16;
  if (c.k_dtype == fp8) c.scales = random.pick({Scales::head, Scales::token, Scales::block});
  if (c.k_dtype == fp8 && !is_wide && random.chance(0.5F)) {
    c.dtype = fp8;
    c.scales = random.pick({Scales::head, Scales::head, Scales::token});
  }
  if (c.d != c.dv) c.sharing = Sharing::separate;
}

/// Each shape in two float dtypes and with a quantized cache, after `hide` has set its options.
Cases hiding(uint64_t seed, const std::function<void(Case&, Random&)>& hide) {
  Sweep sweep(seed);
  Random& random = sweep.random;
  for (const Case& shape : kShapes) {
    for (const int format : {0, 1, 2}) {
      Case& c = sweep.add(shape);
      c.causal = false;
      if (format == 0) c.dtype = c.k_dtype = c.v_dtype = random.pick({f16, bf16});
      if (format == 1 && c.d <= 256 && random.chance(0.5F)) c.dtype = c.k_dtype = c.v_dtype = f32;
      if (format == 2) draw_quantized_cache(random, c);
      hide(c, random);
      if (format == 0) continue;
      c.sinks = random.chance(0.3F);
      c.lse = random.chance(0.7F);
      c.batch_invariant = random.chance(0.2F);
      if (random.chance(0.15F)) c.softcap = 20;
      if (random.chance(0.15F) && !c.extra) c.qkv_bias = "qkv";
      if (random.chance(0.15F)) c.rotary = 8;
    }
  }
  return sweep.cases;
}

void draw_cache(Case& c, Random& random) {
  c.cache = random.pick({Cache::dense, Cache::dense, Cache::paged});
  c.page = random.pick({16, 64});
}

/// Whether a mask or a bias hides a key: padding at both ends, single keys, and keys that only some
/// rows see.
bool is_hidden(const Case& c, const Index& at) {
  const int64_t key = at[3];
  return key < c.keys / 5 || key == c.keys - 1 || key % 37 == 5 ||
         (key % 11 == 7 && (at[1] + at[2]) % 3 != 0);
}

TEST_P(Routes, HiddenByCausal) {
  check(hiding(101,
               [](Case& c, Random& random) {
                 c.causal = true;
                 draw_cache(c, random);
                 // The last keys are then hidden from a single query too.
                 if (c.queries == 1 || random.chance(0.3F)) c.q_start = c.keys - c.queries - 2;
               }),
        spoil_hidden);
}

TEST_P(Routes, HiddenByWindow) {
  check(hiding(102,
               [](Case& c, Random& random) {
                 c.causal = random.chance(0.7F);
                 c.window = Window{c.keys / random.pick({2, 9}), 1};
                 draw_cache(c, random);
               }),
        spoil_hidden);
}

TEST_P(Routes, HiddenInOtherDocuments) {
  check(hiding(103,
               [](Case& c, Random& random) {
                 c.causal = random.chance(0.5F);
                 c.ranges = random.pick({Ranges::documents, Ranges::documents, Ranges::random});
               }),
        spoil_hidden);
}

TEST_P(Routes, HiddenInPadding) {
  const Cases cases = hiding(104, [](Case& c, Random& random) {
    c.causal = random.chance(0.5F);
    c.ranges = Ranges::documents;
    draw_cache(c, random);
  });
  check(cases, [](Sample& s) {
    const int keys = s.spec.keys;
    fill(*s.call.key_ranges, [&](const Index& at) {
      return at[2] == 0 ? keys / (3 + at[0]) + 1 : keys - (at[0] + s.spec.seed) % 2 * (keys / 7);
    });
    spoil_hidden(s);
  });
}

TEST_P(Routes, HiddenByMask) {
  const Cases cases = hiding(105, [](Case& c, Random& random) {
    c.mask = random.pick({"bhqk", "b1qk", "b11k"});
    if (random.chance(0.3F)) c.bias = "bhqk";
  });
  check(cases, [](Sample& s) {
    fill(*s.call.mask, [&](const Index& at) { return !is_hidden(s.spec, at); });
    spoil_hidden(s);
  });
}

TEST_P(Routes, HiddenOnOtherBranches) {
  const Cases cases = hiding(110, [](Case& c, Random& random) {
    c.tree_mask = true;
    c.causal = random.chance(0.5F);
    draw_cache(c, random);
  });
  check(cases, [](Sample& s) {
    // Token i's parent is (i - 1) / 2.
    fill(*s.call.tree_mask, [](const Index& at) {
      int64_t token = at[1];
      while (token > at[2]) token = (token - 1) / 2;
      return token == at[2];
    });
    spoil_hidden(s);
  });
}

TEST_P(Routes, HiddenByBias) {
  const Cases cases = hiding(106, [](Case& c, Random& random) {
    c.bias = random.pick({"bhqk", "bhqk", "1hqk", "b11k"});
    c.causal = random.chance(0.5F);
    c.narrow_options = random.chance(0.5F);
  });
  check(cases, [](Sample& s) {
    Random random(s.spec.seed);
    fill(*s.call.bias,
         [&](const Index& at) { return is_hidden(s.spec, at) ? -kInfinity : random.normal(); });
    spoil_hidden(s);
  });
}

TEST_P(Routes, HiddenByListsOfKeys) {
  check(hiding(107,
               [](Case& c, Random& random) {
                 c.causal = random.chance(0.5F);
                 if (random.chance(0.5F)) c.extra = 9;
                 if (!c.extra || random.chance(0.3F)) c.indices = std::min(c.keys / 3, 70);
                 if (!c.indices) c.window = Window{c.keys / 4, 0};
               }),
        spoil_hidden);
}

TEST_P(Routes, HiddenInRaggedBatches) {
  check(hiding(108,
               [](Case& c, Random& random) {
                 c.causal = c.packed_q = c.max_q = true;
                 c.cache = random.pick({Cache::partial, Cache::packed, Cache::paged});
                 c.batch = std::max(c.batch, 2);
                 for (int i = 0; i < c.batch; ++i) {
                   c.q_lengths.push_back(random.between(1, c.queries));
                   c.k_lengths.push_back(random.between(c.keys / 2, c.keys));
                 }
               }),
        spoil_hidden);
}

TEST_P(Routes, HiddenInRandomCalls) {
  Cases cases;
  for (int seed = 0; seed < 40; ++seed) cases.push_back(draw_case(900'000 + seed));
  check(cases, spoil_hidden);
}

/// Keys `lo <= j < hi` of every sequence hold `value`, in K and in V.
void fill_keys(const Call& call, KeyRange keys, float value) {
  for (const Tensor& cache : {call.k, call.v}) fill(slice(cache, 1, keys.lo, keys.size()), value);
}

TEST_P(Routes, HiddenNanLeavesTheBits) {
  const std::string_view own = route().name;
  if (device().kind == DeviceKind::cuda || own.ends_with(".decomposed") ||
      own.ends_with(".matrix")) {
    GTEST_SKIP() << "it may redo such rows in another order";
  }
  for (const auto& [queries, keys] : {std::pair{1, 2100}, {60, 300}, {9, 20}}) {
    for (const bool is_biased : {false, true}) {
      Case shape{.queries = queries, .keys = keys, .heads = 4, .kv_heads = 2, .causal = true};
      (is_biased ? shape.bias : shape.mask) = "k";
      for (const Case& c : in_each_dtype(shape)) {
        const Sample sample(c);
        if (!accepts(sample)) continue;
        const KeyRange padding{0, keys / 2};
        const Tensor hider = is_biased ? *sample.call.bias : *sample.call.mask;
        fill(slice(hider, 0, 0, padding.hi), is_biased ? -kInfinity : 0);
        const auto results = [&](float value) {
          fill_keys(sample.call, padding, value);
          const Placement placed(sample.memory, device());
          attention(forced(placed, sample));
          return placed.collect(sample.call);
        };
        EXPECT_TRUE(results(std::nanf("")) == results(1)) << describe(c);
      }
    }
  }
}

/// A row that sees no key is 0 whatever its query holds.
TEST_P(Routes, HiddenQueriesOfOtherRows) {
  const Cases cases = hiding(109, [](Case& c, Random& random) {
    c.causal = true;
    if (c.queries > 4 && random.chance(0.5F)) c.q_start = -2;
  });
  check(cases, [](Sample& s) {
    const Problem p = validate(s.call);
    Random random(s.spec.seed);
    for (const int query : {0, s.spec.queries / 2}) {
      spoil(p.q, {0, query}, query % p.heads, p.d, true, random);
    }
  });
}

}  // namespace
}  // namespace foveal::verify
