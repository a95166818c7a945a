// An fp8 cache in the Hopper kernel. Producer warps prepare each block where it lies in shared
// memory: for 16-bit queries they widen it to f16, which is exact, and for fp8 queries they
// transpose the values. The scales go into the softmax's unit and the output.
#pragma once

#include "cuda/ptx/encoders.cuh"
#include "cuda/schedule/tiles.cuh"
#include "cuda/tma/shared_tile.cuh"

namespace foveal::cuda::sm90 {

/// The fp8 channels that fill one panel, and two once they are widened.
inline constexpr int kFp8Channels = 2 * kPanelChannels;

/// Four e4m3 as two pairs of f16.
FOVEAL_DEVICE uint2 widen(uint32_t codes) {
  uint2 pairs;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      " cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
  return pairs;
}

/// Four e4m3 times a scale, rounded to `T`.
template <class T>
FOVEAL_DEVICE uint2 widen_scaled(uint32_t codes, float scale) {
  const uint2 pairs = widen(codes);
  const float2 low = unpack<Half>(pairs.x);
  const float2 high = unpack<Half>(pairs.y);
  return {pack<T>(low.x * scale, low.y * scale), pack<T>(high.x * scale, high.y * scale)};
}

/// One warp widens the codes in a block's second panel into both.
template <int Keys>
FOVEAL_DEVICE void widen_block(SharedTile<Keys, kFp8Channels>& block) {
  // Eight lanes take the same piece of eight rows, which the swizzle spreads over all banks.
  const int own_row = lane_index() % 8;
  const int quarter = lane_index() / 8;
  const auto piece = [&](int panel, int first_row, int index) -> uint4& {
    return reinterpret_cast<uint4*>(block.panels[panel][first_row + own_row])[index ^ own_row];
  };
  FOVEAL_UNROLL
  for (int first = 0; first < Keys; first += 16) {
    const uint4 codes[2][2] = {{piece(1, first, quarter), piece(1, first, 4 + quarter)},
                               {piece(1, first + 8, quarter), piece(1, first + 8, 4 + quarter)}};
    __syncwarp();
    FOVEAL_UNROLL
    for (int n = 0; n < 4; ++n) {
      const uint4& from = codes[n / 2][n % 2];
      const uint2 wide[4] = {widen(from.x), widen(from.y), widen(from.z), widen(from.w)};
      piece(n % 2, first + n / 2 * 8, 2 * quarter) = {wide[0].x, wide[0].y, wide[1].x, wide[1].y};
      piece(n % 2, first + n / 2 * 8, 2 * quarter + 1) = {wide[2].x, wide[2].y, wide[3].x,
                                                          wide[3].y};
    }
  }
  fence_async_proxy();
  __syncwarp();
}

/// Probabilities in e4m3, as the left operand of a product. Of every 16 keys a lane holds two
/// pairs, which the instruction takes for four adjacent keys. `transpose_values` orders its keys to
/// match.
template <int Keys>
struct Fp8Probs {
  uint32_t codes[Keys / 8];

  FOVEAL_DEVICE void assign(const Fragment<Keys>& from) {
    FOVEAL_UNROLL
    for (int i = 0; i < Keys / 8; ++i) {
      const int row = i % 2;
      const int n = i / 2 * 4;
      codes[i] = pack_fp8(from(row, n), from(row, n + 1), from(row, n + 2), from(row, n + 3));
    }
  }
};

/// Two warps turn 128 keys of 128 channels into channels of keys, in squares of 16 by 16. Each
/// takes one colour of a chessboard, whose squares trade places among themselves.
FOVEAL_DEVICE void transpose_values(SharedTile<kFp8Channels, kPanelChannels>& block,
                                    uint32_t colour) {
  const uint32_t lane = lane_index();
  const auto offset = [](uint32_t square_row, uint32_t square_column, uint32_t row) {
    return (square_row * 16 + row) * kPanelRowBytes + (square_column ^ row % 8) * 16;
  };
  // A lane gets two channels. The upper lanes store their odd one first, which spreads each
  // matrix's rows over all banks.
  const uint32_t first_bytes = lane < 16 ? 0x6420 : 0x7531;
  const uint32_t channel = lane % 8 * 2 + (lane / 4 ^ lane / 8) % 2;
  // An instruction moves two squares that touch at a corner.
  const uint32_t from = shared_address(&block) + offset(lane / 16, lane / 16 ^ colour, lane % 16);
  const uint32_t to = shared_address(&block) + offset(lane / 16 ^ colour, lane / 16, channel);
  const auto moved = [&](uint32_t address, uint32_t rows, uint32_t columns) {
    return (address ^ offset(0, columns, 0)) + offset(rows, 0, 0);
  };
  const auto put = [&](const uint32_t(&w)[4], uint32_t rows, uint32_t columns) {
    store_matrices(
        moved(to, rows, columns),
        {__byte_perm(w[0], w[1], first_bytes), __byte_perm(w[0], w[1], first_bytes ^ 0x1111),
         __byte_perm(w[2], w[3], first_bytes), __byte_perm(w[2], w[3], first_bytes ^ 0x1111)});
  };
  FOVEAL_UNROLL
  for (uint32_t i = 0; i < 8; i += 2) {
    FOVEAL_UNROLL
    for (uint32_t j = 0; j <= i; j += 2) {
      uint32_t below[4];
      uint32_t above[4];
      load_transposed(below, moved(from, i, j));
      if (i != j) load_transposed(above, moved(from, j, i));
      put(below, j, i);
      if (i != j) put(above, i, j);
    }
  }
  fence_async_proxy();
  __syncwarp();
}

/// The power of two that suits a row of bf16 to f16's range, from the largest magnitudes in each
/// lane of its quad. Multiplies `factor` by what undoes it.
FOVEAL_DEVICE float scale_for_f16(const __nv_bfloat162& largest, float& factor) {
  constexpr int kHighestExponent = 14;
  const float2 both = unpack<BFloat>(same_bits<uint32_t>(largest));
  const int field =
      max(__float_as_int(quad_max(fmaxf(both.x, both.y))) >> 23, kHighestExponent + 1);
  factor *= __int_as_float((field - kHighestExponent) << 23);
  return __int_as_float((2 * 127 + kHighestExponent - field) << 23);
}

/// Rewrites a warp's bf16 queries as f16, each row scaled by a power of two to suit that range, and
/// multiplies `factors` by what undoes it.
template <int Channels>
FOVEAL_DEVICE void recast_queries(SharedTile<kSlabRows, Channels>& slab, int first_row,
                                  float (&factors)[2]) {
  uint32_t pairs[4];
  __nv_bfloat162 largest[2] = {};
  FOVEAL_UNROLL
  for (int channel = 0; channel < Channels; channel += 16) {
    load_matrices(pairs, slab.matrix_address(first_row, channel));
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i)
      largest[i % 2] = __hmax2(largest[i % 2], __habs2(same_bits<__nv_bfloat162>(pairs[i])));
  }
  float scales[2];
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    scales[row] = scale_for_f16(largest[row], factors[row]);
  }
  FOVEAL_UNROLL
  for (int channel = 0; channel < Channels; channel += 16) {
    load_matrices(pairs, slab.matrix_address(first_row, channel));
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float2 pair = unpack<BFloat>(pairs[i]);
      pairs[i] = pack<Half>(pair.x * scales[i % 2], pair.y * scales[i % 2]);
    }
    store_matrices(slab.matrix_address(first_row, channel), pairs);
  }
  fence_async_proxy();
}

/// The one scale of an fp8 row.
FOVEAL_DEVICE float row_scale(const Rows& rows, Slot slot, int head) {
  return rows.scales ? load<float>(rows.scales.at(slot.outer, slot.token, head, 0)) : 1;
}

/// The one scale of all a tile's keys, or of its values.
FOVEAL_DEVICE float cache_scale(const Problem& p, const Rows& rows, const Sequence& s,
                                int kv_head) {
  return row_scale(rows, {p.page_table || p.kv_offsets ? 0 : s.index, 0}, kv_head);
}

/// Splits the factor that turns a row's dot products into scores between the softmax, which takes a
/// positive one up to `largest` at no cost, and a multiplication, which leaves powers of two.
class DotScales {
 public:
  DotScales() = default;
  FOVEAL_DEVICE DotScales(const float (&factors)[2], bool softmax_takes_them, float largest) {
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const bool is_taken = factors[row] >= 0x1p-60F && factors[row] <= largest;
      units[row] = is_taken ? factors[row] : kLn2;
      rest_[row] = is_taken ? 1 : factors[row] * kLog2E;
      if (softmax_takes_them) continue;
      units[row] = 1;
      rest_[row] = factors[row];
    }
    has_rest_ = __any_sync(kWholeWarp, rest_[0] != 1 || rest_[1] != 1);
  }

  FOVEAL_DEVICE bool has_rest() const { return has_rest_; }

  template <int Keys>
  FOVEAL_DEVICE void apply_rest(Fragment<Keys>& scores) const {
    if (has_rest_) scores.for_each([&](int row, int, float& x) { x = __fmul_rn(x, rest_[row]); });
  }

  float units[2];

 private:
  float rest_[2];
  bool has_rest_;
};

}  // namespace foveal::cuda::sm90
