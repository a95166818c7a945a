// A warp passes a row through shared memory as f32, and writes it with the encoders that the CPU
// uses, so both give the same bytes.
#pragma once

#include "core/value_range.hpp"
#include "cuda/ops/row_kernel.cuh"

namespace foveal::cuda {

/// Shared memory with a row for each warp of the block.
FOVEAL_DEVICE float* staged_rows() {
  __shared__ __align__(16) float rows[kRowWarps * kMaxHeadSize];
  return rows;
}

/// Fills the warp's row in shared memory with `read(channel)`.
template <class Read>
FOVEAL_DEVICE float* stage_row(int channels, Read read) {
  float* row = staged_rows() + warp_index() * kMaxHeadSize;
  __syncwarp();
  for_each_channel(channels, [&](int channel) { row[channel] = read(channel); });
  __syncwarp();
  return row;
}

/// Calls `visit(scale, largest)` in one lane for each of a row's fp8 scales, with the bits of the
/// largest finite magnitude that it covers.
template <class Visit>
FOVEAL_DEVICE void for_each_scale(const Rows& to, int channels, Slot slot, int head, const float* x,
                                  Visit visit) {
  const int width = to.channels_per_scale;
  const bool shares_blocks = width >= kWarpSize;
  const int lanes = shares_blocks ? kWarpSize : 1;
  for (int block = lane_index() / lanes; block * width < channels; block += kWarpSize / lanes) {
    uint32_t largest = 0;
    for (int c = lane_index() % lanes; c < width; c += lanes) {
      largest = max(largest, __float_as_uint(finite_magnitude(x[block * width + c])));
    }
    if (shares_blocks) largest = __reduce_max_sync(kWholeWarp, largest);
    if (lane_index() % lanes == 0)
      visit(to.scales.at(slot.outer, slot.token, head, block), largest);
  }
}

FOVEAL_DEVICE void write_row(const Transfer& rows, Slot slot, int head, const float* x) {
  if (rows.fits_scales) {
    for_each_scale(rows.to, rows.channels, slot, head, x, [](std::byte* scale, uint32_t largest) {
      store(scale, fp8_scale(__uint_as_float(largest)));
    });
    __syncwarp();
  }
  const int piece = channels_per_piece(rows.to, false);
  for (int first = lane_index() * piece; first < rows.channels; first += kWarpSize * piece) {
    encode_channels(rows.to, slot, head, first, first + piece, false, [x](int c) { return x[c]; });
  }
}

FOVEAL_DEVICE float* read_row(const Transfer& rows, Slot slot, int head) {
  return stage_row(rows.channels, [&](int c) { return rows.from.number(slot, head, c); });
}

/// Whether the staged row `x`, on its way from `from` to `to`, puts its token outside the range.
FOVEAL_DEVICE bool is_out_of_range(const Transfer& rows, int heads, Slot from, Slot to, int head,
                                   const float* x) {
  if (!rows.checks_range) return false;
  const bool has_blocks =
      rows.to.dtype == DType::fp8 && rows.to.scales && rows.to.channels_per_scale < rows.channels;
  const MagnitudeRange whole = range_at(rows, to, head, 0);
  uint32_t findings = 0;
  for_each_channel(rows.channels, [&](int c) {
    findings |= findings_of(x[c], has_blocks ? range_at(rows, to, head, c) : whole);
  });
  findings = __reduce_or_sync(kWholeWarp, findings);
  const int others = judges_each_head(rows.to.dtype) ? 0 : heads;
#pragma unroll 1
  for (int other = 0; other < others && is_faint(findings); ++other) {
    for_each_channel(rows.channels, [&](int c) {
      findings |= findings_of(rows.from.number(from, other, c), whole) & kIsStrong;
    });
    findings = __reduce_or_sync(kWholeWarp, findings);
  }
  return (findings & kOverflows) != 0 || is_faint(findings);
}

/// What is wrong with that row, if anything. `outside` is the fault of a token outside the range.
FOVEAL_DEVICE Fault find_value_fault(const Transfer& rows, int heads, Slot from, Slot to, int head,
                                     const float* x, FaultKind outside) {
  const int token = number_of(rows.from, from);
  const auto read = [x](int c) { return x[c]; };
  if (__any_sync(kWholeWarp, is_lost_to_scale(rows, to, head, read, {lane_index(), kWarpSize}))) {
    return {FaultKind::unusable_scale, token};
  }
  return is_out_of_range(rows, heads, from, to, head, x) ? Fault{outside, token} : Fault{};
}

}  // namespace foveal::cuda
