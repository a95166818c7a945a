// What the kernels keep in a call's workspace. The layout is the same for every instruction set.
#pragma once

#include <atomic>

#include "cpu/mask_map.hpp"
#include "cpu/task_feed.hpp"

namespace foveal::cpu {

inline constexpr int kCacheLine = 64;
/// The floats in the widest vector.
inline constexpr int kMaxLanes = 16;
/// The most rows that are scored against a tile at once.
inline constexpr int kMaxPanelRows = 32;

/// Kernels work on whole pairs of vectors, so channels are padded with zeros.
constexpr int padded(int channels) { return round_up(channels, 2 * kMaxLanes); }

/// A constant, so that one register addresses the scores of many rows.
inline constexpr int kScoreStride = kMaxTileKeys + kMaxLanes;

/// Row-major floats.
struct Matrix {
  float* data = nullptr;
  int64_t stride = 0;

  float* operator[](int64_t row) const { return data + row * stride; }
  [[nodiscard]] Matrix from(int64_t row, int column = 0) const {
    return {(*this)[row] + column, stride};
  }
};

/// The softmax's state for one row: `sum` adds up `exp(score - max)`. Under lazy rescaling `max`
/// can be a little below the largest score.
struct RowStats {
  float max = -kInfinity;
  float sum = 0;
};

/// Results over some keys, not yet divided by their row sums.
struct Partials {
  Matrix outs;
  RowStats* stats = nullptr;

  [[nodiscard]] Partials from(int64_t row) const { return {outs.from(row), stats + row}; }
};

struct Row {
  int query = 0;
  int head = 0;
  KeyRange visible;
  /// What the keys' bias adds to each of the row's scores, before the cap.
  float key_term = 0;
};

/// A row's cells in the current chunk.
struct RowCells {
  uint64_t shown;
  /// Those to which the mask, or the bias, need not be applied.
  uint64_t full_in_mask;
  uint64_t full_in_bias;
  bool skips_faint;
};

/// One worker's memory.
struct Scratch {
  TaskFeed* feed = nullptr;

  // For each row of the task.
  Row* rows = nullptr;
  RowCells* cells = nullptr;
  Matrix queries;
  Partials chunk;              ///< Over the current chunk.
  float* lane_sums = nullptr;  ///< A vector of the chunk's row sum, until its lanes are added up.
  Partials total;

  // For the current tile.
  Matrix scores;         ///< [row of the panel][key]. In decode all rows are one panel.
  Matrix probabilities;  ///< The same, where probabilities are not f32.
  Matrix staged;         ///< A vector's worth of rows on their way to another layout.
  Matrix values;         ///< [key][channel].
  Matrix transposed_keys;
};

/// What all workers of a call share.
struct Job {
  const Problem* problem = nullptr;
  Schedule schedule;
  /// With split-KV: [row block][split][row], and how many splits of each row block are done.
  Partials splits;
  std::atomic<int>* splits_done = nullptr;
  MaskMaps maps{};
};

struct Workspace {
  /// With null `memory` it only measures.
  Workspace(const Problem& p, const Schedule& schedule, int workers, std::byte* memory);

  [[nodiscard]] Scratch scratch(int worker) const;

  Job job;
  int* first_blocks = nullptr;
  size_t bytes = 0;

 private:
  std::byte* memory_;
  size_t shared_bytes_ = 0;
  size_t worker_bytes_ = 0;
};

}  // namespace foveal::cpu
