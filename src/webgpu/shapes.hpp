// The tiles of the kernels. A variant's `tile` is an index into one of these tables, and among
// the tiles that suit a problem the first is the default.
#pragma once

#include <algorithm>
#include <array>
#include <cstdlib>

#include "webgpu/pass.hpp"

namespace foveal::webgpu {

inline constexpr int kVectorBytes = 16;
inline constexpr int kRowBytes = 24;
inline constexpr int kSlotBytes = 8;
inline constexpr int kVoteBytes = 16;

/// The constants of wgsl/block.wgsl.
struct BlockShape {
  int threads;
  int lanes;
  int rows;
  int keys;
  /// Of each row of the output, in one thread.
  int octets;
  /// What is staged at a time: octets of the queries and keys, and keys of the values.
  int chunk;
  int value_keys;

  /// The output channels of one workgroup.
  [[nodiscard]] constexpr int width() const { return lanes * octets * kOctet; }

  [[nodiscard]] constexpr int workgroup_bytes() const {
    const int staged =
        std::max((rows + keys) * (2 * chunk + 1), rows * (keys / 4 + 1) + value_keys * width() / 4);
    const int exchanged = threads * ceil_div(rows * lanes / threads, 4);
    return kVectorBytes * (staged + exchanged) + kRowBytes * rows + kSlotBytes * keys + kVoteBytes;
  }
};

/// For each width, a tile for 48, 32 and 16 KiB of workgroup memory, but none of the widest
/// fits 16. They are the ones that ran fastest on an H100. The columns are `BlockShape`'s fields.
inline constexpr std::array<BlockShape, 9> kFlashShapes{{
    {128, 8, 64, 64, 1, 8, 64},
    {128, 8, 64, 64, 1, 4, 32},
    {64, 8, 32, 32, 1, 4, 32},
    {128, 8, 64, 64, 2, 8, 32},
    {128, 8, 64, 64, 2, 4, 16},
    {64, 8, 32, 32, 2, 4, 16},
    {256, 16, 64, 64, 2, 8, 16},
    {128, 16, 32, 64, 2, 4, 16},
    {128, 8, 64, 32, 2, 4, 16},
}};

/// It comes before the others of its width. Under Vulkan the workgroups on one of an H100's
/// multiprocessors have 48 KiB between them, which holds two of these.
inline constexpr int kPreferredFlashTile = 8;

inline constexpr std::array<BlockShape, 5> kShortShapes{{
    {32, 4, 16, 16, 1, 4, 16},
    {64, 4, 32, 32, 1, 4, 32},
    {32, 4, 16, 16, 2, 4, 16},
    {64, 8, 32, 32, 1, 4, 32},
    {64, 8, 32, 32, 2, 4, 16},
}};

/// The constants of wgsl/matrix_products.wgsl, whose groups have four lanes.
struct MatrixTile {
  static constexpr int kLanes = 4;

  /// The vectors that an octet of a factor takes: two for f32, and for two parts of f16.
  int vectors;
  int threads;
  int rows;
  int keys;
  /// The channels that are staged at a time, and those of a workgroup's output.
  int channels;
  /// The output's channels that pass through workgroup memory at a time.
  int columns;

  [[nodiscard]] constexpr int width() const { return channels; }

  // These count vectors.
  [[nodiscard]] constexpr int stride() const { return vectors * channels / kOctet + 1; }
  [[nodiscard]] constexpr int dot_stride() const { return keys / 4 + 1; }
  [[nodiscard]] constexpr int weight_stride() const {
    return std::max(vectors * keys / kOctet, columns / 4) + 1;
  }
  [[nodiscard]] constexpr int room() const {
    return std::max(
        {keys * stride() + rows * weight_stride(), rows * dot_stride(), rows * stride()});
  }

  [[nodiscard]] constexpr int workgroup_bytes() const {
    return kVectorBytes * room() + kRowBytes * rows + 2 * kSlotBytes * keys + 2 * kVoteBytes;
  }
};

/// For each width the fastest on an H100, and then those for less workgroup memory. The columns
/// are `MatrixTile`'s fields.
inline constexpr std::array<MatrixTile, 11> kMatrixTiles{{
    {1, 256, 64, 64, 64, 32},
    {1, 128, 64, 32, 64, 32},
    {1, 256, 128, 64, 128, 32},
    {1, 128, 64, 32, 128, 32},
    {1, 64, 32, 32, 128, 32},
    {1, 128, 32, 32, 256, 64},
    {2, 256, 64, 64, 64, 64},
    {2, 128, 64, 32, 64, 32},
    {2, 64, 32, 32, 64, 32},
    {2, 128, 64, 32, 128, 64},
    {2, 128, 32, 32, 128, 64},
}};

/// The numbers of the tiles that are `usable` and fit the device, of the narrowest width that
/// covers `channels`, or else of the widest.
template <class Tiles, class Usable>
std::vector<int> tiles_for(int channels, const Tiles& tiles, const Facts& facts, Usable usable) {
  const auto distance = [&](int number) {
    const int width = tiles[number].width();
    return std::pair(width < channels, std::abs(width - channels));
  };
  std::vector<int> numbers;
  for (int number = 0; number < std::ssize(tiles); ++number) {
    const auto& tile = tiles[number];
    if (!usable(tile) || tile.workgroup_bytes() > facts.workgroup_bytes) continue;
    if (tile.threads > facts.workgroup_threads) continue;
    if (!numbers.empty() && distance(number) < distance(numbers[0])) numbers.clear();
    if (numbers.empty() || distance(number) == distance(numbers[0])) numbers.push_back(number);
  }
  return numbers;
}

/// The constants of wgsl/decode.wgsl.
struct DecodeShape {
  int rows;
  int keys;
  /// The threads that share one key's channels.
  int key_threads;
  /// The values that a thread loads at a time.
  int batch;

  [[nodiscard]] constexpr int workgroup_bytes(int query_octets) const {
    const int room = std::max(3 * kThreads, rows / 4 * keys * key_threads);
    return kVectorBytes * (room + 2 * rows * query_octets + rows / 4 * keys) + kSlotBytes * keys +
           kRowBytes * rows;
  }
};

/// Eight threads to a key read a whole cache line of a 16-bit key at once.
inline constexpr std::array<DecodeShape, 4> kDecodeShapes{{
    {4, 64, 8, 4},
    {4, 64, 4, 4},
    {8, 64, 8, 4},
    {8, 64, 4, 4},
}};

/// The octets of a query that it has room for. Each is a kernel of its own. 72 is for 576 channels.
inline constexpr std::array kDecodeOctets{16, 32, 72, 128};

/// The rows of a workgroup in wgsl/narrow.wgsl. Its other threads divide the keys.
inline constexpr std::array kNarrowRows{32, 8, 1};

}  // namespace foveal::webgpu
