// The online softmax. Each row keeps its row max m, its row sum l and its unnormalized output O.
// For the scores S of each tile:
//
//   m' = max(m, max(S))     l *= exp(m - m')     O *= exp(m - m')
//   P  = exp(S - m')        l += sum(P)          O += P V, which the engine does
#pragma once

#include <utility>

#include "cpu/kernels/scores.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Lazy rescaling: the row max moves only when a score exceeds it by this much. After the first
/// tile that is rare, so most tiles need neither a maximum across lanes nor a rescaled output.
inline constexpr float kRescaleThreshold = 4;

/// While every score is -inf, S - m would be NaN. Any finite m gives the right probabilities of 0.
HWY_INLINE float finite_max(float max) { return max == -kInfinity ? 0 : max; }

/// The largest score in each lane of some whole vectors.
HWY_INLINE Vec largest_of(const float* scores, KeyRange vectors) {
  Vec top = get(scores + vectors.hi - kLanes);
  for (int j = vectors.lo; j + kLanes < vectors.hi; j += 2 * kLanes) {
    top = hn::Max(top, hn::Max(get(scores + j), get(scores + j + kLanes)));
  }
  return top;
}

inline void clear(Partials partials, int rows, int dv) {
  for (int r = 0; r < rows; ++r) {
    partials.stats[r] = {};
    clear_vectors(partials.outs[r], round_up(dv, kPairChannels));
  }
}

/// A row's probabilities replace its scores.
struct ProbabilitiesInPlace {
  static constexpr int kVectors = 1;

  HWY_INLINE static void write(float* row, int column, const Vec* probabilities) {
    put(row + column, *probabilities);
  }
};

/// The softmax of a task's rows over one chunk. Until the chunk ends, scores and row maxima lack
/// the factor `scale`, which the exponential applies.
class OnlineSoftmax {
 public:
  OnlineSoftmax(const Problem& p, const Task& task, const Scratch& scratch, float scale)
      : chunk_(scratch.chunk),
        lane_sums_(scratch.lane_sums),
        rows_(task.rows()),
        dv_(p.dv),
        scale_(scale),
        threshold_(kRescaleThreshold / scale),
        exponential_(scale) {}

  void begin_chunk() const {
    clear(chunk_, rows_, dv_);
    clear_vectors(lane_sums_, rows_ * kLanes);
  }

  /// m' = max(m, max(S)), if a score in `scored` is past the threshold.
  HWY_INLINE void update_max(int64_t row, KeyRange scored, const float* scores) const {
    const Vec top = largest_of(scores, scored);
    const float limit = chunk_.stats[row].max + threshold_;
    if (!hn::AllFalse(Floats(), top > splat(limit))) rescale(row, max_of(top));
  }

  /// P = exp(S - m) and l += sum(P), after `update_max`. `Format` stores P.
  template <class Format>
  HWY_INLINE void exponentiate_row(int64_t row, KeyRange scored, const float* scores,
                                   float* probabilities) const {
    const Exponential exponential = exponential_;
    const Vec max = splat(finite_max(chunk_.stats[row].max));
    Vec sum = zero();
    int j = scored.lo;
    for (; j + kInterleave * kLanes <= scored.hi; j += kInterleave * kLanes) {
      exponentiate_vectors<Format, kInterleave>(exponential, scores, j, max, sum, probabilities);
    }
    for (; j < scored.hi; j += Format::kVectors * kLanes) {
      exponentiate_vectors<Format, Format::kVectors>(exponential, scores, j, max, sum,
                                                     probabilities);
    }
    put(lane_sums_ + row * kLanes, get(lane_sums_ + row * kLanes) + sum);
  }

  /// Both steps for a panel. `scores` and `probabilities` are [row of the panel][column].
  template <class Format>
  void update(Span rows, KeyRange scored, Matrix scores, Matrix probabilities) const {
    // With a constant width the loops over a row unroll.
    if (scored.lo == 0 && scored.hi == kMaxTileKeys) {
      return update_rows<Format>(rows, {0, kMaxTileKeys}, scores, probabilities);
    }
    if (scored.lo == 0 && scored.hi == kTileKeys) {
      return update_rows<Format>(rows, {0, kTileKeys}, scores, probabilities);
    }
    update_rows<Format>(rows, scored, scores, probabilities);
  }

  void end_chunk() const {
    for (int64_t r = 0; r < rows_; ++r) {
      RowStats& stats = chunk_.stats[r];
      stats = {stats.max * scale_, sum_of(get(lane_sums_ + r * kLanes))};
    }
  }

 private:
  template <class Format>
  HWY_INLINE void update_rows(Span rows, KeyRange scored, Matrix scores,
                              Matrix probabilities) const {
    // Stores through a float pointer could alias the members, which a local copy keeps in
    // registers. Each row's maximum is found one row ahead, so that its latency overlaps the
    // exponentials.
    const OnlineSoftmax self = *this;
    self.update_max(rows.first, scored, scores[0]);
    for (int i = 0; i < rows.count; ++i) {
      if (i + 1 < rows.count) self.update_max(rows.first + i + 1, scored, scores[i + 1]);
      self.exponentiate_row<Format>(rows.first + i, scored, scores[i], probabilities[i]);
    }
  }

  template <class Format, int Count>
  HWY_INLINE static void exponentiate_vectors(const Exponential& exponential, const float* scores,
                                              int column, Vec max, Vec& sum, float* probabilities) {
    Vec x[Count];
    FOVEAL_UNROLL
    for (int v = 0; v < Count; ++v) x[v] = get(scores + column + v * kLanes) - max;
    exponential.apply(x);
    FOVEAL_UNROLL
    for (int v = 0; v < Count; ++v) sum += x[v];
    FOVEAL_UNROLL
    for (int v = 0; v < Count; v += Format::kVectors)
      Format::write(probabilities, column + v * kLanes, x + v);
  }

  /// l and O are multiplied by exp(m - m').
  HWY_INLINE void rescale(int64_t row, float max) const {
    const float old = std::exchange(chunk_.stats[row].max, max);
    if (old == -kInfinity) return;
    const float factor = hn::GetLane(exp(splat((old - max) * scale_)));
    scale_floats(lane_sums_ + row * kLanes, kLanes, factor);
    scale_floats(chunk_.outs[row], round_up(dv_, kLanes), factor);
  }

  Partials chunk_;
  float* lane_sums_;
  int rows_;
  int dv_;
  float scale_;
  float threshold_;
  Exponential exponential_;
};

/// Adds results over further keys: with m = max(m1, m2), l = l1 exp(m1 - m) + l2 exp(m2 - m), and O
/// likewise. If either side has no keys, the other keeps its bits.
inline void combine(Partials total, Partials part, int rows, int dv) {
  for (int r = 0; r < rows; ++r) {
    RowStats& stats = total.stats[r];
    const RowStats more = part.stats[r];
    if (more.sum == 0) continue;
    const float max = std::max(stats.max, more.max);
    const Vec kept = exp(splat(stats.max - max));
    const Vec added = exp(splat(more.max - max));
    stats = {max, stats.sum * hn::GetLane(kept) + more.sum * hn::GetLane(added)};
    for (int c = 0; c < dv; c += kLanes) {
      put(total.outs[r] + c,
          hn::MulAdd(get(part.outs[r] + c), added, get(total.outs[r] + c) * kept));
    }
  }
}

/// Stores lse = log(l exp(m) + exp(sink)), and returns exp(m - lse), which normalizes O.
HWY_NOINLINE inline float write_lse(const Problem& p, const Sequence& s, const Row& row,
                                    RowStats stats) {
  const double sink = p.sinks ? p.sinks.number(row.head) : -kInfinity;
  double lse = sink;
  double factor = 0;
  if (stats.sum != 0) {
    const double max = stats.max + score_offset(p, s, row);
    const double top = std::max(max, sink);
    const double share = p.sinks ? std::exp(max - top) : 1;
    const double sum = share * stats.sum + (p.sinks ? std::exp(sink - top) : 0);
    factor = share / sum;
    lse = top + std::log(sum);
  }
  const Slot slot = query_slot(p, s, row.query);
  if (p.lse) store(p.lse.at(slot.outer, slot.token, row.head), static_cast<float>(lse));
  return static_cast<float>(factor);
}

/// The factor that normalizes a row. Its `lse` is stored on the way.
HWY_INLINE float close_row(const Problem& p, const Sequence& s, const Row& row, RowStats stats) {
  if (p.lse || p.sinks) return write_lse(p, s, row, stats);
  return stats.sum == 0 ? 0 : 1 / stats.sum;
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
