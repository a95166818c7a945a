// Whether values fit a format under scales that are not fitted to them. The host refuses a token
// that would saturate or underflow with a `RangeError`, and a device's kernels report it as a
// fault.
#pragma once

#include <string_view>

#include "core/faults.hpp"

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

FOVEAL_SHARED bool is_unusable(float scale) { return finite_magnitude(scale) == 0; }

/// Whether rows are written under scales that were there before, and so may be unusable.
FOVEAL_SHARED bool keeps_scales(const Transfer& rows) {
  if (rows.to.dtype == DType::nvfp4) return rows.to.global_scale != nullptr;
  return rows.to.dtype == DType::fp8 && rows.to.scales && !rows.fits_scales;
}

FOVEAL_SHARED bool needs_check(const Transfer& rows) {
  return rows.checks_range || keeps_scales(rows);
}

/// Whether a scale of 0, infinity or NaN loses numbers of a row, which `read(channel)` gives. That
/// is more than saturating, so no scale may. Only fp8's zeros survive a scale of 0.
template <class Read>
FOVEAL_SHARED bool is_lost_to_scale(const Transfer& rows, Slot slot, int head, const Read& read,
                                    Searcher searcher = {}) {
  const Rows& to = rows.to;
  if (!keeps_scales(rows)) return false;
  if (to.dtype == DType::nvfp4) return is_unusable(to.divisor());
  const int width = to.channels_per_scale;
  for (int block = searcher.index; block * width < rows.channels; block += searcher.count) {
    const float scale = to.scales.number(slot.outer, slot.token, head, block);
    if (!is_unusable(scale)) continue;
    for (int c = block * width; c < (block + 1) * width; ++c) {
      if (scale != 0 || read(c) != 0) return true;
    }
  }
  return false;
}

/// Has `rows` checked if its format has limits. `target` is the name of `rows.to`.
void limit_range(Transfer& rows, Device device, std::string_view target, bool may_underflow);

/// The limits of a format under scales of 1.
MagnitudeRange range_of(DType format);
/// What one number of a tensor has to reach, where `quantize` fits all its scales.
float least_for_tensor(DType format);

/// For values in host memory.

void expect_in_range(const AppendProblem& p);
void expect_in_range(const ConvertProblem& p);
/// One number of the whole tensor has to reach the format's lower limit, unless all are zeros.
void expect_not_faint(const ConvertProblem& p);

}  // namespace foveal
