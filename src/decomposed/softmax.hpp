// Turns each row of dot products into weights, in place. A team takes one row, and keeps it in
// registers between finding its maximum and writing it, so memory is read once and written once.
#pragma once

#include "core/masked.hpp"
#include "decomposed/slab.hpp"

namespace foveal::decomposed {

/// `General` is `p.has_general_scores()`.
template <bool General>
struct Softmax {
  /// The runs that a thread keeps. Longer rows read the rest twice.
  static constexpr int kHeld = 4;

  Problem p;
  Slab slab;
  /// The keys of the columns.
  KeyRange keys;
  Matrix scores;
  /// The same rows, in a dtype that is no wider. The largest weight of a row is a power of two.
  Matrix weights;
  /// What is left of the call's scale.
  float scale = 1;
  /// Receives for each row what normalizes its weighted sum.
  float* factors = nullptr;

  [[nodiscard]] FOVEAL_SHARED int runs() const { return ceil_div(keys.size(), kRun); }
  [[nodiscard]] FOVEAL_SHARED int teams() const { return slab.rows(); }
  [[nodiscard]] FOVEAL_SHARED int threads() const {
    return clamp(round_up(ceil_div(runs(), kHeld), kThreadMultiple), kThreadMultiple, kMostThreads);
  }

  template <class Team>
  FOVEAL_SHARED void run(const Team& team) const {
    // With its dtype known, a thread's loads are all under way before the first is used.
    if (General) return weigh_row(team, scores.dtype);
    scores.dtype == DType::f32 ? weigh_row(team, DType::f32) : weigh_row(team, DType::f16);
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
    const Place place = slab.place(index);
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

  /// A GEMM rounds an f16 product that is too large to infinity, which must not meet another.
  FOVEAL_SHARED void to_scores(const Row& row, int first, DType dtype, Run& run) const {
    FOVEAL_UNROLLED
    for (float& x : run.x) x = scale * (dtype == DType::f16 ? saturated(x) : x);
    if (General) apply_options(row, first, run);
    if (row.sees_run(first)) return;
    FOVEAL_UNROLLED
    for (int i = 0; i < kRun; ++i)
      run.x[i] = row.visible.contains(first + i) ? run.x[i] : -kInfinity;
  }

  /// Lifts f16 weights clear of the subnormals.
  [[nodiscard]] FOVEAL_SHARED float largest_weight() const {
    return weights.dtype == DType::f16 ? 0x1p15F : 1;
  }

  /// Returns their sum.
  FOVEAL_SHARED float store_weights(int row, int first, Run run, float top) const {
    if (first >= keys.size()) return 0;
    float total = 0;
    FOVEAL_UNROLLED
    for (float& x : run.x) {
      x = exponential(x - top);
      total += x;
      x *= largest_weight();
    }
    store_run(weights.at(row, first), weights.dtype, run);
    return total;
  }

  FOVEAL_SHARED void finish_row(int index, Place place, float top, float total) const {
    const float sink = p.sinks ? p.sinks.number(place.head) : -kInfinity;
    const float highest = larger(top, sink);
    const float share = top == highest ? 1 : exponential(top - highest);
    total = total * share + (sink == -kInfinity ? 0 : exponential(sink - highest));
    factors[index] = total == 0 ? 0 : share / total / largest_weight();
    if (p.lse) store(p.lse.at(place.sequence, place.token, place.head), highest + logarithm(total));
  }

  template <class Team>
  FOVEAL_SHARED void weigh_row(const Team& team, DType dtype) const {
    const Row row = row_of(team.index);
    const int rounds = ceil_div(runs(), team.size);
    const auto column = [&](int round) { return (round * team.size + team.rank) * kRun; };
    // Hidden runs read a visible one again, which costs neither memory traffic nor a branch.
    const KeyRange read = row.visible.empty() ? KeyRange{0, 1} : row.visible;
    const auto products = [&](int round) {
      const int first = clamp(column(round), read.lo, read.hi - 1) & -kRun;
      return load_run(scores.at(team.index, first), dtype);
    };
    float top = -kInfinity;
    const auto score = [&](int round, Run& run) {
      to_scores(row, column(round), dtype, run);
      FOVEAL_UNROLLED
      for (const float x : run.x) top = larger(top, x);
    };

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
    top = team.max(top);

    const float base = top == -kInfinity ? 0 : top;
    float total = 0;
    FOVEAL_UNROLLED
    for (int round = 0; round < kHeld; ++round) {
      total += store_weights(team.index, column(round), held[round], base);
    }
    FOVEAL_AS_LOOP
    for (int round = kHeld; round < rounds; ++round) {
      Run run = products(round);
      to_scores(row, column(round), dtype, run);
      // Narrower weights land on the products of earlier rounds, never of later ones.
      team.sync();
      total += store_weights(team.index, column(round), run, base);
    }
    total = team.sum(total);
    if (team.rank == 0) finish_row(team.index, row.place, top, total);
  }
};

}  // namespace foveal::decomposed
