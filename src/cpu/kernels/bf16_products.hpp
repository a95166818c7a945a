// The products on units that multiply bf16 and add in f32. They take 32-bit words of two numbers
// and sum over both. A word pairs the same lane of two adjacent vectors, so packing is no shuffle.
//
// A number is the sum of up to three bf16 terms of falling size. One term serves bf16 inputs, and
// rounds only the probabilities. Two hold f16 exactly and the rest to 16 bits. Three hold f32
// exactly.
#pragma once

#include "cpu/kernels/prefill.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// A product of words. Each term lies this many floats after the one before it.
struct WordProduct : Product {
  int64_t a_term = 0;
  int64_t b_term = 0;
};

/// Writes the terms of two vectors as words, `term` floats apart.
template <int Terms>
HWY_INLINE void put_words(float* to, int64_t term, Vec first, Vec second) {
  const hn::RebindToUnsigned<Floats> words;
  const Vec top_half = from_bits(splat_int(-0x10000));
  // Three terms lose no bit, and rounding up could overflow.
  const auto rounded = [](Vec x) {
    return Terms == 3 ? x : from_bits(bits_of(x) + splat_int(0x8000));
  };
  FOVEAL_UNROLL
  for (int t = 0; t < Terms; ++t) {
    const bool is_tail = t == std::max(Terms - 1, 1);
    const Vec a = is_tail ? first : rounded(first);
    const Vec b = is_tail ? second : rounded(second);
    put(to + t * term,
        hn::BitCast(Floats(), hn::ShiftRight<16>(hn::BitCast(words, a))) | (b & top_half));
    first -= a & top_half;
    second -= b & top_half;
  }
}

/// Writes two rows of bf16 as words.
HWY_INLINE void pair_stored(const std::byte* first, const std::byte* second, int channels,
                            float* to) {
  for (int c = 0; c < channels; c += kLanes) {
    const int64_t at = offset_of<DType::bf16>(c);
    put(to + c, from_bits(hn::PromoteTo(Ints(), get_as<uint16_t>(first + at))) |
                    widen<DType::bf16>(second + at));
  }
}

/// The words of one term of a tile's probabilities or values. Only a single term may be longer.
inline constexpr int kTileWords = kTileKeys / 2;

template <int Terms>
struct ProbabilitiesAsWords {
  static constexpr int kVectors = 2;

  HWY_INLINE static void write(float* row, int column, const Vec* probabilities) {
    put_words<Terms>(row + (column >> 1), kTileWords, probabilities[0], probabilities[1]);
  }
};

/// `Unit` multiplies a panel of words. It may compute the rows up to a whole `Unit::kPanelRows`.
template <class Unit, int Terms>
class Bf16Products {
 public:
  static constexpr int kPanelRows = Unit::kPanelRows;
  static constexpr int kColumns = kPairChannels;
  using Probabilities = ProbabilitiesAsWords<Terms>;

  Bf16Products(const Problem& p, const Task& task, const Scratch& scratch)
      : p_(p),
        task_(task),
        scratch_(scratch),
        depth_(round_up(p.d, kPairChannels) / 2),
        has_stored_words_(is_stored_as_term(p.q, p.d) && is_stored_as_term(p.k, p.d) &&
                          (!p.extra || is_stored_as_term(p.extra.k, p.d)) && !p.qkv_bias.q) {}

  void load_queries(Span rows) const {
    for_each_query(p_, task_, scratch_.rows, rows, [&](int r, Slot slot, int head) {
      if (has_stored_words_) return copy_words(p_.q.row(slot, head), scratch_.queries[r]);
      RowOfFloats query;
      read_query(p_, slot, head, query);
      write_words(query, scratch_.queries[r]);
    });
  }

  void load(const Columns& keys, const Columns& values) const {
    const KeyRange blocks = whole_blocks(keys.tile.filled, kColumns);
    for (int first = blocks.lo; first < blocks.hi; first += kLanes) {
      for (int i = 0; i < kLanes; ++i) load_key_words(keys, first + i, scratch_.staged[i]);
      transpose(scratch_.staged, Terms * depth_, scratch_.transposed_keys.from(0, first));
    }
    for (int first = blocks.lo; first < blocks.hi; first += kColumns) {
      for (int i = 0; i < kLanes; ++i) load_value_words(values, first + i, first / 2 + i);
    }
  }

  template <class Callback>
  void score(Span rows, KeyRange scored, Matrix scores, Callback between_blocks) const {
    const Product product{.a = scratch_.queries.from(rows.first),
                          .b = scratch_.transposed_keys.from(0, scored.lo),
                          .c = scores.from(0, scored.lo),
                          .depth = depth_};
    unit_.template multiply<Terms>({product, depth_, depth_ * product.b.stride}, rows.count,
                                   scored.size(), between_blocks);
  }

  [[nodiscard]] Matrix probabilities() const { return scratch_.probabilities; }

  template <class Callback>
  void accumulate(Span rows, KeyRange columns, Matrix probabilities,
                  Callback between_blocks) const {
    const KeyRange blocks = whole_blocks(columns, kColumns);
    const Product product{.a = probabilities.from(0, blocks.lo / 2),
                          .b = scratch_.values.from(blocks.lo / 2),
                          .c = scratch_.chunk.outs.from(rows.first),
                          .depth = blocks.size() / 2,
                          .accumulate = true};
    unit_.template multiply<Terms>({product, kTileWords, value_term()}, rows.count, p_.dv,
                                   between_blocks);
  }

 private:
  [[nodiscard]] int64_t value_term() const { return kTileWords * scratch_.values.stride; }

  static bool is_stored_as_term(const Rows& rows, int channels) {
    return Terms == 1 && rows.dtype == DType::bf16 && is_plain(rows, channels);
  }

  HWY_INLINE void copy_words(const std::byte* from, float* to) const {
    for (int c = 0, depth = depth_; c < depth; c += kLanes) {
      put(to + c, get_as<float>(from + c * sizeof(float)));
    }
  }

  /// A missing key is 0.
  HWY_INLINE void load_key_words(const Columns& keys, int column, float* to) const {
    if (!keys.tile.filled.contains(column)) return clear_vectors(to, Terms * depth_);
    if (has_stored_words_) return copy_words(keys.row(column), to);
    RowOfFloats key;
    read_row(keys.cache, keys.tile.slots[column], keys.head, p_.d, key);
    write_words(key, to);
  }

  /// A query or a key.
  void write_words(const float* x, float* to) const {
    for (int c = 0; c < depth_; c += kLanes) {
      put_words<Terms>(to + c, depth_, get(x + 2 * c), get(x + 2 * c + kLanes));
    }
  }

  /// Pairs the value in `column` with the one a vector later. A missing one is 0.
  void load_value_words(const Columns& values, int column, int row) const {
    const int channels = round_up(p_.dv, kPairChannels);
    float* to = scratch_.values[row];
    const KeyRange filled = values.tile.filled;
    if (is_stored_as_term(values.cache, p_.dv) && !values.clears_non_finite &&
        filled.contains(column) && filled.contains(column + kLanes)) {
      return pair_stored(values.row(column), values.row(column + kLanes), channels, to);
    }
    const Matrix pair = scratch_.staged;
    for (int i = 0; i < 2; ++i, column += kLanes) {
      if (filled.contains(column)) {
        values.read({column, column + 1}, pair.from(i));
      } else {
        clear_vectors(pair[i], channels);
      }
    }
    const int64_t term = value_term();
    for (int c = 0; c < channels; c += kLanes) {
      put_words<Terms>(to + c, term, get(pair[0] + c), get(pair[1] + c));
    }
  }

  const Problem& p_;
  const Task& task_;
  const Scratch& scratch_;
  /// The words in one term of a query.
  int depth_;
  /// Whether queries and keys are words as they are stored, which pair adjacent channels instead.
  bool has_stored_words_;
  Unit unit_;
};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
