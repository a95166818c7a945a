// A warp's two products, over its own channels. Its queries stay in registers, and fp8 is widened
// on the way from shared memory to the tensor cores.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/sm90/fp8.cuh"
#include "cuda/sm90/stream/loader.cuh"

namespace foveal::cuda::sm90::stream {

/// A dot product takes its channels in any order. Here a lane has 32 adjacent bytes of each panel
/// of a key, and the same channels of its two queries.
template <class C>
class Queries {
 public:
  /// Only starts the loads.
  FOVEAL_DEVICE Queries(const Arguments& args, const Job& job, const Row (&rows)[2], int part) {
    const Problem& p = args.problem;
    const int lane = first_column() / 2;
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const std::byte* from =
          p.q.row(query_slot(p, args.schedule, job, rows[row].query), rows[row].head);
      FOVEAL_UNROLL
      for (int n = 0; n < kSteps / 2; ++n) {
        const int channel =
            part * kShape.channels +
            (kShape.is_fp8() ? lane * 32 + n * 8 : n / 2 * 64 + lane * 16 + n % 2 * 8);
        const bool exists = rows[row].exists && channel < p.d;
        const uint4 pairs = exists ? load<uint4>(from + 2 * channel) : uint4{};
        set(2 * n, row, {pairs.x, pairs.y});
        set(2 * n + 1, row, {pairs.z, pairs.w});
      }
      if constexpr (kShape.is_latent) {
        const int channel = kLatentChannels + part * kTailChannels + lane * 4;
        set(kSteps, row, rows[row].exists ? load<uint2>(from + 2 * channel) : uint2{});
      }
    }
  }

  /// For fp8 keys: rewrites bf16 as f16, with each row scaled to suit that range.
  FOVEAL_DEVICE void recast(float key_scale) {
    constexpr int kCodedSteps = kSteps + (kShape.tail_bytes() == kTailChannels ? 1 : 0);
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      factors_[row] = key_scale;
      if constexpr (std::is_same_v<T, BFloat>) {
        __nv_bfloat162 largest{};
        FOVEAL_UNROLL
        for (int i = row; i < 4 * kCodedSteps; i += 2)
          largest = __hmax2(largest, __habs2(same_bits<__nv_bfloat162>(pairs_[i])));
        const float scale = scale_for_f16(largest, factors_[row]);
        FOVEAL_UNROLL
        for (int i = row; i < 4 * kCodedSteps; i += 2) {
          const float2 pair = unpack<BFloat>(pairs_[i]);
          pairs_[i] = pack<Half>(pair.x * scale, pair.y * scale);
        }
      }
    }
  }

  /// Q K^T over this warp's channels, with the keys' scales.
  FOVEAL_DEVICE Fragment<C::kKeys> dots(const std::byte* stage) const {
    const uint32_t own_lane = lane_register();
    Fragment<C::kKeys> dots{};
    FOVEAL_UNROLL
    for (int n = 0; n < kShape.row_bytes() / 64; ++n) {
      const uint32_t own = piece_offset<C::kKeys>(own_lane / 4, own_lane % 4 * 2 + n % 2) +
                           n / 2 * C::kKeys * kPanelRowBytes;
      FOVEAL_UNROLL
      for (int key = 0; key < C::kKeys; key += 8) {
        const uint4 k = load<uint4>(stage + own + key * kPanelRowBytes);
        float* sum = dots.values + key / 2;
        if constexpr (kShape.is_fp8()) {
          const uint32_t words[] = {k.x, k.y, k.z, k.w};
          FOVEAL_UNROLL
          for (int i = 0; i < 4; ++i) add<Half>(sum, 4 * n + i, widen(words[i]));
        } else {
          add<T>(sum, 2 * n, {k.x, k.y});
          add<T>(sum, 2 * n + 1, {k.z, k.w});
        }
      }
    }
    FOVEAL_UNROLL
    for (int key = 0; key < C::kKeys; key += 8) {
      float* sum = dots.values + key / 2;
      const std::byte* tail = stage + kShape.tails_offset() + key * kShape.tail_bytes() +
                              own_lane * (kShape.tail_bytes() / 4);
      if (kShape.tail_bytes() == kTailChannels) add<Half>(sum, kSteps, widen(load<uint32_t>(tail)));
      if constexpr (kShape.is_fp8())
        scale(sum, stage + kShape.scales_offset() + 4 * key + own_lane % 4 * 8);
      if (kShape.tail_bytes() == 2 * kTailChannels) add<T>(sum, kSteps, load<uint2>(tail));
    }
    return dots;
  }

 private:
  using T = typename C::T;
  static constexpr Shape kShape = C::kShape;
  /// A step is 16 channels. The tail is one more.
  static constexpr int kSteps = kShape.channels / 16;

  FOVEAL_DEVICE void set(int step, int row, uint2 pairs) {
    pairs_[4 * step + row] = pairs.x;
    pairs_[4 * step + 2 + row] = pairs.y;
  }

  template <class Factor>
  FOVEAL_DEVICE void add(float* sum, int step, uint2 key) const {
    multiply_add<Factor>(sum, pairs_ + 4 * step, key.x, key.y);
  }

  FOVEAL_DEVICE void scale(float* sum, const std::byte* scales) const {
    const float2 own = kShape.has_scales() ? load<float2>(scales) : float2{1, 1};
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) sum[i] *= factors_[i / 2] * (i % 2 == 0 ? own.x : own.y);
  }

  uint32_t pairs_[4 * (kSteps + 1)];
  float factors_[2];
};

/// Two keys' e4m3 codes of two adjacent channels, as a pair of keys for each channel.
template <class C>
FOVEAL_DEVICE uint2 widen_values(uint32_t codes, float2 scales) {
  const uint2 pairs = widen(__byte_perm(codes, 0, 0x3120));
  if constexpr (!C::kShape.has_scales()) return pairs;
  const auto scaled = [&](uint32_t pair) {
    const float2 numbers = unpack<Half>(pair);
    return pack<typename C::T>(numbers.x * scales.x, numbers.y * scales.y);
  };
  return {scaled(pairs.x), scaled(pairs.y)};
}

/// O += P V. Of each 16 channels of fp8, the output's first 8 columns get the even ones.
template <class C>
FOVEAL_DEVICE void add_values(Fragment<C::kShape.channels>& output,
                              const Operand<typename C::Prob, C::kKeys>& probs,
                              const std::byte* stage) {
  constexpr Shape kShape = C::kShape;
  using Prob = typename C::Prob;
  const uint32_t lane = lane_register();
  const uint32_t values = shared_address(stage + kShape.values_offset());
  FOVEAL_UNROLL
  for (int key = 0; key < C::kKeys; key += 16) {
    const uint32_t* p = probs.pairs + key / 4;
    float2 scales[2] = {};
    FOVEAL_UNROLL
    for (int half = 0; kShape.has_scales() && half < 2; ++half) {
      const int own = C::kKeys + key + half * 8 + lane % 4 * 2;
      scales[half] = load<float2>(stage + kShape.scales_offset() + 4 * own);
    }
    FOVEAL_UNROLL
    for (int piece = 0; piece < kShape.row_bytes() / 16; piece += 2) {
      uint32_t v[4];
      load_transposed(v, values + (piece / 8 * C::kKeys + key) * kPanelRowBytes +
                             piece_offset<C::kKeys>(lane % 16, piece % 8 + lane / 16));
      FOVEAL_UNROLL
      for (int n = 0; n < 2; ++n) {
        if constexpr (kShape.is_fp8()) {
          const uint2 early = widen_values<C>(v[2 * n], scales[0]);
          const uint2 late = widen_values<C>(v[2 * n + 1], scales[1]);
          multiply_add<Prob>(output.values + (piece + n) * 8, p, early.x, late.x);
          multiply_add<Prob>(output.values + (piece + n) * 8 + 4, p, early.y, late.y);
        } else {
          multiply_add<Prob>(output.values + (piece + n) * 4, p, v[2 * n], v[2 * n + 1]);
        }
      }
    }
  }
}

}  // namespace foveal::cuda::sm90::stream
