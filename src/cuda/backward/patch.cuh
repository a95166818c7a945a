// From a warp's dot products S = Q K^T and dP = dO V^T to the weights P and the gradients dS.
#pragma once

#include "cuda/backward/element.cuh"
#include "cuda/backward/walk.cuh"
#include "cuda/softmax/scores.cuh"

namespace foveal::cuda::backward {

template <int N>
FOVEAL_DEVICE void multiply(Fragment<N>& fragment, const Fragment<N>& factors) {
  fragment.for_each([&](int row, int n, float& x) { x *= factors(row, n); });
}

/// The terms of a lane's two queries, for a kernel that loads them ahead.
struct RowPair {
  float of[2];
};

/// The same where its queries are the columns.
template <int N>
struct ColumnTerms {
  float2 pairs[N / 8];

  FOVEAL_DEVICE explicit ColumnTerms(const float* terms) {
    const auto* first = reinterpret_cast<const float2*>(terms + first_column());
    FOVEAL_UNROLL
    for (int i = 0; i < N / 8; ++i) pairs[i] = first[i * 4];
  }
};

/// A warp's part of a step: 16 keys by `N` queries, or 16 queries by `N` keys.
template <class T, Axis Own, int N>
class Patch {
 public:
  /// The warp's rows start `first_row` into the step.
  FOVEAL_DEVICE Patch(const Job& job, const Sequence& s, const Step& step, int first_row)
      : job_(job), p_(job.problem), s_(s), step_(step), first_row_(first_row) {}

  /// S = options(scale S) - max, and -inf where hidden. `gradients` are multiplied by the softcap's
  /// slope.
  template <Scores Kind>
  FOVEAL_DEVICE void finish_scores(Fragment<N>& scores, Fragment<N>& gradients) const {
    if constexpr (Kind == Scores::general) {
      scale_and_cap<T>(scores, p_);
      if (p_.softcap != 0) apply_cap_slope(scores, gradients);
      if (p_.alibi) add_alibi(scores);
      if (p_.bias) add_bias(scores);
      subtract_maxes(scores);
    }
    if (step_.is_partial) hide(scores);
  }

  /// The same where no gradient goes through the softcap.
  FOVEAL_DEVICE void apply_options(Fragment<N>& scores) const {
    scale_and_cap<T>(scores, p_);
    if (p_.alibi) add_alibi(scores);
    if (p_.bias) add_bias(scores);
    subtract_maxes(scores);
    if (step_.is_partial) hide(scores);
  }

  /// For a step that `is_partial`.
  FOVEAL_DEVICE void hide(Fragment<N>& scores, float hidden = -kInfinity) const {
    p_.key_ranges || p_.mask || p_.block_mask ? hide_by_bits(scores, hidden)
                                              : hide_by_window(scores, hidden);
  }

  /// For scores that are not plain, before they are exponentiated.
  FOVEAL_DEVICE void subtract_maxes(Fragment<N>& scores) const {
    if (!step_.is_coarse) return;
    by_query(scores, job_.maxes + step_.row, [](float& x, float max) {
      // At such sizes a last bit of a dot product could lift a score far above the maximum.
      x = max == 0 ? x : fminf(x - max, 0);
    });
  }

  /// P = exp(S - lse). `log2_sums` are the step's. Plain scores are still to be scaled.
  template <Scores Kind, class Terms>
  FOVEAL_DEVICE void exponentiate(Fragment<N>& scores, Terms log2_sums) const {
    const float factor = Kind == Scores::plain ? p_.scale * kLog2E : kLog2E;
    by_query(scores, log2_sums,
             [&](float& x, float log2_sum) { x = fast_exp2(fmaf(x, factor, -log2_sum)); });
  }

  /// dP - delta. `deltas` are the step's.
  template <class Terms>
  FOVEAL_DEVICE void subtract_deltas(Fragment<N>& gradients, Terms deltas) const {
    by_query(gradients, deltas, [](float& x, float delta) { x -= delta; });
  }

  /// A bit for each of the lane's elements that dropout keeps.
  FOVEAL_DEVICE uint64_t kept() const {
    if (!p_.dropout) return 0;
    const DropoutStream stream = p_.dropout.stream(s_.index, step_.head);
    const Place lane = place();
    uint64_t bits = 0;
    FOVEAL_UNROLL
    for (int n = 0; n < Fragment<N>::kPerRow; ++n) {
      if ((column_step(n) & kPatchStep) != 0) continue;
      const WordPair words = stream.patch(lane.query_at(0, n), lane.key_at(0, n));
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int far_query = kOwnsKeys ? i / 2 : i % 2;
        const int far_key = kOwnsKeys ? i % 2 : i / 2;
        const uint32_t word = far_query == 0 ? words.first : words.second;
        if (far_key == 0 ? p_.dropout.keeps_first(word) : p_.dropout.keeps_second(word)) {
          bits |= uint64_t{1} << (n / 2 * 4 + n % 2 + i * 2);
        }
      }
    }
    return bits;
  }
  FOVEAL_DEVICE void drop(Fragment<N>& weights, uint64_t kept) const {
    if (!p_.dropout) return;
    FOVEAL_UNROLL
    for (int i = 0; i < N / 2; ++i) weights.values[i] *= (kept >> i & 1) ? p_.dropout.factor : 0;
  }

  /// All of it: `scores` become P after dropout, and `gradients` dS. What is hidden gives exactly
  /// 0 with general scores, and otherwise only if the dot products are finite.
  template <Scores Kind>
  FOVEAL_DEVICE void differentiate(Fragment<N>& scores, Fragment<N>& gradients,
                                   const float* log2_sums, const float* deltas) const {
    if constexpr (Kind == Scores::plain) {
      exponentiate<Kind>(scores, log2_sums);
      if (step_.is_partial) hide(scores, 0);
      subtract_deltas(gradients, deltas);
      multiply(gradients, scores);
    } else {
      const uint64_t kept_bits = kept();
      drop(gradients, kept_bits);
      subtract_deltas(gradients, deltas);
      finish_scores<Kind>(scores, gradients);
      Fragment<N> probs = scores;
      exponentiate<Kind>(probs, log2_sums);
      FOVEAL_UNROLL
      for (int i = 0; i < N / 2; ++i) {
        const bool is_hidden = scores.values[i] == -kInfinity;
        gradients.values[i] = is_hidden ? 0 : gradients.values[i] * probs.values[i];
        scores.values[i] = is_hidden ? 0 : probs.values[i];
      }
      drop(scores, kept_bits);
    }
  }

 private:
  static constexpr bool kOwnsKeys = Own == Axis::keys;

  /// Of a lane's first element.
  struct Place {
    int query = 0;
    int key = 0;

    FOVEAL_DEVICE int query_at(int row, int n) const {
      return query + (kOwnsKeys ? column_step(n) : row * 8);
    }
    FOVEAL_DEVICE int key_at(int row, int n) const {
      return key + (kOwnsKeys ? row * 8 : column_step(n));
    }
  };

  FOVEAL_DEVICE Place place() const {
    const int row = first_row_ + row_in_warp(0);
    return {step_.first_query + (kOwnsKeys ? first_column() : row),
            step_.first_key + (kOwnsKeys ? row : first_column())};
  }

  /// Calls `visit(element, term)` with the term of each element's query.
  template <class Visit>
  FOVEAL_DEVICE void by_query(Fragment<N>& fragment, const float* terms, Visit visit) const {
    if constexpr (kOwnsKeys) {
      by_query(fragment, ColumnTerms<N>(terms), visit);
    } else {
      const float* own = terms + first_row_ + row_in_warp(0);
      by_query(fragment, RowPair{own[0], own[8]}, visit);
    }
  }

  template <class Visit>
  FOVEAL_DEVICE void by_query(Fragment<N>& fragment, RowPair terms, Visit visit) const {
    fragment.for_each([&](int row, int, float& x) { visit(x, terms.of[row]); });
  }

  template <class Visit>
  FOVEAL_DEVICE void by_query(Fragment<N>& fragment, const ColumnTerms<N>& terms,
                              Visit visit) const {
    fragment.for_each([&](int, int n, float& x) {
      visit(x, n % 2 == 0 ? terms.pairs[n / 2].x : terms.pairs[n / 2].y);
    });
  }

  /// d(c tanh(x / c)) / dx = 1 - tanh^2.
  FOVEAL_DEVICE void apply_cap_slope(const Fragment<N>& capped, Fragment<N>& gradients) const {
    const float inverse = 1 / p_.softcap;
    FOVEAL_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      const float tanh = capped.values[i] * inverse;
      gradients.values[i] *= fmaf(-tanh, tanh, 1);
    }
  }

  FOVEAL_DEVICE void add_alibi(Fragment<N>& scores) const {
    const Place lane = place();
    const float slope = p_.alibi.number(step_.head);
    const float lead = __ll2float_rn(s_.q_start + lane.query - lane.key);
    scores.for_each([&](int row, int n, float& x) {
      const int gain = Place{}.query_at(row, n) - Place{}.key_at(row, n);
      x = fmaf(-slope, fabsf(lead + static_cast<float>(gain)), x);
    });
  }

  FOVEAL_DEVICE void add_bias(Fragment<N>& scores) const {
    const Place lane = place();
    const Place room{s_.queries - lane.query, s_.keys - lane.key};
    const std::byte* first = p_.bias.at(s_.index, step_.head, lane.query, lane.key);
    const auto add = [&]<class Bits>(Bits zero, auto decode) {
      scores.for_each([&](int row, int n, float& x) {
        const int query = Place{}.query_at(row, n);
        const int key = Place{}.key_at(row, n);
        const std::byte* at = first + query * p_.bias.strides[2] + key * p_.bias.strides[3];
        // No branch, so that all loads are in flight together.
        const bool exists = (query < room.query) & (key < room.key);
        const float bias = decode(exists ? __ldg(reinterpret_cast<const Bits*>(at)) : zero);
        // -inf hides even a NaN.
        x = !exists | (bias == -kInfinity) ? -kInfinity : __fadd_rn(x, bias);
      });
    };
    if (p_.bias.dtype == DType::f32) return add(0.0F, [](float bias) { return bias; });
    add(uint16_t{}, [is_half = p_.bias.dtype == DType::f16](uint16_t bits) {
      return is_half ? __half2float(same_bits<Half>(bits)) : from_bf16(bits);
    });
  }

  FOVEAL_DEVICE void hide_by_window(Fragment<N>& scores, float hidden) const {
    const Place lane = place();
    KeyRange shown[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      if constexpr (kOwnsKeys) {
        shown[row] = queries_seeing(p_, s_, {lane.key_at(row, 0), lane.key_at(row, 0) + 1});
      } else if (lane.query_at(row, 0) < s_.queries) {
        shown[row] = window_of(p_, s_, lane.query_at(row, 0));
      }
    }
    hide_outside(scores, shown, kOwnsKeys ? step_.first_query : step_.first_key, hidden);
  }

  /// Each lane finds a word of bits for one query, and hands it to the lanes that hold its scores.
  FOVEAL_DEVICE void hide_by_bits(Fragment<N>& scores, float hidden) const {
    constexpr int kColumnsPerPass = kOwnsKeys ? 32 : 64;
    const int lane = lane_register();
    uint32_t words[N / kColumnsPerPass] = {};
#pragma unroll 1
    for (int first = 0; first < N; first += kColumnsPerPass) {
      const int query = step_.first_query + (kOwnsKeys ? first + lane : first_row_ + lane % 16);
      const int key = step_.first_key + (kOwnsKeys ? first_row_ : first + lane / 16 * 32);
      const uint32_t word = shown_bits(p_, s_, step_.head, query, key, kOwnsKeys ? 16 : 32);
      FOVEAL_UNROLL
      for (int pass = 0; pass < N / kColumnsPerPass; ++pass) {
        if (pass * kColumnsPerPass == first) words[pass] = word;
      }
    }
    const auto hide_unless = [&](uint32_t bit, float& x) { x = bit != 0 ? x : hidden; };
    if constexpr (kOwnsKeys) {
      FOVEAL_UNROLL
      for (int n = 0; n < Fragment<N>::kPerRow; ++n) {
        const int holder = column_step(n) % 32 + lane % 4 * 2;
        const uint32_t word = __shfl_sync(kWholeWarp, words[column_step(n) / 32], holder);
        hide_unless(word >> lane / 4 & 1, scores(0, n));
        hide_unless(word >> lane / 4 & 1 << 8, scores(1, n));
      }
    } else {
      FOVEAL_UNROLL
      for (int i = 0; i < N / 32 * 2; ++i) {
        const int row = i % 2;
        const int first = i / 2 * 32;
        const int holder = first % 64 / 2 + row * 8 + lane / 4;
        const uint32_t word = __shfl_sync(kWholeWarp, words[first / 64], holder) >> lane % 4 * 2;
        FOVEAL_UNROLL
        for (int n = 0; n < 8; ++n) {
          hide_unless(word & 1U << column_step(n), scores(row, first / 4 + n));
        }
      }
    }
  }

  const Job& job_;
  const BackwardProblem& p_;
  const Sequence& s_;
  const Step& step_;
  int first_row_;
};

}  // namespace foveal::cuda::backward
