#include "core/footprint.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/numbers.hpp"

namespace foveal {
namespace {

/// The extent that is left when the axes that step by whole periods are folded away.
Extent extent_within(Tensor t, int64_t period) {
  for (int axis = 0; axis < t.rank; ++axis) {
    if (t.strides[axis] * stride_bytes(t.dtype) % period == 0) t.shape[axis] = 1;
  }
  return extent_of(t);
}

int64_t distance(const Tensor& from, const Tensor& to) {
  return static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(to.data) -
                              reinterpret_cast<std::uintptr_t>(from.data));
}

/// Whether one of a's strides is a period in which the two tensors take turns.
bool interleave(const Tensor& a, const Tensor& b) {
  for (int axis = 0; axis < a.rank; ++axis) {
    const int64_t period = std::abs(a.strides[axis]) * stride_bytes(a.dtype);
    if (period == 0) continue;
    const Extent first = extent_within(a, period);
    const Extent second = extent_within(b, period);
    const int64_t gap = ((distance(a, b) + second.begin - first.begin) % period + period) % period;
    if (gap >= first.end - first.begin && gap + second.end - second.begin <= period) return true;
  }
  return false;
}

}  // namespace

Tensor unblocked(Tensor t) {
  if (is_packed(t.dtype)) {
    t.shape[t.rank - 1] = row_bytes(t.dtype, t.shape[t.rank - 1]);
    t.dtype = DType::boolean;
  }
  return t;
}

Extent extent_of(const Tensor& tensor) {
  const Tensor t = unblocked(tensor);
  const int64_t element_bytes = stride_bytes(t.dtype);
  Extent extent{0, element_bytes};
  for (int axis = 0; axis < t.rank; ++axis) {
    if (t.shape[axis] == 0) return {};
    const int64_t reach = (t.shape[axis] - 1) * t.strides[axis] * element_bytes;
    (reach < 0 ? extent.begin : extent.end) += reach;
  }
  return extent;
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  const Extent first = extent_of(a);
  const Extent second = extent_of(b);
  if (first.begin == first.end || second.begin == second.end) return false;
  const int64_t shift = distance(a, b);
  if (first.end <= shift + second.begin || shift + second.end <= first.begin) return false;
  return !interleave(unblocked(a), unblocked(b)) && !interleave(unblocked(b), unblocked(a));
}

bool may_alias_itself(const Tensor& tensor) {
  const Tensor t = unblocked(tensor);
  if (t.elements() == 0) return false;
  // Each axis has to step past all that the axes with shorter strides cover.
  for (int axis = 0; axis < t.rank; ++axis) {
    const int64_t step = std::abs(t.strides[axis]);
    int64_t covered = 1;
    for (int other = 0; other < t.rank; ++other) {
      const int64_t other_step = std::abs(t.strides[other]);
      if (other != axis && other_step <= step) covered += (t.shape[other] - 1) * other_step;
    }
    if (t.shape[axis] > 1 && step < covered) return true;
  }
  return false;
}

}  // namespace foveal
