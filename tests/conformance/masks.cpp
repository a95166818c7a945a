// Masks with structure, whose hidden tiles a route may skip and whose full tiles it need not mask.
#include "conformance/spoil.hpp"
#include "conformance/sweep.hpp"

namespace foveal::verify {
namespace {

using enum DType;

/// Rectangles that are hidden, full or speckled, at sizes that may or may not be a kernel's.
class Patchwork {
 public:
  explicit Patchwork(uint64_t seed)
      : random_(seed),
        seed_(seed),
        rows_(random_.pick({1, 16, 50, 128, 192, 1000})),
        keys_(random_.pick({16, 63, 64, 128, 129, 300})),
        density_(random_.pick({0.0F, 0.05F, 0.3F, 0.3F, 0.7F, 1.0F})),
        speckled_(random_.pick({0.0F, 0.1F, 0.5F})) {}

  /// `at` has the axes of a mask of this rank, whose last is the key.
  bool shows(const Index& at, int rank) {
    uint64_t patch = seed_ * 31 + at[rank - 1] / keys_;
    if (rank > 1) patch = patch * 1009 + at[rank - 2] / rows_;
    for (int axis = 0; axis < rank - 2; ++axis) patch = patch * 131 + at[axis];
    Random of_patch(patch);
    const bool is_shown = of_patch.chance(density_);
    // A single odd entry has to be found too.
    const bool is_odd = of_patch.chance(speckled_) && random_.chance(of_patch.pick({0.001F, 0.5F}));
    return is_shown != is_odd;
  }

 private:
  Random random_;
  uint64_t seed_;
  int rows_;
  int keys_;
  float density_;
  float speckled_;
};

void draw_patches(Sample& s) {
  Patchwork patches(s.spec.seed);
  if (const std::optional<Tensor>& mask = s.call.mask) {
    // Any byte but zero is true.
    const int truth = s.spec.seed % 3 == 0 ? 0x80 : 1;
    fill(*mask, [&](const Index& at) { return patches.shows(at, mask->rank) ? truth : 0; });
    return;
  }
  const Tensor& bias = *s.call.bias;
  fill(bias, [&](const Index& at) {
    if (!patches.shows(at, bias.rank)) return -kInfinity;
    return at[bias.rank - 1] % 509 == 7 ? 2.0F : 0.0F;
  });
}

Case& add_masked(Sweep& sweep, int queries, int keys) {
  Random& random = sweep.random;
  const int kv_heads = random.between(1, 2);
  Case& c = sweep.add({.batch = random.between(1, 2),
                       .queries = queries,
                       .keys = keys,
                       .heads = kv_heads * random.pick({1, 1, 3, 4}),
                       .kv_heads = kv_heads,
                       .d = sweep.head_size(),
                       .mask = random.pick({"bhqk", "b1qk", "1hqk", "qk", "qk", "b11k", "bh1k"})});
  c.causal = random.chance(0.25F);
  return c;
}

TEST_P(Routes, MaskOfPatches) {
  Sweep sweep(121);
  Random& random = sweep.random;
  for (int n = 0; n < (is_fast() ? 80 : 16); ++n) {
    const int keys = random.pick({272, 384, 512, 700}) + random.pick({0, 0, 1, -1});
    Case& c = add_masked(sweep, random.chance(0.8F) ? sweep.near(kRowTiles) : 1, keys);
    c.option_layout = random.pick({Layout::contiguous, Layout::contiguous, Layout::padded,
                                   Layout::odd, Layout::spread, Layout::reversed});
    c.batch_invariant = random.chance(0.15F);
    c.sinks = random.chance(0.2F);
    if (random.chance(0.15F)) c.softcap = 20;
    if (random.chance(0.15F)) c.bias = "hqk";
    if (random.chance(0.15F)) c.window = Window{200, 30};
    if (random.chance(0.15F)) c.ranges = Ranges::documents;
  }
  check(sweep.cases, draw_patches);
}

void make_ragged(Sweep& sweep, Case& c) {
  c.batch = 3;
  c.packed_q = c.max_q = true;
  c.cache = sweep.random.pick({Cache::partial, Cache::packed, Cache::paged, Cache::paged});
  c.page = sweep.random.pick(kPageSizes);
  c.q_lengths = sweep.lengths(3, 0, c.queries);
  c.k_lengths = sweep.lengths(3, 0, c.keys);
}

TEST_P(Routes, MaskOfPatchesInRaggedBatches) {
  Sweep sweep(122);
  for (int n = 0; n < (is_fast() ? 30 : 6); ++n) {
    make_ragged(sweep, add_masked(sweep, sweep.random.pick({31, 150}), 640));
  }
  check(sweep.cases, draw_patches);
}

TEST_P(Routes, MaskOfPatchesAsABias) {
  Sweep sweep(123);
  Random& random = sweep.random;
  for (int n = 0; n < (is_fast() ? 30 : 4); ++n) {
    Case& c = add_masked(sweep, random.pick({70, 200}), random.pick({1024, 1096, 1101}));
    c.mask = {};
    c.bias = random.pick({"b1qk", "qk", "b11k"});
    c.narrow_options = random.chance(0.6F);
  }
  check(sweep.cases, draw_patches);
}

Case& add_block_masked(Sweep& sweep, int queries, int keys) {
  Random& random = sweep.random;
  Case& c = add_masked(sweep, queries, keys);
  c.mask = {};
  c.block_mask = {.queries = random.pick({1, 16, 50, 64, 128, 128, 256}),
                  .keys = random.pick({5, 16, 32, 64, 100, 128, 128, 256}),
                  .heads = random.pick({1, c.kv_heads, c.heads}),
                  .differs_by_sequence = random.chance(0.5F),
                  .has_partial = random.chance(0.6F)};
  return c;
}

TEST_P(Routes, BlockMask) {
  Sweep sweep(125);
  Random& random = sweep.random;
  for (int n = 0; n < (is_fast() ? 80 : 16); ++n) {
    const int keys = random.pick({30, 272, 384, 700, 2200}) + random.pick({0, 0, 1, -1});
    Case& c = add_block_masked(sweep, random.chance(0.8F) ? sweep.near(kRowTiles) : 1, keys);
    c.option_layout = random.pick({Layout::contiguous, Layout::contiguous, Layout::spread});
    c.batch_invariant = random.chance(0.15F);
    if (random.chance(0.15F)) c.softcap = 20;
    if (random.chance(0.15F)) c.bias = "hqk";
    if (random.chance(0.15F)) c.window = Window{200, 30};
    if (random.chance(0.15F)) c.ranges = Ranges::documents;
    if (random.chance(0.1F)) c.k_dtype = c.v_dtype = fp8;
    if (random.chance(0.05F)) c.indices = 40;
  }
  check(sweep.cases);
}

TEST_P(Routes, BlockMaskInRaggedBatches) {
  Sweep sweep(126);
  for (int n = 0; n < (is_fast() ? 30 : 6); ++n) {
    make_ragged(sweep, add_block_masked(sweep, sweep.random.pick({1, 31, 150}), 640));
  }
  check(sweep.cases);
}

TEST_P(Routes, HiddenByBlockMask) {
  Sweep sweep(127);
  for (int n = 0; n < (is_fast() ? 20 : 4); ++n) {
    add_block_masked(sweep, sweep.random.pick({1, 40, 150}), sweep.random.pick({50, 400}));
  }
  check(sweep.cases, spoil_hidden);
}

/// Enough tiles that a GPU deals out the last ones by what their rows see.
TEST_P(Routes, MaskOfPatchesOverManyTiles) {
  if (!is_fast() || !on_gpu()) return;
  Sweep sweep(128);
  for (const char* mask : {"qk", "qk", "1hqk"}) {
    sweep.add({.queries = 2100, .keys = 300, .heads = 72, .kv_heads = 18, .d = 32, .mask = mask});
  }
  check(sweep.cases, draw_patches);
}

/// More keys than a pass over the mask takes at a time, and enough to split them.
TEST_P(Routes, MaskOfPatchesOverManyKeys) {
  Sweep sweep(124);
  for (const int keys : {33'000, 70'001}) {
    for (const bool is_invariant : {false, true}) {
      sweep.add({.queries = is_fast() ? 70 : 2,
                 .keys = is_fast() ? keys : keys / 16,
                 .heads = 2,
                 .mask = "qk",
                 .batch_invariant = is_invariant});
    }
  }
  check(sweep.cases, draw_patches);
}

}  // namespace
}  // namespace foveal::verify
