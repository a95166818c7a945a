// The shapes of the attention kernel, and how each divides threadgroup memory. The host sizes a
// dispatch by the same arithmetic.
#pragma once

#include "shader/kernels/arguments.h"

namespace kernels {

FOVEAL_CONSTANT int kMostThreads = 256;
/// The channels of the queries that are staged at a time.
FOVEAL_CONSTANT int kQueryChannels = 64;
/// The channels of a key under one scale, and the step in which unused channels are skipped.
FOVEAL_CONSTANT int kRun = 32;
/// The width of the shape for heads of any size, which streams queries and keys in pieces of
/// `kQueryChannels`.
FOVEAL_CONSTANT int kAnyWidth = 0;
FOVEAL_CONSTANT int kPlaceBytes = 16;

/// A row is followed by 16 unused bytes, so that a column lies in different banks.
constexpr int pitch_of(int elements, int bytes) { return elements * bytes + 16; }

/// Offsets are in bytes.
struct Layout {
  int keys;            ///< In a block.
  int key_channels;    ///< Staged at a time.
  int value_channels;  ///< In a slice of the output.
  int block_bytes;     ///< Of each of two tables of a block's keys, which start the memory.
  int factors_at;
  int rows_at;
  int keys_at;
  int values_at;
  int queries_at;
  int bytes;
};

/// `side` is that of the device's matrices. Only `bytes` depends on `rows`.
constexpr Layout layout_of(int side, bool transposes_values, int query_bytes, int bytes, int width,
                           int rows) {
  const bool streams = width == kAnyWidth;
  const int key_channels = streams ? kQueryChannels : width;
  // Large matrices of f32 operands leave the output fewer registers.
  const int value_channels = !streams ? width : side * bytes > 32 ? 128 : 256;
  const int fitting = (streams ? 16384 : 8192) / (value_channels * bytes);
  const int keys = fitting < side ? side : fitting > 32 ? 32 : fitting;

  const int block_bytes = keys * (2 * kPlaceBytes + 4);
  const int factors_at = 2 * block_bytes;
  const int rows_at = factors_at + key_channels / kRun * keys * 4;
  const int keys_at = rows_at + kMostThreads / 32 * side * kPlaceBytes;
  const int keys_end = keys_at + keys * pitch_of(key_channels, bytes);
  // Streamed queries are needed together with the keys, and the values replace both. Otherwise the
  // values are needed with the keys, and replace the queries once those are in registers.
  const int values_at = streams ? keys_at : keys_end;
  const int queries_at = streams ? keys_end : keys_at;
  const int values_end = values_at + (transposes_values ? value_channels * pitch_of(keys, bytes)
                                                        : keys * pitch_of(value_channels, bytes));
  const int queries_end = queries_at + rows * pitch_of(kQueryChannels, query_bytes);
  const int end = values_end > queries_end ? values_end : queries_end;
  return {keys,    key_channels, value_channels, block_bytes, factors_at,
          rows_at, keys_at,      values_at,      queries_at,  end};
}

}  // namespace kernels
