// The vector loops of the pass that maps a mask: see cpu/mask_map.hpp.
#pragma once

#include <span>

#include "cpu/kernels/formats.hpp"
#include "cpu/kernels/prefetch.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// The lowest bit of each word tells of the one cell at `entries`.
HWY_INLINE Cells sort_flags(const std::byte* entries) {
  constexpr int kWidth = std::min(kCellKeys, 4 * kLanes);
  const hn::FixedTag<uint8_t, kWidth> d;
  auto most = get_as<uint8_t, kWidth>(entries);
  auto least = most;
  for (int j = kWidth; j < kCellKeys; j += kWidth) {
    most = hn::Max(most, get_as<uint8_t, kWidth>(entries + j));
    least = hn::Min(least, get_as<uint8_t, kWidth>(entries + j));
  }
  const bool is_shown = !hn::AllTrue(d, most == hn::Zero(d));
  return {is_shown, is_shown, hn::AllFalse(d, least == hn::Zero(d))};
}

/// The same for a bias. A NaN fails each comparison, so it counts as strong.
template <DType T>
HWY_INLINE Cells sort_numbers(const std::byte* entries, Vec& top_faint) {
  const Floats d;
  auto hidden = hn::FirstN(d, kLanes);
  auto faint = hidden;
  auto zeros = hidden;
  FOVEAL_UNROLL
  for (int j = 0; j < kCellKeys; j += kLanes) {
    const Vec x = widen<T>(entries + offset_of<T>(j));
    const auto is_faint = x <= splat(kFaintBias);
    hidden = hn::And(hidden, x == splat(-kInfinity));
    faint = hn::And(faint, is_faint);
    zeros = hn::And(zeros, x == zero());
    top_faint = hn::Max(top_faint, hn::IfThenElse(is_faint, x, splat(-kInfinity)));
  }
  return {!hn::AllTrue(d, hidden), !hn::AllTrue(d, faint), hn::AllTrue(d, zeros)};
}

/// Whether a cell has the same bytes as the one before it, as most cells of a mask do.
template <int Bytes>
HWY_INLINE bool repeats(const std::byte* entries) {
  const auto change = [&](int at) {
    return bits_of(get_as<float>(entries + at)) ^ bits_of(get_as<float>(entries + at - Bytes));
  };
  auto changes = change(0);
  for (int at = 4 * kLanes; at < Bytes; at += 4 * kLanes) changes |= change(at);
  return hn::AllTrue(Ints(), changes == splat_int(0));
}

template <DType T>
HWY_INLINE float map_row_as(const std::byte* row, KeyRange keys, Cells* chunks) {
  constexpr int64_t kBytes = stride_bytes(T);
  // The hardware's prefetcher stops at the end of each page.
  constexpr int kBytesAhead = 2048;
  Vec top_faint = splat(-kInfinity);
  std::byte padded_cell[kCellKeys * kBytes];
  for (int key = keys.lo & -kCellKeys; key < keys.hi;) {
    Cells& chunk = chunks[key / kChunkKeys];
    const int end = std::min(keys.hi, (key & -kChunkKeys) + kChunkKeys);
    Cells found{0, 0, 0};
    Cells cell;
    const int first_key = key;
    for (int bit = key % kChunkKeys / kCellKeys; key < end; key += kCellKeys, ++bit) {
      const std::byte* entries = row + key * kBytes;
      for (int at = 0; at < kCellKeys * kBytes; at += kCacheLine) {
        prefetch_line_near(entries + kBytesAhead + at);
      }
      if (HWY_UNLIKELY(end - key < kCellKeys)) {
        for (int j = 0; j < kCellKeys; ++j) {
          memcpy(padded_cell + j * kBytes, entries + std::min(j, end - key - 1) * kBytes, kBytes);
        }
        entries = padded_cell;
      }
      if constexpr (is_float(T)) {
        if (key == first_key || entries == padded_cell || !repeats<kCellKeys * kBytes>(entries))
          cell = sort_numbers<T>(entries, top_faint);
      } else {
        cell = sort_flags(entries);
      }
      found.shown |= cell.shown << bit;
      found.strong |= cell.strong << bit;
      found.full |= cell.full << bit;
    }
    chunk = found;
  }
  return max_of(top_faint);
}

inline float map_row(const std::byte* row, DType dtype, KeyRange keys, Cells* chunks) {
  using enum DType;
  if (keys.empty()) return -kInfinity;
  if (dtype == f32) return map_row_as<f32>(row, keys, chunks);
  if (dtype == f16) return map_row_as<f16>(row, keys, chunks);
  if (dtype == bf16) return map_row_as<bf16>(row, keys, chunks);
  return map_row_as<boolean>(row, keys, chunks);
}

inline float largest_square(const Rows& rows, std::span<const Slot> slots, int heads,
                            int channels) {
  // The sum of each lane's largest is no less than any row's, and needs no step across lanes.
  Vec largest = zero();
  Vec total = zero();
  RowOfFloats x;
  const bool is_in_place = is_plain(rows, channels) && rows.dtype == DType::f32;
  const auto measure = [&](Slot slot, int head) HWY_ATTR {
    if (!is_in_place) read_row(rows, slot, head, channels, x);
    const std::byte* from = is_in_place ? rows.row(slot, head) : reinterpret_cast<std::byte*>(x);
    Vec squares = zero();
    for (int c = 0; c < channels; c += kLanes) {
      const Vec part = get_as<float>(from + c * sizeof(float));
      squares = hn::MulAdd(part, part, squares);
    }
    largest = hn::Max(largest, squares);
    total += squares;
  };
  if (std::abs(rows.head_stride) > std::abs(rows.token_stride)) {
    for (int head = 0; head < heads; ++head) {
      for (const Slot slot : slots) measure(slot, head);
    }
  } else {
    for (const Slot slot : slots) {
      for (int head = 0; head < heads; ++head) measure(slot, head);
    }
  }
  return hn::AllTrue(Floats(), hn::IsFinite(total)) ? sum_of(largest) : kInfinity;
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
