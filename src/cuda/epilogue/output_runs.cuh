// Runs of a warp's output rows, turned back and quantized straight from the registers.
#pragma once

#include "core/value_range.hpp"
#include "cuda/ptx/encoders.cuh"
#include "cuda/ptx/fragment.cuh"
#include "cuda/schedule/faults.cuh"

namespace foveal::cuda {

/// A quantized output is written in runs of this many channels.
inline constexpr int kRunChannels = kFp8OutputChannels;
using Run = Fragment<kRunChannels>;

/// Where a lane's row goes.
struct Target {
  Slot slot;
  int head;
  bool exists;
};

/// Rounds as `Angles` does.
template <int Channels>
FOVEAL_DEVICE void unrotate_row(Fragment<Channels>& last, int row, const OutRotation& r,
                                Slot slot) {
  const auto angles = [&](const View<3>& table) {
    return reinterpret_cast<const float*>(table.at(slot.outer, slot.token, 0)) + first_column() / 2;
  };
  const float* cosines = angles(r.cos);
  const float* sines = angles(r.sin);
  FOVEAL_UNROLL
  for (int n = 0; n < Fragment<Channels>::kPerRow; n += 2) {
    const float cos = __ldg(cosines + column_step(n) / 2);
    const float sin = __ldg(sines + column_step(n) / 2);
    const float even = last(row, n);
    last(row, n) = __fmaf_rn(even, cos, __fmul_rn(last(row, n + 1), sin));
    last(row, n + 1) = __fmaf_rn(last(row, n + 1), cos, -__fmul_rn(even, sin));
  }
}

/// The codes of a lane's elements `n` to `n + 3`.
template <class Block>
FOVEAL_DEVICE uint32_t encode_four(const Block& block, const Run& run, int row, int n) {
  return block.encode({run(row, n), run(row, n + 1), run(row, n + 2), run(row, n + 3)});
}

/// A lane's two words from each of its quad's lanes, as halves in turn.
FOVEAL_DEVICE uint4 interleave_halves(const uint32_t (&words)[4]) {
  return {__byte_perm(words[0], words[1], 0x5410), __byte_perm(words[2], words[3], 0x5410),
          __byte_perm(words[0], words[1], 0x7632), __byte_perm(words[2], words[3], 0x7632)};
}

/// The same as bytes in turn.
FOVEAL_DEVICE uint4 interleave_bytes(const uint32_t (&words)[4]) {
  const uint32_t halves[4] = {
      __byte_perm(words[0], words[1], 0x5140), __byte_perm(words[2], words[3], 0x5140),
      __byte_perm(words[0], words[1], 0x7362), __byte_perm(words[2], words[3], 0x7362)};
  const uint4 mixed = interleave_halves(halves);
  return {mixed.x, mixed.z, mixed.y, mixed.w};
}

FOVEAL_DEVICE float largest_finite(const Run& run, int row) {
  float largest = 0;
  FOVEAL_UNROLL
  for (int n = 0; n < Run::kPerRow; ++n) largest = fmaxf(largest, fabsf(run(row, n)));
  if (__any_sync(kWholeWarp, largest == kInfinity)) {
    largest = 0;
    FOVEAL_UNROLL
    for (int n = 0; n < Run::kPerRow; ++n) largest = Fp8Block::larger(largest, run(row, n));
  }
  return quad_max(largest);
}

/// Writes 16 bytes a lane at a time.
FOVEAL_DEVICE void store_fp8(const Run& run, int row, const Rows& out, Target to, int channel) {
  const Fp8Block block(largest_finite(run, row), 1);
  std::byte* codes = out.row(to.slot, to.head) + channel + first_column() * 8;
  FOVEAL_UNROLL
  for (int first = 0; first < kRunChannels; first += 64) {
    uint32_t words[4];
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = encode_four(block, run, row, first / 4 + i * 4);
    quad_transpose(words);
    if (to.exists) store(codes + first, interleave_halves(words));
  }
  if (!to.exists || first_column() != 0) return;
  store(out.scales.at(to.slot.outer, to.slot.token, to.head, channel / kRunChannels), block.scale);
}

/// Lane `i` of a quad gets the largest magnitude in block `first + i`.
FOVEAL_DEVICE float largest_of_own_block(const Run& run, int row, int first) {
  float largest[4] = {};
  FOVEAL_UNROLL
  for (int n = 0; n < 16; ++n)
    largest[n / 4] = Nvfp4Block::larger(largest[n / 4], run(row, first * 4 + n));
  const auto trade = [](float low, float high, int distance) {
    const bool upper = (lane_register() & distance) != 0;
    return Nvfp4Block::larger(upper ? high : low,
                              __shfl_xor_sync(kWholeWarp, upper ? low : high, distance));
  };
  const float first_two = trade(largest[0], largest[1], 1);
  return trade(first_two, trade(largest[2], largest[3], 1), 2);
}

FOVEAL_DEVICE Nvfp4Block block_of_lane(Nvfp4Block block, int lane_in_quad) {
  const uint64_t bits = __shfl_sync(kWholeWarp, same_bits<uint64_t>(block), lane_in_quad, 4);
  memcpy(static_cast<void*>(&block), &bits, sizeof(block));
  return block;
}

/// For a warp of each kernel that calls `store_nvfp4`, once it has nothing else to do.
FOVEAL_DEVICE void report_unusable_scale(const Rows& out, FaultCode* flag) {
  if (out.global_scale == nullptr) return;
  await_previous_kernel();
  if (is_unusable(out.divisor())) report({FaultKind::unusable_scale}, flag);
}

/// Each lane of a quad fits the scales of two blocks.
FOVEAL_DEVICE void store_nvfp4(const Run& run, int row, const Rows& out, Target to, int channel,
                               float global_scale) {
  constexpr int kSwizzledTileBytes = 512;
  uint32_t words[4];
  uint8_t scales[2];
  FOVEAL_UNROLL
  for (int first = 0; first < kRunChannels / kNvfp4Channels; first += 4) {
    const Nvfp4Block own(largest_of_own_block(run, row, first), global_scale);
    scales[first / 4] = own.scale;
    FOVEAL_UNROLL
    for (int i = first; i < first + 4; i += 2) {
      words[i / 2] =
          __byte_perm(encode_four(block_of_lane(own, i % 4), run, row, i * 4),
                      encode_four(block_of_lane(own, i % 4 + 1), run, row, i * 4 + 4), 0x5410);
    }
  }
  quad_transpose(words);
  if (!to.exists) return;
  store(out.row(to.slot, to.head) + channel / 2 + first_column() * 8, interleave_bytes(words));
  std::byte* at = out.scale_at(to.slot, to.head, channel / kNvfp4Channels + lane_register() % 4);
  store(at, scales[0]);
  store(at + (out.swizzled_columns == 0 ? 4 * out.scales.strides[3] : kSwizzledTileBytes),
        scales[1]);
}

}  // namespace foveal::cuda
