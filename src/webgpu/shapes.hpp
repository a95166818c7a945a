// The tiles of the kernels. A variant's `tile` is an index into one of these tables, and among
// the tiles that suit a problem the first is the default.
#pragma once

#include <algorithm>
#include <array>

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
inline constexpr std::array<BlockShape, 8> kFlashShapes{{
    {128, 8, 64, 64, 1, 8, 64},
    {128, 8, 64, 64, 1, 4, 32},
    {64, 8, 32, 32, 1, 4, 32},
    {128, 8, 64, 64, 2, 8, 32},
    {128, 8, 64, 64, 2, 4, 16},
    {64, 8, 32, 32, 2, 4, 16},
    {256, 16, 64, 64, 2, 8, 16},
    {128, 16, 32, 64, 2, 4, 16},
}};

inline constexpr std::array<BlockShape, 5> kShortShapes{{
    {32, 4, 16, 16, 1, 4, 16},
    {64, 4, 32, 32, 1, 4, 32},
    {32, 4, 16, 16, 2, 4, 16},
    {64, 8, 32, 32, 1, 4, 32},
    {64, 8, 32, 32, 2, 4, 16},
}};

/// With its products, which pass through workgroup memory, it fits every device.
inline constexpr BlockShape kMatrixShape{64, 8, 16, 32, 1, 4, 16};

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
