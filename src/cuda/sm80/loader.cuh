// From global to shared memory. A warp moves up to 32 rows, and its lane `n` has looked up where
// row `n` is, so that a page table costs one round trip however small the pages are.
#pragma once

#include "cuda/sm80/formats.cuh"

namespace foveal::cuda::sm80 {

/// A row of q, k or v. One that does not exist becomes zeros, and nothing of it is read.
struct Place {
  Slot slot;
  int head = 0;
  bool exists = false;
};

/// Consecutive rows in shared memory.
struct Run {
  std::byte* first;
  int pitch;
  int rows;
};

FOVEAL_DEVICE const std::byte* row_of_lane(const std::byte* own_row, int lane) {
  return reinterpret_cast<const std::byte*>(
      __shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(own_row), lane));
}

/// Calls `move(to, from, piece)` on each piece of each row, eight lanes to a row. A lane works on
/// `Burst` rows at once.
template <int Burst, class Move>
FOVEAL_DEVICE void for_each_piece(const Run& run, const std::byte* own_row, int pieces, Move move) {
  constexpr int kLanesPerRow = 8;
  constexpr int kRows = kWarpSize / kLanesPerRow;
#pragma unroll 1
  for (int first = 0; first < run.rows; first += Burst * kRows) {
    const int row = first + lane_index() / kLanesPerRow;
    const std::byte* from[Burst];
    FOVEAL_UNROLL
    for (int n = 0; n < Burst; ++n) {
      from[n] = row_of_lane(own_row, row + n * kRows);
    }
    const int end = Burst > 1 || row < run.rows ? pieces : 0;
#pragma unroll 1
    for (int piece = lane_index() % kLanesPerRow; piece < end; piece += kLanesPerRow) {
      FOVEAL_UNROLL
      for (int n = 0; n < Burst; ++n)
        move(run.first + (row + n * kRows) * run.pitch, from[n], piece);
    }
  }
}

template <int Unit>
FOVEAL_DEVICE void copy_rows(const Run& run, const std::byte* own_row, int pieces, int64_t step) {
  const auto move = [&](std::byte* to, const std::byte* from, int piece) {
    if constexpr (Unit >= 4) {
      copy_async<Unit>(shared_address(to) + piece * Unit, from + piece * Unit, from == nullptr);
    } else {
      using Piece = std::conditional_t<Unit == 2, uint16_t, uint8_t>;
      store<Piece>(to + piece * Unit, from == nullptr ? 0 : load<Piece>(from + piece * step));
    }
  };
  if (Unit >= 4 && run.rows % 16 == 0) {
    for_each_piece<4>(run, own_row, pieces, move);
  } else {
    for_each_piece<1>(run, own_row, pieces, move);
  }
}

/// The rarer copies are called, not inlined, to keep the main loop short.
static __device__ __noinline__ void copy_small_pieces(Run run, const std::byte* own_row, int unit,
                                                      int pieces, int64_t step) {
  __builtin_assume(__isShared(run.first));
  if (unit == 8) return copy_rows<8>(run, own_row, pieces, step);
  if (unit == 4) return copy_rows<4>(run, own_row, pieces, step);
  if (unit == 2) return copy_rows<2>(run, own_row, pieces, step);
  copy_rows<1>(run, own_row, pieces, step);
}

/// Reads any format with any strides and scales, as f32.
static __device__ __noinline__ void convert_rows(Run run, const Rows& rows, const Source& source,
                                                 Place own) {
#pragma unroll 1
  for (int row = 0; row < run.rows; ++row) {
    const auto of_row = [&](int value) { return __shfl_sync(kWholeWarp, value, row); };
    const Place place{{of_row(own.slot.outer), of_row(own.slot.token)},
                      of_row(own.head),
                      of_row(own.exists) != 0};
#pragma unroll 1
    for (int channel = lane_index(); channel < source.channels; channel += kWarpSize) {
      store(run.first + row * run.pitch + channel * sizeof(float),
            place.exists ? rows.number(place.slot, place.head, source.first_channel + channel) : 0);
    }
  }
}

/// As `copy_rows` for `Count` rows of at most `Bytes`, without a loop. A last piece that would
/// leave most lanes idle is copied by the row's own lane.
template <int Unit, int Bytes, int Count>
FOVEAL_DEVICE void copy_fixed_rows(const Run& run, const std::byte* own_row, int pieces) {
  constexpr int kLanesPerRow = std::min(Bytes / Unit, 8);
  constexpr int kPasses = Bytes / Unit / kLanesPerRow;
  static_assert(Count <= kWarpSize);
  static_assert(Count * kLanesPerRow % kWarpSize == 0 && Bytes / Unit % kLanesPerRow <= 1);
  const int column = lane_index() % kLanesPerRow;
  const uint32_t to = shared_address(run.first);
  FOVEAL_UNROLL
  for (int first = 0; first < Count; first += kWarpSize / kLanesPerRow) {
    const int row = first + lane_index() / kLanesPerRow;
    const std::byte* from = row_of_lane(own_row, row);
    FOVEAL_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int piece = pass * kLanesPerRow + column;
      copy_async<Unit>(to + row * run.pitch + piece * Unit, from + piece * Unit,
                       from == nullptr || piece >= pieces);
    }
  }
  if (Bytes / Unit % kLanesPerRow != 0 && lane_index() < Count) {
    constexpr int kLast = Bytes - Unit;
    copy_async<Unit>(to + lane_index() * run.pitch + kLast, own_row + kLast, own_row == nullptr);
  }
}

FOVEAL_DEVICE const std::byte* address_of(const Rows& rows, const Source& source, Place own) {
  return own.exists ? rows.row(own.slot, own.head) + source.first_byte : nullptr;
}

/// Starts to bring rows of any layout in.
template <bool MayConvert>
FOVEAL_DEVICE void fetch_rows(const Run& run, const Rows& rows, const Source& source, Place own) {
  if (source.unit == 16) {
    copy_rows<16>(run, address_of(rows, source, own), source.pieces, 16);
  } else if (MayConvert && source.unit == 0) {
    convert_rows(run, rows, source, own);
  } else {
    copy_small_pieces(run, address_of(rows, source, own), source.unit, source.pieces, source.step);
  }
}

/// Starts to bring the scales of `scaled_fp8` rows in.
FOVEAL_DEVICE void fetch_scales(const Run& run, const Rows& rows, const Source& source, Place own) {
  const uint32_t to = shared_address(run.first + lane_index() * run.pitch) + source.scales_offset;
  const std::byte* scales = rows.scales.at(own.slot.outer, own.slot.token, own.head, 0);
  const int groups = lane_index() < run.rows ? source.groups() : 0;
#pragma unroll 1
  for (int group = 0; group < groups; ++group) {
    const int block =
        source.channels_per_scale.quotient(source.first_channel + group * kGroupChannels);
    copy_async<4>(to + group * 4, scales + block * rows.scales.strides[3], !own.exists);
  }
}

/// Turns rows that have arrived in a narrower format into f32, in place. A quad takes a row from
/// its end to its start, so nothing is overwritten before it is read.
static __device__ __noinline__ void widen_rows(Run run, Format format, int channels,
                                               int scales_offset) {
  __builtin_assume(__isShared(run.first));
  const int groups = ceil_div(channels, kGroupChannels);
  const auto widen = [&](auto reader) {
#pragma unroll 1
    for (int first = 0; first < run.rows; first += kWarpSize / 4) {
      const int index = first + lane_index() / 4;
      std::byte* row = run.first + min(index, run.rows - 1) * run.pitch;
#pragma unroll 1
      for (int group = groups - 1; group >= 0; --group) {
        float2 numbers[4];
        read_numbers(reader, row, group, numbers);
        clear_padding(numbers, group, channels);
        __syncwarp();
        if (index >= run.rows) continue;
        auto* to = reinterpret_cast<float4*>(row) + group * 8 + lane_in_quad() * 2;
        to[0] = {numbers[0].x, numbers[0].y, numbers[1].x, numbers[1].y};
        to[1] = {numbers[2].x, numbers[2].y, numbers[3].x, numbers[3].y};
      }
    }
  };
  if (format == Format::f16) return widen(FloatReader<Half>{});
  if (format == Format::bf16) return widen(FloatReader<BFloat>{});
  with_reader(format, scales_offset, widen);
}

}  // namespace foveal::cuda::sm80
