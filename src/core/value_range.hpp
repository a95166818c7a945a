// Whether values fit a format under scales that are not fitted to them. The host refuses a token
// that would saturate or underflow with a `RangeError`, and a device's kernels report it as a
// fault.
#pragma once

#include <string_view>

#include "core/cache_problem.hpp"

namespace foveal {

/// `rows.range` under the scales that a channel is written with.
FOVEAL_SHARED MagnitudeRange range_at(const Transfer& rows, Slot slot, int head, int channel) {
  const Rows& to = rows.to;
  if (to.dtype != DType::fp8 || !to.scales) {
    return {rows.range.least / to.divisor(), rows.range.most / to.divisor()};
  }
  const float scale =
      fabsf(to.scales.number(slot.outer, slot.token, head, channel / to.channels_per_scale));
  return {rows.range.least * scale, rows.range.most * scale};
}

/// What a number says of its token, as bits that are joined with `|`.
enum Findings : uint32_t { kOverflows = 1, kIsStrong = 2, kIsNonzero = 4 };

FOVEAL_SHARED uint32_t findings_of(float x, MagnitudeRange range) {
  const float magnitude = finite_magnitude(x);
  return (magnitude <= range.most ? 0U : kOverflows) | (magnitude >= range.least ? kIsStrong : 0U) |
         (magnitude > 0 ? kIsNonzero : 0U);
}

FOVEAL_SHARED bool is_faint(uint32_t findings) {
  return (findings & (kIsStrong | kIsNonzero)) == kIsNonzero;
}

/// The caller picks the range of these formats, so it has to suit each head. The others have no
/// remedy but another format, which one faint head among strong ones does not call for.
FOVEAL_SHARED bool judges_each_head(DType format) {
  return format == DType::fp8 || format == DType::nvfp4;
}

/// Has `rows` checked if its format has limits. `target` is the name of `rows.to`.
void limit_range(Transfer& rows, Device device, std::string_view target, bool may_underflow);

/// The limits of a format under scales of 1.
MagnitudeRange range_of(DType format);
/// What one number of a tensor has to reach, where `quantize` fits all its scales.
float least_for_tensor(DType format);

/// For values in host memory.
void expect_usable_scales(const Transfer& rows, int heads, std::string_view target);
void expect_in_range(const AppendProblem& p);
void expect_in_range(const ConvertProblem& p);
/// One number of the whole tensor has to reach the format's lower limit, unless all are zeros.
void expect_not_faint(const ConvertProblem& p);

}  // namespace foveal
