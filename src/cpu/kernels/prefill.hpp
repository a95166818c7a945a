// The products for many rows. Each tile becomes f32 once, its keys transposed, so that both
// products are plain register-blocked ones whatever the cache's format and layout.
#pragma once

#include "cpu/kernels/attend.hpp"
#include "cpu/kernels/matmul.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Dequantizes one head of some of a tile's columns into consecutive rows of `to`.
inline void read_columns(const Rows& cache, int channels, const KeyTile& tile, int head,
                         KeyRange columns, Matrix to) {
  // Rows of one head are too far apart for the hardware to fetch ahead.
  constexpr int kAhead = 6;
  const int64_t bytes = row_bytes(cache.dtype, channels);
  for (int j = columns.lo; j < columns.hi; ++j) {
    if (j + kAhead < tile.filled.hi) prefetch(cache.row(tile.slots[j + kAhead], head), bytes);
    read_row(cache, tile.slots[j], head, channels, to[j - columns.lo]);
  }
}

class PrefillEngine {
 public:
  static constexpr int kRows = kPanelRows;

  PrefillEngine(const Job& job, const Task& task, const Scratch& scratch)
      : p_(*job.problem), scratch_(scratch) {
    read_queries(p_, task, scratch);
  }

  void load(const KeyTile& tile, int head, const KeyTile& /*next*/, int /*next_head*/) {
    const KeyRange vectors = whole_vectors(tile.filled);
    for (int j = vectors.lo; j < vectors.hi; j += kLanes) {
      const KeyRange columns = overlap(tile.filled, {j, j + kLanes});
      if (columns.size() < kLanes) {
        for (int i = 0; i < kLanes; ++i) clear_vectors(scratch_.keys[i], p_.d);
      }
      read_columns(p_.k, p_.d, tile, head, columns, scratch_.keys.from(columns.lo - j));
      transpose(scratch_.keys, p_.d, scratch_.transposed_keys.from(0, j));
    }
    read_columns(p_.v, p_.dv, tile, head, tile.filled, scratch_.values.from(tile.filled.lo));
  }

  void score(Span rows, KeyRange columns) {
    const KeyRange vectors = whole_vectors(columns);
    multiply({.a = scratch_.queries.from(rows.first),
              .b = scratch_.transposed_keys.from(0, vectors.lo),
              .c = scratch_.scores.from(0, vectors.lo),
              .depth = p_.d},
             rows.count, vectors.size());
  }

  void accumulate(Span rows, KeyRange columns) {
    multiply({.a = scratch_.scores.from(0, columns.lo),
              .b = scratch_.values.from(columns.lo),
              .c = scratch_.segment.outs.from(rows.first),
              .depth = columns.size(),
              .accumulate = true},
             rows.count, p_.dv);
  }

 private:
  const Problem& p_;
  const Scratch& scratch_;
};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
