// Which bytes a tensor covers.
#pragma once

#include "core/portable.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

/// Byte offsets from a tensor's `data`; `begin` is negative under negative strides.
struct Extent {
  int64_t begin = 0;
  int64_t end = 0;
};

Extent extent_of(const Tensor& t);

/// False for separate arrays and for interleaved slices of one. Errs towards true otherwise.
bool may_overlap(const Tensor& a, const Tensor& b);

/// Whether two indices may reach the same element, as in a broadcast view.
bool may_alias_itself(const Tensor& t);

/// The tensor as plain elements: a packed row becomes a row of bytes.
Tensor unblocked(Tensor t);

}  // namespace foveal
