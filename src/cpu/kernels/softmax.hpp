// The online softmax of one row: weights for a tile, folding of partial results, and the output.
#pragma once

#include "cpu/kernels/scores.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// A row's reference moves only when a score exceeds it by this much. After the first tile that is
/// rare, so most tiles need neither a maximum across lanes nor a rescaled output.
inline constexpr float kReferenceSlack = 4;

/// A row's state within a segment.
struct RunningRow {
  float* reference;
  float* lane_sums;
  float* out;
};

HWY_NOINLINE inline void raise_reference(RunningRow row, float reference, int dv) {
  if (*row.reference != -kInfinity) {
    const float factor = hn::GetLane(exp(splat(*row.reference - reference)));
    scale_floats(row.lane_sums, kLanes, factor);
    scale_floats(row.out, round_up(dv, kLanes), factor);
  }
  *row.reference = reference;
}

/// Replaces the scores in `vectors` by their weights.
HWY_INLINE void weigh(float* scores, KeyRange vectors, RunningRow row, int dv) {
  Vec top = get(scores + vectors.hi - kLanes);
  for (int j = vectors.lo; j + kLanes < vectors.hi; j += 2 * kLanes) {
    top = hn::Max(top, hn::Max(get(scores + j), get(scores + j + kLanes)));
  }
  if (!hn::AllFalse(Floats(), top > splat(*row.reference + kReferenceSlack))) {
    raise_reference(row, max_of(top), dv);
  }
  // While every score is -inf, any finite reference gives the right weights of 0.
  const Vec reference = splat(*row.reference == -kInfinity ? 0 : *row.reference);
  Vec sum = zero();
  for (int j = vectors.lo; j < vectors.hi; j += kLanes) {
    const Vec weight = exp(get(scores + j) - reference);
    put(scores + j, weight);
    sum += weight;
  }
  put(row.lane_sums, get(row.lane_sums) + sum);
}

inline void clear(Partials partials, int rows, int dv) {
  for (int r = 0; r < rows; ++r) {
    partials.masses[r] = {};
    clear_vectors(partials.outs[r], round_up(dv, kPairChannels));
  }
}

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

/// Divides a row by its mass, with the sink's, and stores it.
inline void write_result(const Problem& p, const Sequence& s, const Row& row, Mass mass,
                         float* out) {
  const Slot slot = query_slot(p, s, row.query);
  const bool is_empty = mass.sum == 0;
  // Even a weight of 0 lets in a NaN from a key that only other rows see.
  if (is_empty) clear_vectors(out, p.dv);
  float factor = is_empty ? 0 : 1 / mass.sum;
  if (p.lse || p.sinks) {
    const double sink = p.sinks ? p.sinks.number(row.head) : -kInfinity;
    double lse = sink;
    if (!is_empty) {
      const double reference = mass.reference + score_offset(p, s, row);
      const double top = std::max(reference, sink);
      const double share = p.sinks ? std::exp(reference - top) : 1;
      const double sum = share * mass.sum + (p.sinks ? std::exp(sink - top) : 0);
      if (p.sinks) factor = static_cast<float>(share / sum);
      lse = top + std::log(sum);
    }
    if (p.lse) store(p.lse.at(slot.outer, slot.token, row.head), static_cast<float>(lse));
  }
  write_numbers(out, factor, p.dv, p.out.row(slot, row.head), p.out.dtype, p.out.channel_stride);
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
