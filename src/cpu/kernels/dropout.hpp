// Dropout on a row of a tile.
#pragma once

#include "cpu/kernels/key_tile.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Which of a row's weights are kept, in the whole vectors `scored` of a tile.
class RowDropout {
 public:
  HWY_INLINE RowDropout(const Dropout& dropout, const Sequence& s, const Row& row,
                        const KeyTile& tile, KeyRange scored)
      : dropout_(dropout), scored_(scored) {
    static constexpr int32_t kFirstKeys[] = {0,  1,  2,  3,  4,  5,  6,  7,
                                             16, 17, 18, 19, 20, 21, 22, 23};
    const WordPair origin = dropout.stream(s.index, row.head).origin;
    const Words query = hn::Set(WordTag(), origin.first + (row.query & ~kPatchStep));
    const Words keys = hn::BitCast(WordTag(), hn::LoadU(Ints(), kFirstKeys)) +
                       hn::Set(WordTag(), origin.second + tile.first);
    const KeyRange columns = whole_blocks(scored, 2 * kPatchStep);
    for (int n = columns.lo / 2 & -kLanes; n < columns.hi / 2; n += kLanes) {
      const Words shifted = keys + hn::Set(WordTag(), 2 * n - n % kPatchStep);
      hn::StoreU(philox(query, shifted, (row.query & kPatchStep) != 0), WordTag(), words_ + n);
    }
  }

  /// Multiplies each column by 0 or by the factor for those that are kept.
  HWY_INLINE void apply(float* row) const {
    const hn::CappedTag<float, kPatchStep> floats;
    const hn::RebindToUnsigned<decltype(floats)> words;
    const auto factor = hn::Set(floats, dropout_.factor);
    const auto limit = hn::Set(words, dropout_.limit);
    for (int j = scored_.lo; j < scored_.hi; j += std::min(kLanes, kPatchStep)) {
      const auto word = hn::LoadU(words, words_ + (j >> 1 & -kPatchStep) + (j & (kPatchStep - 1)));
      const auto bits = (j & kPatchStep) == 0 ? hn::ShiftLeft<16>(word) : word;
      const auto factors = hn::IfThenElseZero(hn::RebindMask(floats, bits > limit), factor);
      hn::StoreU(hn::LoadU(floats, row + j) * factors, floats, row + j);
    }
  }

 private:
  using WordTag = hn::FixedTag<uint32_t, kLanes>;
  using Words = hn::Vec<WordTag>;

  /// One word of `foveal::philox` in each lane. Products take two lanes, so the even and the odd
  /// lanes go through the rounds apart.
  HWY_INLINE static Words philox(Words first, Words second, bool wants_second) {
    const Words even = philox_of_even(first, second, wants_second);
    const Words odd = philox_of_even(first, odd_to_even(second), wants_second);
    return hn::OddEven(hn::DupEven(odd), even);
  }

  HWY_INLINE static Words philox_of_even(Words first, Words second, bool wants_second) {
    FOVEAL_UNROLL
    for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
      const Words product =
          hn::BitCast(WordTag(), hn::MulEven(first, hn::Set(WordTag(), kPhiloxMultiplier)));
      first = odd_to_even(product) ^ hn::Set(WordTag(), round * kPhiloxKeyStep) ^ second;
      second = product;
    }
    return wants_second ? second : first;
  }

  HWY_INLINE static Words odd_to_even(Words x) {
    return hn::BitCast(WordTag(),
                       hn::ShiftRight<32>(hn::BitCast(hn::RepartitionToWide<WordTag>(), x)));
  }

  const Dropout& dropout_;
  KeyRange scored_;
  /// For each 16 columns, the words of the first 8.
  uint32_t words_[kMaxTileKeys / 2];
};

/// `probabilities` is [row of `rows`][column].
HWY_NOINLINE inline void drop_weights(const Problem& p, const Sequence& s,
                                      std::span<const Row> rows, const KeyTile& tile,
                                      KeyRange scored, Matrix probabilities) {
  for (int i = 0; i < std::ssize(rows); ++i) {
    RowDropout(p.dropout, s, rows[i], tile, scored).apply(probabilities[i]);
  }
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
