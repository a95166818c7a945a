// The products on units that multiply bf16 and add in f32. They take 32-bit words of two numbers
// and sum over both. A word pairs the same lane of two adjacent vectors, so packing is no shuffle.
//
// With one term the inputs are bf16 already, and only the weights are rounded. With two, every
// number is the sum of a high and a low bf16, which holds f16 exactly and the rest to 16 bits.
#pragma once

#include "cpu/kernels/prefill.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// A product of words. The low terms lie this many floats after the high ones.
struct WordProduct : Product {
  int64_t a_low = 0;
  int64_t b_low = 0;
};

/// Writes the words of two vectors at `to`, and with two terms their remainders at `to + low`.
template <int Terms>
HWY_INLINE void put_words(float* to, int64_t low, Vec first, Vec second) {
  const hn::RebindToUnsigned<Floats> words;
  const Vec top_half = from_bits(splat_int(-0x10000));
  const auto rounded = [](Vec x) { return from_bits(bits_of(x) + splat_int(0x8000)); };
  const auto join = [&](Vec a, Vec b) {
    return hn::BitCast(Floats(), hn::ShiftRight<16>(hn::BitCast(words, a))) | (b & top_half);
  };
  put(to, join(rounded(first), rounded(second)));
  if constexpr (Terms == 2) {
    put(to + low, join(first - (rounded(first) & top_half), second - (rounded(second) & top_half)));
  }
}

template <int Terms>
struct WeightsAsWords {
  static constexpr int kVectors = 2;
  Matrix words;

  HWY_INLINE void write(int row, int column, const Vec* weights) const {
    put_words<Terms>(words[row] + (column >> 1), kMaxTileKeys / 2, weights[0], weights[1]);
  }
};

/// `Unit` multiplies a panel of words. It may compute the rows up to a whole `Unit::kPanelRows`.
template <class Unit, int Terms>
class Bf16Products {
 public:
  static constexpr int kPanelRows = Unit::kPanelRows;
  static constexpr int kColumns = kPairChannels;

  Bf16Products(const Problem& p, const Task& task, const Scratch& scratch)
      : p_(p), scratch_(scratch), depth_(round_up(p.d, kPairChannels) / 2) {
    for_each_query(p, task, scratch.rows, [&](int r, Slot slot, int head) {
      read_words(p.q, slot, head, scratch.queries[r]);
    });
  }

  void load(const Columns& keys, const Columns& values) const {
    const KeyRange filled = keys.tile.filled;
    const KeyRange blocks = whole_blocks(filled, kColumns);
    for (int first = blocks.lo; first < blocks.hi; first += kLanes) {
      for (int i = 0; i < kLanes; ++i) {
        if (filled.contains(first + i)) {
          read_words(p_.k, keys.tile.slots[first + i], keys.head, scratch_.staged[i]);
        } else {
          clear_vectors(scratch_.staged[i], Terms * depth_);
        }
      }
      transpose(scratch_.staged, Terms * depth_, scratch_.transposed_keys.from(0, first));
    }
    for (int first = blocks.lo; first < blocks.hi; first += kColumns) {
      for (int i = 0; i < kLanes; ++i) load_value_words(values, first + i, first / 2 + i);
    }
  }

  template <class Callback>
  void score(Span rows, KeyRange scored, Callback between_blocks) const {
    const Product product{.a = scratch_.queries.from(rows.first),
                          .b = scratch_.transposed_keys.from(0, scored.lo),
                          .c = scratch_.scores.from(0, scored.lo),
                          .depth = depth_};
    unit_.template multiply<Terms>({product, depth_, depth_ * product.b.stride}, rows.count,
                                   scored.size(), between_blocks);
  }

  [[nodiscard]] WeightsAsWords<Terms> weights() const { return {scratch_.weights}; }

  template <class Callback>
  void accumulate(Span rows, KeyRange columns, Callback between_blocks) const {
    const KeyRange blocks = whole_blocks(columns, kColumns);
    const Product product{.a = scratch_.weights.from(0, blocks.lo / 2),
                          .b = scratch_.values.from(blocks.lo / 2),
                          .c = scratch_.segment.outs.from(rows.first),
                          .depth = blocks.size() / 2,
                          .accumulate = true};
    unit_.template multiply<Terms>({product, kMaxTileKeys / 2, low_values()}, rows.count, p_.dv,
                                   between_blocks);
  }

 private:
  [[nodiscard]] int64_t low_values() const { return kMaxTileKeys / 2 * scratch_.values.stride; }

  /// A query or a key.
  void read_words(const Rows& rows, Slot slot, int head, float* to) const {
    RowOfFloats x;
    read_row(rows, slot, head, p_.d, x);
    for (int c = 0; c < depth_; c += kLanes) {
      put_words<Terms>(to + c, depth_, get(x + 2 * c), get(x + 2 * c + kLanes));
    }
  }

  /// Pairs the value in `column` with the one a vector later. A missing one is 0.
  void load_value_words(const Columns& values, int column, int row) const {
    const int channels = round_up(p_.dv, kPairChannels);
    const Matrix pair = scratch_.staged;
    for (int i = 0; i < 2; ++i, column += kLanes) {
      if (values.tile.filled.contains(column)) {
        values.read({column, column + 1}, pair.from(i));
      } else {
        clear_vectors(pair[i], channels);
      }
    }
    float* to = scratch_.values[row];
    const int64_t low = low_values();
    for (int c = 0; c < channels; c += kLanes) {
      put_words<Terms>(to + c, low, get(pair[0] + c), get(pair[1] + c));
    }
  }

  const Problem& p_;
  const Scratch& scratch_;
  /// The words in one term of a query.
  int depth_;
  Unit unit_;
};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
