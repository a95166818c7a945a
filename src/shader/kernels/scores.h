// From a block of dot products to the scores that the softmax sees.
#pragma once

#include "shader/kernels/softmax.h"
#include "shader/kernels/stage.h"

namespace kernels {

/// `cap * tanh(score / cap)`. Near zero the form with `exp` would lose the small digits, so a Pade
/// approximant serves there. It starts from the score, since under a huge cap `x` may underflow.
FOVEAL_INLINE float capped(float score, float cap, float inverse_cap) {
  const float x = score * inverse_cap;
  const float square = x * x;
  const bool is_small = square < 1;
  const float above = is_small ? square * fma(square, 14.0F, 315.0F) : 2.0F;
  const float below =
      is_small ? fma(fma(square, 15.0F, 420.0F), square, 945.0F) : exp2(x * (2 * kLog2E)) + 1;
  const float whole = is_small ? score : cap;
  return fma(-whole, above / below, whole);
}

/// The row of a lane, with what its scores depend on.
struct Scorer {
  Sequence s;
  Row row;
  KeyRange visible;
  int column;      ///< The lane's first in each matrix.
  float key_bias;  ///< The keys' bias adds the same to every score of a row.

  /// Every lane of a simdgroup calls this.
  FOVEAL_INLINE Scorer(const constant Attention& a, Features f, Tile tile, Thread t) {
    s = tile.s;
    row = row_of(a, f, tile, t.simdgroup * kSide + row_of_lane(t.lane));
    visible = visible_keys(a, f, s, row.query);
    column = column_of_lane(t.lane);
    key_bias = 0;
    if (!has(f, Option::k_bias)) return;
    for (int c = column / kPerLane; c < f.d; c += kSide / kPerLane) {
      const float query = query_value(a, f, row.slot, row.head, c);
      key_bias = fma(query, number(a.k_bias, tile.kv_head, c), key_bias);
    }
    key_bias = row_sum(key_bias) * a.scale;
  }

  FOVEAL_INLINE bool sees_any_of(Block block, int keys) const {
    return block.is_listed ||
           max(visible.lo, block.first_key) < min(visible.hi, block.first_key + keys);
  }

  /// A bit for each of the lane's scores in a block: whether the block mask, if there is one, shows
  /// it. The loop is rolled, since HIP's kernels have this code whether a call needs it or not.
  template <int Keys>
  FOVEAL_INLINE uint shown_by_blocks(const constant Attention& a, Features f, Block block) const {
    static_assert(Keys / kSide * kPerLane <= 32, "the bits fit a word");
    if (!has(f, Option::block_mask) || block.is_extra) return ~0U;
    uint shown = 0;
    FOVEAL_ROLLED
    for (int n = 0; n < Keys / kSide * kPerLane; ++n) {
      const int key = load<int>(block.keys + (n / kPerLane * kSide + column + n % kPerLane) * 4);
      if (contains(visible, key) && shows(a.block_mask, key)) shown |= 1U << n;
    }
    return shown;
  }

  template <int Count>
  FOVEAL_INLINE void score(const constant Attention& a, Features f, Block block, uint unmasked,
                           thread Fragment<Count>& scores) const {
    FOVEAL_UNROLL
    for (int n = 0; n < Count * kPerLane; ++n) scores[n] = fma(scores[n], a.scale, key_bias);
    if (has(f, Option::softcap)) {
      const float inverse = 1 / a.softcap;
      FOVEAL_UNROLL
      for (int n = 0; n < Count * kPerLane; ++n) {
        scores[n] = capped(scores[n], a.softcap, inverse);
      }
    }
    const bool has_tables = has(f, Option::alibi) || has(f, Option::bias) || has(f, Option::mask);
    const bool sees_all = !block.is_listed && unmasked == ~0U && visible.lo <= block.first_key &&
                          block.first_key + Count * kSide <= visible.hi;
    if (!has_tables && !simd_any(!sees_all)) return;

    const KeyRange shown = block.is_extra ? KeyRange{0, a.extra_keys} : visible;
    FOVEAL_UNROLL
    for (int m = 0; m < Count; ++m) {
      FOVEAL_IN_ORDER();
      Keys keys;
      keys.read(block.keys + (m * kSide + column) * 4);
      if (!block.is_extra) apply_tables(a, f, keys, scores.x[m]);
      FOVEAL_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        const bool is_seen =
            contains(shown, int(keys.bits(i))) && (unmasked >> (m * kPerLane + i) & 1) != 0;
        scores.x[m][i] = is_seen ? scores.x[m][i] : -INFINITY;
      }
    }
  }

 private:
  /// The numbers of the keys in the lane's columns of one matrix. They are ints, read by `bits`.
  using Keys = Packed<float, kPerLane>;

  /// An entry of 1 is a full block, and those from 2 on name the bits of a partial one.
  FOVEAL_INLINE bool shows(const constant MaskBlocks& mask, int key) const {
    Address place = at(mask.blocks, s.index, uint(row.head) / mask.block_heads,
                       uint(row.query) / mask.block_queries, uint(key) / mask.block_keys);
    if (mask.has_flags != 0) return load<uchar>(place) != 0;
    const uint found = load<uint>(place);
    if (found - 2 >= uint(mask.partial_blocks)) return found == 1;
    const uint bit = uint(key) % mask.block_keys;
    const uint word = integer(mask.bits, found - 2, uint(row.query) % mask.block_queries, bit / 32);
    return (word >> bit % 32 & 1) != 0;
  }

  /// A column without a key reads some entry too, so that the loads need no branches.
  FOVEAL_INLINE Address entry(const constant Array& table, Keys keys, int i) const {
    return at(table, s.index, row.head, row.query, max(int(keys.bits(i)), 0));
  }

  template <class T>
  FOVEAL_INLINE void add_bias(const constant Array& table, Keys keys, thread float* x) const {
    FOVEAL_UNROLL
    for (int i = 0; i < kPerLane; ++i) {
      // A bias of -inf hides a key like a mask, even one whose dot product is NaN.
      const float bias = load_number<T>(entry(table, keys, i));
      x[i] = bias == -INFINITY ? bias : x[i] + bias;
    }
  }

  FOVEAL_INLINE void apply_tables(const constant Attention& a, Features f, Keys keys,
                                  thread float* x) const {
    if (has(f, Option::alibi)) {
      const float slope = number(a.alibi, row.head);
      // The position has 64 bits. Its distance to a key is that to the sequence's nearest end plus
      // an exact integer.
      const int64_t position = s.q_start + row.query;
      const int nearest = int(clamp<int64_t>(position, 0, s.keys));
      const float beyond = fabs(float(position - nearest));
      FOVEAL_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        x[i] = fma(-slope, beyond + fabs(float(nearest - int(keys.bits(i)))), x[i]);
      }
    }
    if (has(f, Option::bias)) {
      if (a.bias.format == Format::f32) add_bias<float>(a.bias, keys, x);
      if (a.bias.format == Format::f16) add_bias<half>(a.bias, keys, x);
      if (a.bias.format == Format::bf16) add_bias<bfloat>(a.bias, keys, x);
    }
    if (has(f, Option::mask)) {
      FOVEAL_UNROLL
      for (int i = 0; i < kPerLane; ++i) {
        x[i] = load<uchar>(entry(a.mask, keys, i)) != 0 ? x[i] : -INFINITY;
      }
    }
  }
};

}  // namespace kernels
