// A cache's bytes in shared memory, as numbers in registers. The four lanes of a quad read one
// group of a row, 8 adjacent channels each. Quantized codes come as exact f16, without scale.
#pragma once

#include "cuda/sm80/arguments.hpp"
#include "cuda/sm80/instructions.cuh"

namespace foveal::cuda::sm80 {

/// Eight channels.
struct Codes {
  uint32_t pairs[4];
};

FOVEAL_DEVICE int lane_in_quad() { return lane_index() % 4; }

template <class T>
struct FloatReader {
  using Code = T;
  static constexpr bool kHasScales = false;

  FOVEAL_DEVICE Codes codes(const std::byte* row, int group) const {
    return same_bits<Codes>(load<uint4>(row + group * 64 + lane_in_quad() * 16));
  }
};

template <bool HasScales>
struct Fp8Reader {
  using Code = Half;
  static constexpr bool kHasScales = HasScales;
  int scales_offset;

  FOVEAL_DEVICE Codes codes(const std::byte* row, int group) const {
    const auto [low, high] = load<uint2>(row + group * kGroupChannels + lane_in_quad() * 8);
    Codes codes;
    fp8_to_f16(low, codes.pairs);
    fp8_to_f16(high, codes.pairs + 2);
    return codes;
  }
  FOVEAL_DEVICE float scale(const std::byte* row, int group) const {
    return load<float>(row + scales_offset + group * 4);
  }
};

/// q8_0 and q4_0.
template <int BlockBytes>
struct BlockReader {
  using Code = Half;
  static constexpr bool kHasScales = true;

  FOVEAL_DEVICE Codes codes(const std::byte* row, int group) const {
    constexpr bool kIsQ8 = BlockBytes == kQ8BlockBytes;
    // The codes of every other block start in the middle of a word.
    const int start = group * BlockBytes + 2;
    const std::byte* words = row + (start & ~3) + (kIsQ8 ? lane_in_quad() : lane_in_quad() % 2) * 8;
    uint32_t bytes[2] = {load<uint32_t>(words), load<uint32_t>(words + 4)};
    if (group % 2 == 0) {
      bytes[0] = __byte_perm(bytes[0], bytes[1], 0x5432);
      bytes[1] = __byte_perm(bytes[1], load<uint32_t>(words + 8), 0x5432);
    }
    Codes codes;
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = bytes[i / 2];
      const uint32_t raised =
          kIsQ8 ? word ^ 0x80808080U : word >> lane_in_quad() / 2 * 4 & 0x0F0F0F0FU;
      // A byte under 0x64 is the f16 of 1024 more than it.
      const uint32_t pair = __byte_perm(raised, 0x64, i % 2 == 0 ? 0x4140 : 0x4342);
      const __half2 zero = __float2half2_rn(kIsQ8 ? 1024 + 128 : 1024 + 8);
      codes.pairs[i] = same_bits<uint32_t>(__hsub2(same_bits<__half2>(pair), zero));
    }
    return codes;
  }
  FOVEAL_DEVICE float scale(const std::byte* row, int group) const {
    return __half2float(load<Half>(row + group * BlockBytes));
  }
};

/// Calls `use(reader)` for a quantized format.
template <class Use>
FOVEAL_DEVICE void with_reader(Format format, int scales_offset, Use use) {
  if (format == Format::fp8) {
    use(Fp8Reader<false>{});
  } else if (format == Format::scaled_fp8) {
    use(Fp8Reader<true>{scales_offset});
  } else if (format == Format::q8_0) {
    use(BlockReader<kQ8BlockBytes>{});
  } else {
    use(BlockReader<kQ4BlockBytes>{});
  }
}

/// The codes times their scale.
template <class Reader>
FOVEAL_DEVICE void read_numbers(const Reader& reader, const std::byte* row, int group,
                                float2 (&numbers)[4]) {
  const Codes codes = reader.codes(row, group);
  float scale = 1;
  if constexpr (Reader::kHasScales) scale = reader.scale(row, group);
  FOVEAL_UNROLL
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack<typename Reader::Code>(codes.pairs[i]);
    numbers[i] = {pair.x * scale, pair.y * scale};
  }
}

/// Zeroes what `read_numbers` has read past the end of a row.
FOVEAL_DEVICE void clear_padding(float2 (&numbers)[4], int group, int channels) {
  const int left = channels - group * kGroupChannels - lane_in_quad() * 8;
  FOVEAL_UNROLL
  for (int i = 0; i < 4; ++i)
    numbers[i] = {2 * i < left ? numbers[i].x : 0, 2 * i + 1 < left ? numbers[i].y : 0};
}

/// The codes times their scale, rounded to `T`. Without a scale they stay f16.
template <class T, class Reader>
FOVEAL_DEVICE Codes read_rounded(const Reader& reader, const std::byte* row, int group) {
  if constexpr (Reader::kHasScales) {
    float2 numbers[4];
    read_numbers(reader, row, group, numbers);
    Codes rounded;
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) rounded.pairs[i] = pack<T>(numbers[i].x, numbers[i].y);
    return rounded;
  } else {
    return reader.codes(row, group);
  }
}

}  // namespace foveal::cuda::sm80
