// From a block of dot products to the scores that the softmax sees.
#pragma once

#include "core/masked.hpp"
#include "cuda/ptx/fragment.cuh"
#include "cuda/schedule/tiles.cuh"
#include "cuda/softmax/softcap.cuh"

namespace foveal::cuda {

/// The keys in the ranges of all of a warp's rows.
FOVEAL_DEVICE KeyRange seen_by_all(const KeyRange (&visible)[2]) {
  return {__reduce_max_sync(kWholeWarp, max(visible[0].lo, visible[1].lo)),
          __reduce_min_sync(kWholeWarp, min(visible[0].hi, visible[1].hi))};
}

/// Sets the scores outside each row's range to `hidden`.
template <int Keys>
FOVEAL_DEVICE void cut_to_ranges(Fragment<Keys>& scores, const KeyRange (&visible)[2],
                                 int first_key, float hidden = -kInfinity) {
  // One bit per element: the compiler turns the tests into a single move to predicates.
  constexpr int kWords = ceil_div(Fragment<Keys>::kPerRow, 32);
  const auto elements_before = [&](int key, int word) {
    const int column = key - first_key - first_column();
    const int count = (column >> 3) * 2 + min(column & 7, 2) - word * 32;
    return __funnelshift_lc(~0U, 0, max(count, 0));
  };
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    FOVEAL_UNROLL
    for (int word = 0; word < kWords; ++word) {
      const uint32_t shown =
          elements_before(visible[row].hi, word) & ~elements_before(visible[row].lo, word);
      FOVEAL_UNROLL
      for (int n = word * 32; n < min(Fragment<Keys>::kPerRow, word * 32 + 32); ++n) {
        if ((shown & 1U << n % 32) == 0) scores(row, n) = hidden;
      }
    }
  }
}

/// The same, where blocks inside all ranges cost one vote.
template <int Keys>
FOVEAL_DEVICE void hide_outside(Fragment<Keys>& scores, const KeyRange (&visible)[2], int first_key,
                                float hidden = -kInfinity) {
  const bool inside = first_key >= max(visible[0].lo, visible[1].lo) &&
                      first_key + Keys <= min(visible[0].hi, visible[1].hi);
  if (!__all_sync(kWholeWarp, inside)) cut_to_ranges(scores, visible, first_key, hidden);
}

/// The words of a mask that cover a block of keys. Lane `n` of a quad loads the `n`th.
template <int Keys>
inline constexpr int kMaskWords = ceil_div(Keys, kWordKeys);

template <int Keys>
FOVEAL_DEVICE int own_mask_word() {
  return min(lane_register() % 4, kMaskWords<Keys> - 1);
}

/// Sets the scores of a row to -inf where the quad's words have no bit.
template <int Keys>
FOVEAL_DEVICE void hide_unset(Fragment<Keys>& scores, int row, uint32_t own_word) {
  static_assert(kMaskWords<Keys> <= 4);
  // Of each byte a lane needs two bits. In one word, their tests become a few moves to predicates.
  uint32_t shown = 0;
  FOVEAL_UNROLL
  for (int word = 0; word < kMaskWords<Keys>; ++word) {
    const uint32_t all = __shfl_sync(kWholeWarp, own_word, word, 4);
    shown |= (all >> first_column() & 0x03030303U) << 2 * word;
  }
  FOVEAL_UNROLL
  for (int n = 0; n < Fragment<Keys>::kPerRow; ++n) {
    if ((shown & 1U << (column_step(n % 8) + n / 8 * 2)) == 0) scores(row, n) = -kInfinity;
  }
}

/// The mask of a listed block that is partial, for problems that `has_mask_bits`.
template <int Keys>
class MaskBits {
 public:
  MaskBits() = default;
  FOVEAL_DEVICE MaskBits(const BlockLists& lists, const Sequence& s, const Row (&rows)[2]) {
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      first_words_[row] =
          lists.first_word(s.index, rows[row].head, rows[row].query) + own_mask_word<Keys>();
    }
  }

  /// Starts the loads. Best done before the block's product, which hides their latency.
  /// `place(row)` is the lane's `Row`.
  template <class Place>
  FOVEAL_DEVICE void fetch(const Problem& p, const BlockLists& lists, const Sequence& s,
                           int first_key, Place place) {
    if (!p.block_mask) {
      const uint32_t* words = lists.bits + static_cast<uint32_t>(first_key) / kWordKeys;
      words_[0] = words[first_words_[0]];
      words_[1] = words[first_words_[1]];
      return;
    }
    const MaskBlocks& mask = p.block_mask;
    const int key = min(first_key + own_mask_word<Keys>() * kWordKeys, mask.keys - 1);
    const Row rows[2] = {place(0), place(1)};
    int entries[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      entries[row] = mask.entry(mask.row_of(s.index, rows[row].head, rows[row].query),
                                mask.block_keys.quotient(key));
    }
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      words_[row] =
          mask.word(entries[row], rows[row].query, mask.block_keys.remainder(key) / kWordKeys);
    }
  }

  FOVEAL_DEVICE void hide(Fragment<Keys>& scores, int first_key) const {
    const int skipped = Keys < kWordKeys ? first_key % kWordKeys : 0;
    hide_unset(scores, 0, words_[0] >> skipped);
    hide_unset(scores, 1, words_[1] >> skipped);
  }

 private:
  int first_words_[2];
  uint32_t words_[2];
};

/// Applies a block mask to keys that start anywhere.
template <int Keys>
FOVEAL_DEVICE void hide_masked_blocks(Fragment<Keys>& scores, const MaskBlocks& mask,
                                      const Sequence& s, const Row (&rows)[2], int first_key) {
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    hide_unset(scores, row,
               mask.shown_from(s.index, rows[row].head, rows[row].query,
                               first_key + own_mask_word<Keys>() * kWordKeys));
  }
}

/// Applies a dense mask. The loop's first round reads from every 32 keys of both rows, so only that
/// one waits for memory. Keys past the end read the last one's entry, which spares a condition.
template <int Keys>
FOVEAL_DEVICE void hide_masked_keys(Fragment<Keys>& scores, const View<4>& mask, const Sequence& s,
                                    const Row (&rows)[2], int first_key) {
  static_assert(kMaskWords<Keys> <= 4);
  constexpr int kPerWord = kWordKeys / 4;
  const std::byte* entries[2] = {mask.at(s.index, rows[0].head, rows[0].query, 0),
                                 mask.at(s.index, rows[1].head, rows[1].query, 0)};
  uint32_t shown[2] = {};
#pragma unroll 1
  for (int first = 0; first < min(kPerWord, Fragment<Keys>::kPerRow); first += 2) {
    FOVEAL_UNROLL
    for (int i = 0; i < 2 * kMaskWords<Keys>; ++i) {
      const int n = first + i / 2 * kPerWord + i % 2;
      const int64_t at =
          min(first_key + first_column() + column_step(n), s.keys - 1) * mask.strides[3];
      shown[0] |= (load<uint8_t>(entries[0] + at) != 0 ? 1U : 0U) << n;
      shown[1] |= (load<uint8_t>(entries[1] + at) != 0 ? 1U : 0U) << n;
    }
  }
  scores.for_each([&](int row, int n, float& x) {
    if ((shown[row] & 1U << n) == 0) x = -kInfinity;
  });
}

/// Calls `apply(score, address)` with each score's element of a bias.
template <int Keys, class Apply>
FOVEAL_DEVICE void for_each_entry(Fragment<Keys>& scores, const View<4>& table, const Sequence& s,
                                  const Row (&rows)[2], int first_key, Apply apply) {
  const int key = first_key + first_column();
  const std::byte* entries[2] = {table.at(s.index, rows[0].head, rows[0].query, key),
                                 table.at(s.index, rows[1].head, rows[1].query, key)};
  scores.for_each([&](int row, int n, float& x) {
    if (column_step(n) < s.keys - key) apply(x, entries[row] + column_step(n) * table.strides[3]);
  });
}

/// `scores = factor * scores + bias` for a whole block of an aligned bias, two keys a load.
template <class Element, int Keys>
FOVEAL_DEVICE void add_bias_pairs(Fragment<Keys>& scores, float factor, const View<4>& bias,
                                  const Sequence& s, const Row (&rows)[2], int first_key) {
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    const std::byte* entries =
        bias.at(s.index, rows[row].head, rows[row].query, first_key + first_column());
    FOVEAL_UNROLL
    for (int n = 0; n < Fragment<Keys>::kPerRow; n += 2) {
      const std::byte* at = entries + column_step(n) * sizeof(Element);
      float2 pair;
      if constexpr (sizeof(Element) == 4) {
        pair = __ldg(reinterpret_cast<const float2*>(at));
      } else {
        pair = unpack<Element>(__ldg(reinterpret_cast<const uint32_t*>(at)));
      }
      scores(row, n) = fmaf(scores(row, n), factor, pair.x);
      scores(row, n + 1) = fmaf(scores(row, n + 1), factor, pair.y);
    }
  }
}

template <class Element, int Keys>
FOVEAL_DEVICE void add_bias(Fragment<Keys>& scores, float factor, const View<4>& bias,
                            const Sequence& s, const Row (&rows)[2], int first_key) {
  const auto offsets = reinterpret_cast<uint64_t>(bias.at(0, 0, 0, first_key)) | bias.strides[0] |
                       bias.strides[1] | bias.strides[2];
  const bool in_pairs = bias.strides[3] == sizeof(Element) && offsets % (2 * sizeof(Element)) == 0;
  if (in_pairs && first_key + Keys <= s.keys) {
    add_bias_pairs<Element>(scores, factor, bias, s, rows, first_key);
  } else {
    for_each_entry(scores, bias, s, rows, first_key, [&](float& x, const std::byte* entry) {
      x = fmaf(x, factor, static_cast<float>(load<Element>(entry)));
    });
  }
}

/// Adds each row's `dot(q, bk)` of a `qkv_bias`.
template <int Keys>
FOVEAL_DEVICE void add_key_dots(Fragment<Keys>& dots, const Problem& p, const Sequence& s,
                                const Row (&rows)[2]) {
  const auto dot_of = [&](const Row& row) {
    const Slot slot = query_slot(p, s, row.query);
    return load<float>(p.qkv_bias.key_dots.at(slot.outer, slot.token, row.head));
  };
  const float terms[2] = {dot_of(rows[0]), dot_of(rows[1])};
  dots.for_each([&](int row, int, float& x) { x = __fadd_rn(x, terms[row]); });
}

/// Applies a tree mask. Only a sequence's last blocks get here, so the loop is rolled.
template <int Keys>
FOVEAL_DEVICE void hide_other_branches(Fragment<Keys>& scores, const Problem& p, const Sequence& s,
                                       const Row (&rows)[2], int first_key) {
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    uint64_t hidden = 0;
#pragma unroll 1
    for (int n = Fragment<Keys>::kPerRow - 1; n >= 0; --n) {
      const int key = first_key + first_column() + column_step(n);
      hidden = hidden << 1 | (is_off_branch(p, s, rows[row].query, key) ? 1 : 0);
    }
    FOVEAL_UNROLL
    for (int n = 0; n < Fragment<Keys>::kPerRow; ++n) {
      if ((hidden >> n & 1) != 0) scores(row, n) = -kInfinity;
    }
  }
}

/// Which of the bias and the masks a block has to read. With `BlockLists` a mask may come as bits,
/// and whatever was sorted changes nothing outside the partial blocks.
struct DenseReads {
  bool bias;
  bool mask;
  bool block_mask;

  FOVEAL_DEVICE explicit DenseReads(const Problem& p)
      : bias(p.bias), mask(p.mask), block_mask(p.block_mask) {}
  FOVEAL_DEVICE DenseReads(const Problem& p, const BlockLists& lists, bool is_partial)
      : bias(p.bias && (!lists || p.mask || p.block_mask || is_partial)),
        mask(p.mask && !lists),
        block_mask(p.block_mask && (!lists || (is_partial && !has_mask_bits(p)))) {}
};

/// Applies alibi, bias and masks. The bias is added to `factor` times the scores, in one rounding.
template <class T, int Keys>
FOVEAL_DEVICE void add_score_terms(Fragment<Keys>& scores, float factor, const Problem& p,
                                   const Sequence& s, const Row (&rows)[2], int first_key,
                                   DenseReads reads) {
  if (p.alibi) {
    const int64_t lead = s.q_start - first_key - first_column();
    const float slopes[2] = {p.alibi.number(rows[0].head), p.alibi.number(rows[1].head)};
    const float leads[2] = {__ll2float_rn(lead + rows[0].query),
                            __ll2float_rn(lead + rows[1].query)};
    scores.for_each([&](int row, int n, float& x) {
      x = fmaf(-slopes[row], fabsf(leads[row] - static_cast<float>(column_step(n))), x);
    });
  }
  if (reads.bias) {
    if (p.bias.dtype == DType::f32) {
      add_bias<float>(scores, factor, p.bias, s, rows, first_key);
    } else if constexpr (std::is_same_v<T, float>) {
      // 16-bit queries that were widened.
      for_each_entry(scores, p.bias, s, rows, first_key, [&](float& x, const std::byte* entry) {
        const bool is_half = p.bias.dtype == DType::f16;
        x = fmaf(x, factor,
                 is_half ? __half2float(load<Half>(entry)) : from_bf16(load<uint16_t>(entry)));
      });
    } else {
      add_bias<T>(scores, factor, p.bias, s, rows, first_key);
    }
  }
  if (reads.mask && s.keys > 0) hide_masked_keys(scores, p.mask, s, rows, first_key);
  if (reads.block_mask) hide_masked_blocks(scores, p.block_mask, s, rows, first_key);
}

/// Applies scale, softcap, alibi, bias and masks. `T` is q's type, which a bias may have.
template <class T, int Keys>
FOVEAL_DEVICE void apply_score_options(Fragment<Keys>& scores, const Problem& p, const Sequence& s,
                                       const Row (&rows)[2], int first_key, DenseReads reads) {
  const bool scales_with_bias = reads.bias && p.softcap == 0 && !p.alibi;
  if (!scales_with_bias) scale_and_cap<T>(scores, p);
  add_score_terms<T>(scores, scales_with_bias ? p.scale : 1, p, s, rows, first_key, reads);
  if (p.tree_mask && first_key + Keys > s.q_start) [[unlikely]]
    hide_other_branches(scores, p, s, rows, first_key);
}

}  // namespace foveal::cuda
