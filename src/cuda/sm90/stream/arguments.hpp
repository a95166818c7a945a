// What the host hands the streaming kernel, and the shapes that it is compiled for.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/schedule/schedule.hpp"
#include "cuda/tma/layout.hpp"

namespace foveal::cuda::sm90::stream {

/// The rows of one `mma.sync`, which is all that a warp computes.
inline constexpr int kRows = 16;
/// The most channels that one warp takes. Several warps share out a wider head.
inline constexpr int kPartChannels = 128;
/// A warp's share of MLA's 64 rotary channels.
inline constexpr int kTailChannels = 16;
inline constexpr int kMostWarps = 8;
inline constexpr int kPartialBytes = 32;

enum class Format {
  /// The type of the queries.
  narrow,
  /// With at most one scale for all the keys of a head, and one for its values.
  fp8,
  /// With scales for each token, or for each 128 of its channels.
  scaled_fp8,
  /// `scaled_fp8` whose rotary channels are bf16.
  ds_mla,
};

struct Shape {
  Format format;
  int channels = kPartChannels;
  /// MLA: the values are the first 512 channels of the keys, and a tail of rotary ones follows.
  bool is_latent = false;

  [[nodiscard]] constexpr bool is_fp8() const { return format != Format::narrow; }
  [[nodiscard]] constexpr bool has_scales() const { return is_fp8() && format != Format::fp8; }
  [[nodiscard]] constexpr int block_keys() const { return is_fp8() ? 32 : 16; }
  [[nodiscard]] constexpr int row_bytes() const { return is_fp8() ? channels : 2 * channels; }
  [[nodiscard]] constexpr int tail_bytes() const {
    return !is_latent ? 0 : kTailChannels * (is_fp8() && format != Format::ds_mla ? 1 : 2);
  }
  [[nodiscard]] constexpr int registers() const { return channels == kPartChannels ? 216 : 128; }

  // A stage of a warp's ring in shared memory holds a block's keys, and then these.
  [[nodiscard]] constexpr int values_offset() const {
    return is_latent ? 0 : block_keys() * row_bytes();
  }
  [[nodiscard]] constexpr int tails_offset() const {
    return values_offset() + block_keys() * row_bytes();
  }
  [[nodiscard]] constexpr int scales_offset() const {
    return tails_offset() + block_keys() * tail_bytes();
  }
  [[nodiscard]] constexpr int listed_offset() const {
    return scales_offset() + (has_scales() ? 2 * 4 * block_keys() : 0);
  }
  [[nodiscard]] constexpr int stage_bytes() const { return listed_offset() + kPanelRowBytes; }

  /// The ring's memory then takes the warp's results: its rows in f32, each with its statistics.
  [[nodiscard]] constexpr int result_pitch() const { return 4 * (channels + 8); }
  [[nodiscard]] constexpr int ring_bytes(int stages) const {
    return std::max(stages * stage_bytes(), kRows * result_pitch());
  }
  /// In a cluster a block gets every split of its share of the result, in pieces of 4 channels.
  [[nodiscard]] constexpr int inbox_bytes(int rows, int channel_parts) const {
    return rows * channel_parts * channels / 4 * kPartialBytes;
  }
  /// Two blocks of dot products, for the warps that hold the other channels.
  [[nodiscard]] constexpr int exchange_bytes() const { return 2 * 4 * kRows * block_keys(); }
};

inline constexpr std::array kShapes{
    Shape{Format::narrow, 64},
    Shape{Format::narrow},
    Shape{Format::fp8},
    Shape{Format::scaled_fp8},
    Shape{Format::narrow, kPartChannels, true},
    Shape{Format::fp8, kPartChannels, true},
    Shape{Format::scaled_fp8, kPartChannels, true},
    Shape{Format::ds_mla, kPartChannels, true},
};

/// A team of warps is one worker of the schedule. Its warps share out a head's channels, and a
/// tile's keys. A thread block has teams for adjacent key heads, which read a token together.
struct Teams {
  int channel_parts = 1;
  int key_parts = 1;
  int per_block = 1;
  /// Of each warp's ring: 2 or 3.
  int stages = 2;

  [[nodiscard]] FOVEAL_SHARED int warps_each() const { return channel_parts * key_parts; }
  [[nodiscard]] FOVEAL_SHARED int block_warps() const { return per_block * warps_each(); }
};

struct Arguments {
  /// The scales of fp8_ds_mla are spelled out, as if they were an array of their own.
  Problem problem;
  Schedule schedule;
  Teams teams;
  /// A key head's rows are numbered query by query, and cut into tiles wherever that falls. A query
  /// that lists its keys has tiles of its own, so its rows are rounded up.
  Divisor rows_per_query;
  int group;
  Divisor row_tiles;
  Divisor splits;
  Divisor page_size;
  bool general_scores;
  /// Whether the first blocks are asked for in L2 while the previous kernel still runs.
  bool prefetches;
  /// One tile has all of a key head's rows.
  bool reads_once;
  /// If a tile's splits are the blocks of a cluster, which join them: the logarithm of their count.
  int cluster_bits;

  [[nodiscard]] FOVEAL_SHARED int cluster() const { return 1 << cluster_bits; }
};

const void* find_kernel(int shape, DType dtype);

}  // namespace foveal::cuda::sm90::stream
