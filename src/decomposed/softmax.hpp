// The softmax, in place: P = exp(S - m), where m is the row max. Dividing by the row sum l is left
// to the last kernel. A CTA takes one row, and keeps it in registers between finding m and writing
// P, so memory is read once and written once.
#pragma once

#include "core/masked.hpp"
#include "decomposed/row_block.hpp"

namespace foveal::decomposed {

/// `General` is `p.has_general_scores()`.
template <bool General>
struct Softmax {
  /// The runs that a thread keeps. Longer rows read the rest twice.
  static constexpr int kHeld = 4;

  Problem p;
  RowBlock block;
  /// The keys of the columns.
  KeyRange keys;
  Matrix scores;
  /// The same rows, in a dtype that is no wider. The largest probability of a row is a power of
  /// two.
  Matrix probabilities;
  /// What is left of the call's scale.
  float scale = 1;
  /// Receives for each row the factor 1 / l that normalizes P V.
  float* factors = nullptr;

  [[nodiscard]] FOVEAL_SHARED int runs() const { return ceil_div(keys.size(), kRun); }
  [[nodiscard]] FOVEAL_SHARED int ctas() const { return block.rows(); }
  [[nodiscard]] FOVEAL_SHARED int threads() const {
    return clamp(round_up(ceil_div(runs(), kHeld), kThreadMultiple), kThreadMultiple, kMostThreads);
  }

  template <class AnyCta>
  FOVEAL_SHARED void run(const AnyCta& cta) const {
    // With its dtype known, a thread's loads are all under way before the first is used.
    if (General) return softmax_row(cta, scores.dtype);
    scores.dtype == DType::f32 ? softmax_row(cta, DType::f32) : softmax_row(cta, DType::f16);
  }

 private:
  struct Row {
    Place place;
    int64_t position;
    /// The columns that the query sees.
    KeyRange visible;

    [[nodiscard]] FOVEAL_SHARED bool sees_run(int first) const {
      return visible.lo <= first && first + kRun <= visible.hi;
    }
  };

  [[nodiscard]] FOVEAL_SHARED Row row_of(int index) const {
    const Place place = block.place(index);
    const Sequence s = sequence_of(p, place.sequence);
    const KeyRange visible = visible_keys(p, s, place.token);
    return {place, s.q_start + place.token, {visible.lo - keys.lo, visible.hi - keys.lo}};
  }

  /// A run of the bias or the mask. Columns that the query does not see repeat one that it does.
  [[nodiscard]] FOVEAL_SHARED Run entries(const View<4>& view, const Row& row, int first) const {
    const std::byte* start = view.at(row.place.sequence, row.place.head, row.place.token, keys.lo);
    const int64_t step = view.strides[3];
    const std::byte* from = start + first * step;
    const bool is_mask = !is_float(view.dtype);
    const bool is_whole = row.sees_run(first) && step == stride_bytes(view.dtype) &&
                          reinterpret_cast<std::uintptr_t>(from) % (is_mask ? kRun : 16) == 0;
    if (is_whole && !is_mask) return load_run(from, view.dtype);
    const uint64_t flags = is_whole ? load<uint64_t>(from) : 0;
    Run run;
    FOVEAL_UNROLLED
    for (int i = 0; i < kRun; ++i) run.x[i] = (flags >> 8 * i & 0xFF) == 0 ? 0 : 1;
    if (is_whole) return run;
    FOVEAL_UNROLLED
    for (int i = 0; i < kRun; ++i) {
      from = start + clamp(first + i, row.visible.lo, row.visible.hi - 1) * step;
      run.x[i] = is_mask ? load<uint8_t>(from) : load_number(from, view.dtype);
    }
    return run;
  }

  FOVEAL_SHARED void apply_options(const Row& row, int first, Run& run) const {
    if (row.visible.empty() || first >= row.visible.hi) return;
    if (p.softcap != 0) {
      const float inverse = 1 / p.softcap;
      FOVEAL_UNROLLED
      for (float& x : run.x) x = p.softcap * hyperbolic_tangent(x * inverse);
    }
    if (p.alibi) {
      const float slope = p.alibi.number(row.place.head);
      const int64_t distance = row.position - keys.lo - first;
      FOVEAL_UNROLLED
      for (int i = 0; i < kRun; ++i)
        run.x[i] -= slope * magnitude(static_cast<float>(distance - i));
    }
    if (p.bias) {
      const Run bias = entries(p.bias, row, first);
      FOVEAL_UNROLLED
      for (int i = 0; i < kRun; ++i) run.x[i] = biased(run.x[i], bias.x[i]);
    }
    if (p.mask) {
      const Run mask = entries(p.mask, row, first);
      FOVEAL_UNROLLED
      for (int i = 0; i < kRun; ++i) run.x[i] = mask.x[i] == 0 ? -kInfinity : run.x[i];
    }
  }

  /// S = softcap(scale * Q K^T) - ALiBi + bias, and -inf for hidden keys. An f16 product that has
  /// overflowed is saturated, since S - m would be inf - inf.
  FOVEAL_SHARED void to_scores(const Row& row, int first, DType dtype, Run& run) const {
    FOVEAL_UNROLLED
    for (float& x : run.x) x = scale * (dtype == DType::f16 ? saturated(x) : x);
    if (General) apply_options(row, first, run);
    if (row.sees_run(first)) return;
    FOVEAL_UNROLLED
    for (int i = 0; i < kRun; ++i)
      run.x[i] = row.visible.contains(first + i) ? run.x[i] : -kInfinity;
  }

  /// f16 probabilities are scaled up by this, so that small ones do not underflow.
  [[nodiscard]] FOVEAL_SHARED float largest_probability() const {
    return probabilities.dtype == DType::f16 ? 0x1p15F : 1;
  }

  /// Stores P = exp(S - m) for one run, and returns its sum.
  FOVEAL_SHARED float store_probabilities(int row, int first, Run run, float row_max) const {
    if (first >= keys.size()) return 0;
    float row_sum = 0;
    FOVEAL_UNROLLED
    for (float& x : run.x) {
      x = exponential(x - row_max);
      row_sum += x;
      x *= largest_probability();
    }
    store_run(probabilities.at(row, first), probabilities.dtype, run);
    return row_sum;
  }

  /// Adds the sink to l, and stores 1 / l and lse = m + log(l).
  FOVEAL_SHARED void finish_row(int index, Place place, float row_max, float row_sum) const {
    const float sink = p.sinks ? p.sinks.number(place.head) : -kInfinity;
    const float highest = larger(row_max, sink);
    const float share = row_max == highest ? 1 : exponential(row_max - highest);
    row_sum = row_sum * share + (sink == -kInfinity ? 0 : exponential(sink - highest));
    factors[index] = row_sum == 0 ? 0 : share / row_sum / largest_probability();
    if (p.lse)
      store(p.lse.at(place.sequence, place.token, place.head), highest + logarithm(row_sum));
  }

  template <class AnyCta>
  FOVEAL_SHARED void softmax_row(const AnyCta& cta, DType dtype) const {
    const Row row = row_of(cta.index);
    const int rounds = ceil_div(runs(), cta.threads);
    const auto column = [&](int round) { return (round * cta.threads + cta.thread) * kRun; };
    // Hidden runs read a visible one again, which costs neither memory traffic nor a branch.
    const KeyRange read = row.visible.empty() ? KeyRange{0, 1} : row.visible;
    const auto products = [&](int round) {
      const int first = clamp(column(round), read.lo, read.hi - 1) & -kRun;
      return load_run(scores.at(cta.index, first), dtype);
    };
    float row_max = -kInfinity;
    const auto score = [&](int round, Run& run) {
      to_scores(row, column(round), dtype, run);
      FOVEAL_UNROLLED
      for (const float x : run.x) row_max = larger(row_max, x);
    };

    // m = max(S)
    FOVEAL_AS_LOOP
    for (int round = kHeld; round < rounds; ++round) {
      Run run = products(round);
      score(round, run);
    }
    Run held[kHeld];
    FOVEAL_UNROLLED
    for (int round = 0; round < kHeld; ++round) held[round] = products(round);
    FOVEAL_UNROLLED
    for (int round = 0; round < kHeld; ++round) score(round, held[round]);
    row_max = cta.max(row_max);

    // P = exp(S - m), l = sum(P)
    const float base = row_max == -kInfinity ? 0 : row_max;
    float row_sum = 0;
    FOVEAL_UNROLLED
    for (int round = 0; round < kHeld; ++round) {
      row_sum += store_probabilities(cta.index, column(round), held[round], base);
    }
    FOVEAL_AS_LOOP
    for (int round = kHeld; round < rounds; ++round) {
      Run run = products(round);
      to_scores(row, column(round), dtype, run);
      // 16-bit probabilities overwrite the f32 products of this round or earlier ones, so every
      // thread has to have read its own first.
      cta.sync();
      row_sum += store_probabilities(cta.index, column(round), run, base);
    }
    row_sum = cta.sum(row_sum);
    if (cta.thread == 0) finish_row(cta.index, row.place, row_max, row_sum);
  }
};

}  // namespace foveal::decomposed
