// Quantizing, dequantizing and appending. A warp passes a row through shared memory as f32, and
// writes it with the encoders that the CPU uses, so both give the same bytes.
#include "cuda/ops/operations.hpp"
#include "cuda/ops/row_kernel.cuh"
#include "cuda/runtime/faults.hpp"
#include "cuda/schedule/faults.cuh"

namespace foveal::cuda {
namespace {

/// Fills the warp's row in shared memory with `read(channel)`.
template <class Read>
FOVEAL_DEVICE float* stage_row(int channels, Read read) {
  __shared__ float rows[kRowWarps][kMaxHeadSize];
  float* row = rows[warp_index()];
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

__global__ void __launch_bounds__(kRowThreads)
    convert_kernel(const __grid_constant__ ConvertProblem p) {
  await_previous_kernel();
  clear_scale_padding(p.rows.to, blockIdx.x * kRowThreads + threadIdx.x, gridDim.x * kRowThreads);
  for_each_row(p.rows.from, p.heads, [&](Slot slot, int head) {
    float* x = read_row(p.rows, slot, head);
    for_each_channel(p.rotation.pairs,
                     [&](int pair) { unrotate_pair(p.rotation, slot, pair, x + p.rows.channels); });
    __syncwarp();
    write_row(p.rows, slot, head, x);
  });
}

/// Raises each shared scale to the largest magnitude under it.
__global__ void __launch_bounds__(kRowThreads)
    measure_kernel(const __grid_constant__ ConvertProblem p) {
  await_previous_kernel();
  for_each_row(p.rows.from, p.heads, [&](Slot slot, int head) {
    const float* x = read_row(p.rows, slot, head);
    for_each_scale(p.measured, p.rows.channels, slot, head, x,
                   [](std::byte* scale, uint32_t largest) {
                     // Looking first spares most rows the atomic. A stale value is only too small.
                     if (largest > load<uint32_t>(scale))
                       atomicMax(reinterpret_cast<uint32_t*>(scale), largest);
                   });
  });
}

/// Zeroes the shared scales before they are measured, or turns what was measured into scales.
template <bool IsMeasured>
__global__ void __launch_bounds__(kRowThreads)
    scales_kernel(const __grid_constant__ ConvertProblem p) {
  await_previous_kernel();
  for (int64_t index = blockIdx.x * kRowThreads + threadIdx.x; index < p.scale_count();
       index += gridDim.x * kRowThreads) {
    std::byte* scale = p.scale_at(index);
    store(scale, IsMeasured ? p.fitted(load<float>(scale)) : 0.0F);
  }
}

struct AppendArguments : AppendProblem {
  FaultCode* fault_flag;
};

/// Each token has a row for each head of its key, and then of its value.
__global__ void __launch_bounds__(kRowThreads)
    append_kernel(const __grid_constant__ AppendArguments p) {
  await_previous_kernel();
  for_each_row(p.k.from, 2 * p.heads, [&](Slot source, int index) {
    const bool is_key = index < p.heads;
    const int head = is_key ? index : index - p.heads;
    const Transfer& rows = is_key ? p.k : p.v;
    const Destination to = destination_of(p, source);
    if (!to.exists || rows.channels == 0) return;
    const auto read = [&](int c) { return rows.from.number(source, head, c); };
    const float* x = stage_row(rows.channels, [&](int c) {
      return is_key ? rotated(p.rotation, to.position, c, read) : read(c);
    });
    write_row(rows, to.slot, head, x);
  });
  search_sequences(
      p.batch, row_warp(), row_warps(), p.fault_flag,
      [&](int index, Searcher searcher) { return find_append_fault(p, index, searcher); });
}

}  // namespace

void convert(const ConvertProblem& p, const Context& context) {
  const DeviceScope scope(p.device);
  const Grid grid = grid_for_rows(row_count(p.rows.from, p.heads), p.device);
  if (p.fits_shared_scales) {
    const Grid for_scales = grid_for_rows(ceil_div<int64_t>(p.scale_count(), kWarpSize), p.device);
    launch(scales_kernel<false>, p, for_scales, p.device, context);
    launch(measure_kernel, p, grid, p.device, context);
    launch(scales_kernel<true>, p, for_scales, p.device, context);
  }
  launch(convert_kernel, p, grid, p.device, context);
}

void append(const AppendProblem& p, const Context& context) {
  const DeviceScope scope(p.device);
  launch(append_kernel, {p, fault_flag(p.device)},
         grid_for_rows(2 * row_count(p.k.from, p.heads), p.device), p.device, context);
}

}  // namespace foveal::cuda
