// Small and odd heads, biases that a batch shares, and many short sequences: vision, diffusion and
// protein models.
#include "conformance/spoil.hpp"
#include "conformance/sweep.hpp"

namespace foveal::verify {
namespace {

TEST_P(Routes, SmallHeadsOverSeveralTiles) {
  Sweep sweep(131);
  Random& random = sweep.random;
  for (const int d : {24, 32, 40, 48, 72, 80, 136, 160}) {
    for (const char* bias : {"", "1hqk", "bhqk"}) {
      if (!is_fast() && random.chance(0.7F)) continue;
      sweep.add({.batch = 2,
                 .queries = is_fast() ? random.pick({200, 384, 530}) : 40,
                 .keys = is_fast() ? random.pick({136, 384, 776}) : 136,
                 .heads = 2,
                 .kv_heads = random.between(1, 2),
                 .d = d,
                 .bias = bias,
                 .narrow_options = true});
    }
  }
  check(sweep.cases);
}

Cases short_sequences(uint64_t seed, int count, int most_sequences) {
  Sweep sweep(seed);
  Random& random = sweep.random;
  for (int n = 0; n < count; ++n) {
    const int kv_heads = random.between(1, 3);
    Case& c = sweep.add({.batch = random.between(1, most_sequences),
                         .queries = random.pick({1, 16, 25, 33, 49, 64, 70}),
                         .keys = random.pick({1, 16, 25, 32, 33, 49, 64}),
                         .heads = kv_heads * random.between(1, 2),
                         .kv_heads = kv_heads,
                         .d = random.pick({8, 32, 32, 40, 64, 64, 128})});
    if (random.chance(0.2F)) c.dv = random.pick({16, 72});
    if (random.chance(0.5F)) c.bias = random.pick({"1hqk", "1hqk", "bhqk", "qk", "b11k"});
    if (random.chance(0.2F)) c.mask = random.pick({"1hqk", "b1qk", "qk"});
    if (random.chance(0.15F)) c.ranges = Ranges::random;
    if (random.chance(0.15F)) c.cache = Cache::partial;
    if (c.cache == Cache::partial) c.k_lengths = sweep.lengths(c.batch, 0, c.keys);
    c.narrow_options = random.chance(0.5F);
    c.alibi = random.chance(0.15F);
    c.sinks = random.chance(0.15F);
    c.q_layout = c.kv_layout = random.pick({Layout::contiguous, Layout::transposed});
  }
  return sweep.cases;
}

/// On a GPU there are more heads than it runs at once, so that a thread block takes several.
TEST_P(Routes, ManyShortSequences) {
  check(is_fast() ? short_sequences(132, 24, 700) : short_sequences(132, 8, 3));
}

TEST_P(Routes, HiddenInShortSequences) {
  check(short_sequences(133, is_fast() ? 60 : 8, 3), spoil_hidden);
}

}  // namespace
}  // namespace foveal::verify
