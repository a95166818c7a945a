// Dropout on a warp's 16 rows of P. It only clears weights: the factor for those that are kept
// goes on the output, since P has no range to spare.
#pragma once

#include "cuda/ptx/fragment.cuh"
#include "cuda/schedule/tiles.cuh"

namespace foveal::cuda {

class RowDropout {
 public:
  RowDropout() = default;
  FOVEAL_DEVICE RowDropout(const Dropout& dropout, const Sequence& s, const Row (&rows)[2])
      : streams_{dropout.stream(s.index, rows[0].head), dropout.stream(s.index, rows[1].head)},
        queries_{rows[0].query, rows[1].query} {
    const bool is_pair =
        rows[1].head == rows[0].head && rows[1].query == rows[0].query + kPatchStep;
    shares_patches_ = __all_sync(
        kWholeWarp,
        !rows[0].exists || ((rows[0].query & kPatchStep) == 0 && (is_pair || !rows[1].exists)));
  }

  /// `Probs` is a `Fragment` or an `Operand`. `first_key` is a multiple of `kPatchSpan`, if
  /// `Keys` is.
  template <int Keys, class Probs>
  FOVEAL_DEVICE void apply(const Dropout& dropout, Probs& probs, int first_key) const {
    if constexpr (Keys % kPatchSpan != 0) {
      apply_anywhere(dropout, probs, first_key);
    } else if (shares_patches_) {
      for_each_patch<Keys>(dropout, probs, first_key,
                           [&](int key) { return streams_[0].patch(queries_[0], key); });
    } else {
      for_each_patch<Keys>(dropout, probs, first_key, [&](int key) {
        return WordPair{streams_[0].word(queries_[0], key), streams_[1].word(queries_[1], key)};
      });
    }
  }

  /// For any `first_key`, at a call of the generator for each weight.
  template <int Keys>
  FOVEAL_DEVICE void apply_anywhere(const Dropout& dropout, Fragment<Keys>& probs,
                                    int first_key) const {
    probs.for_each([&](int row, int n, float& x) {
      const int key = first_key + first_column() + column_step(n);
      if (!dropout.keeps(streams_[row], queries_[row], key)) x = 0;
    });
  }

 private:
  static constexpr int kPatchSpan = 2 * kPatchStep;

  template <int Keys>
  FOVEAL_DEVICE static void clear(Fragment<Keys>& probs, int row, int n) {
    probs(row, n) = 0;
  }
  template <class T, int Keys>
  FOVEAL_DEVICE static void clear(Operand<T, Keys>& probs, int row, int n) {
    probs.pairs[n / 2 * 2 + row] &= n % 2 == 0 ? 0xFFFF0000 : 0xFFFF;
  }

  /// `words_at(key)` has a word for each of the lane's rows. Elements n and n + 2 share a word.
  template <int Keys, class Probs, class Words>
  FOVEAL_DEVICE static void for_each_patch(const Dropout& dropout, Probs& probs, int first_key,
                                           Words words_at) {
    FOVEAL_UNROLL
    for (int patch = 0; patch < Keys / 8; ++patch) {
      const int n = patch / 2 * 4 + patch % 2;
      const WordPair words = words_at(first_key + first_column() + column_step(n));
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row) {
        const uint32_t word = row == 0 ? words.first : words.second;
        if (!dropout.keeps_first(word)) clear(probs, row, n);
        if (!dropout.keeps_second(word)) clear(probs, row, n + 2);
      }
    }
  }

  DropoutStream streams_[2];
  int queries_[2];
  /// Whether each lane's two rows are those of a patch. Packed head groups are not.
  bool shares_patches_;
};

}  // namespace foveal::cuda
