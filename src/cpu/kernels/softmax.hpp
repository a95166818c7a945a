// The online softmax: weights for a tile, folding of partial results, and the output.
#pragma once

#include <utility>

#include "cpu/kernels/scores.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// A row's reference moves only when a score exceeds it by this much. After the first tile that is
/// rare, so most tiles need neither a maximum across lanes nor a rescaled output.
inline constexpr float kReferenceSlack = 4;

/// While every score is -inf, any finite reference gives the right weights of 0.
HWY_INLINE float finite_reference(float reference) {
  return reference == -kInfinity ? 0 : reference;
}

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
    partials.masses[r] = {};
    clear_vectors(partials.outs[r], round_up(dv, kPairChannels));
  }
}

/// A row's weights replace its scores.
struct WeightsInPlace {
  static constexpr int kVectors = 1;

  HWY_INLINE static void write(float* row, int column, const Vec* weights) {
    put(row + column, *weights);
  }
};

/// The running softmax of a task's rows over one segment. References are in the scorer's unit.
class OnlineSoftmax {
 public:
  OnlineSoftmax(const Problem& p, const Task& task, const Scratch& scratch, float unit)
      : segment_(scratch.segment),
        lane_sums_(scratch.lane_sums),
        rows_(task.rows()),
        dv_(p.dv),
        unit_(unit),
        slack_(kReferenceSlack / unit),
        exponential_(unit) {}

  void begin_segment() const {
    clear(segment_, rows_, dv_);
    clear_vectors(lane_sums_, rows_ * kLanes);
  }

  /// Raises the row's reference if one of the scores in `scored` calls for it.
  HWY_INLINE void admit(int64_t row, KeyRange scored, const float* scores) const {
    const Vec top = largest_of(scores, scored);
    const float limit = segment_.masses[row].reference + slack_;
    if (!hn::AllFalse(Floats(), top > splat(limit))) raise_reference(row, max_of(top));
  }

  /// Writes the weights of admitted scores, `Format::kVectors` vectors at a time.
  template <class Format>
  HWY_INLINE void weigh_row(int64_t row, KeyRange scored, const float* scores,
                            float* weights) const {
    const Exponential exponential = exponential_;
    const Vec reference = splat(finite_reference(segment_.masses[row].reference));
    Vec sum = zero();
    int j = scored.lo;
    for (; j + kInterleave * kLanes <= scored.hi; j += kInterleave * kLanes) {
      weigh_vectors<Format, kInterleave>(exponential, scores, j, reference, sum, weights);
    }
    for (; j < scored.hi; j += Format::kVectors * kLanes) {
      weigh_vectors<Format, Format::kVectors>(exponential, scores, j, reference, sum, weights);
    }
    put(lane_sums_ + row * kLanes, get(lane_sums_ + row * kLanes) + sum);
  }

  /// `scores` and `weights` are [row of the panel][column].
  template <class Format>
  void weigh(Span rows, KeyRange scored, Matrix scores, Matrix weights) const {
    // With a constant width the loops over a row unroll.
    if (scored.lo == 0 && scored.hi == kMaxTileKeys) {
      return weigh_rows<Format>(rows, {0, kMaxTileKeys}, scores, weights);
    }
    if (scored.lo == 0 && scored.hi == kTileKeys) {
      return weigh_rows<Format>(rows, {0, kTileKeys}, scores, weights);
    }
    weigh_rows<Format>(rows, scored, scores, weights);
  }

  void end_segment() const {
    for (int64_t r = 0; r < rows_; ++r) {
      Mass& mass = segment_.masses[r];
      mass = {mass.reference * unit_, sum_of(get(lane_sums_ + r * kLanes))};
    }
  }

 private:
  template <class Format>
  HWY_INLINE void weigh_rows(Span rows, KeyRange scored, Matrix scores, Matrix weights) const {
    // A copy, which no store of a vector can alias.
    const OnlineSoftmax self = *this;
    self.admit(rows.first, scored, scores[0]);
    for (int i = 0; i < rows.count; ++i) {
      if (i + 1 < rows.count) self.admit(rows.first + i + 1, scored, scores[i + 1]);
      self.weigh_row<Format>(rows.first + i, scored, scores[i], weights[i]);
    }
  }

  template <class Format, int Count>
  HWY_INLINE static void weigh_vectors(const Exponential& exponential, const float* scores,
                                       int column, Vec reference, Vec& sum, float* weights) {
    Vec x[Count];
    FOVEAL_UNROLL
    for (int v = 0; v < Count; ++v) x[v] = get(scores + column + v * kLanes) - reference;
    exponential.apply(x);
    FOVEAL_UNROLL
    for (int v = 0; v < Count; ++v) sum += x[v];
    FOVEAL_UNROLL
    for (int v = 0; v < Count; v += Format::kVectors)
      Format::write(weights, column + v * kLanes, x + v);
  }

  HWY_INLINE void raise_reference(int64_t row, float reference) const {
    const float old = std::exchange(segment_.masses[row].reference, reference);
    if (old == -kInfinity) return;
    const float factor = hn::GetLane(exp(splat((old - reference) * unit_)));
    scale_floats(lane_sums_ + row * kLanes, kLanes, factor);
    scale_floats(segment_.outs[row], round_up(dv_, kLanes), factor);
  }

  Partials segment_;
  float* lane_sums_;
  int rows_;
  int dv_;
  float unit_;
  float slack_;
  Exponential exponential_;
};

/// Adds results over further keys. Folding into an empty row, or folding one in, changes no bit.
inline void fold(Partials total, Partials part, int rows, int dv) {
  for (int r = 0; r < rows; ++r) {
    Mass& mass = total.masses[r];
    const Mass more = part.masses[r];
    if (more.sum == 0) continue;
    const float reference = std::max(mass.reference, more.reference);
    const Vec kept = exp(splat(mass.reference - reference));
    const Vec added = exp(splat(more.reference - reference));
    mass = {reference, mass.sum * hn::GetLane(kept) + more.sum * hn::GetLane(added)};
    for (int c = 0; c < dv; c += kLanes) {
      put(total.outs[r] + c,
          hn::MulAdd(get(part.outs[r] + c), added, get(total.outs[r] + c) * kept));
    }
  }
}

/// Stores the row's `lse`, and returns the factor that normalizes it, with its sink.
HWY_NOINLINE inline float write_lse(const Problem& p, const Sequence& s, const Row& row,
                                    Mass mass) {
  const double sink = p.sinks ? p.sinks.number(row.head) : -kInfinity;
  double lse = sink;
  double factor = 0;
  if (mass.sum != 0) {
    const double reference = mass.reference + score_offset(p, s, row);
    const double top = std::max(reference, sink);
    const double share = p.sinks ? std::exp(reference - top) : 1;
    const double sum = share * mass.sum + (p.sinks ? std::exp(sink - top) : 0);
    factor = share / sum;
    lse = top + std::log(sum);
  }
  const Slot slot = query_slot(p, s, row.query);
  if (p.lse) store(p.lse.at(slot.outer, slot.token, row.head), static_cast<float>(lse));
  return static_cast<float>(factor);
}

/// The factor that normalizes a row. Its `lse` is stored on the way.
HWY_INLINE float close_row(const Problem& p, const Sequence& s, const Row& row, Mass mass) {
  if (p.lse || p.sinks) return write_lse(p, s, row, mass);
  return mass.sum == 0 ? 0 : 1 / mass.sum;
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
