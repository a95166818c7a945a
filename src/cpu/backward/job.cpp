#include "cpu/backward/job.hpp"

#include "core/arena.hpp"
#include "cpu/rules.hpp"

namespace foveal::cpu::backward {
namespace {

/// Rows are an odd number of lines apart, so that a column spreads over the cache's sets.
Stack take_stack(Arena& arena, int64_t count, int rows, int columns) {
  const int stride = padded(columns) + kMaxLanes;
  return {{arena.take<float>(count * rows * stride), stride}, rows};
}

Scratch carve_scratch(const Problem& p, int keys, Arena& arena) {
  const int panels = ceil_div(BlockShape(p).rows(), kPanelRows);
  const int rows = panels * kPanelRows;
  const int tiles = ceil_div(keys, kTileKeys);
  const auto matrix = [&](int height, int width) { return take_stack(arena, 1, height, width)[0]; };
  return {.rows = arena.take<Row>(rows),
          .queries = matrix(rows, p.d),
          .d_outs = matrix(rows, p.dv),
          .d_queries = matrix(rows, p.d),
          .transposed_queries = take_stack(arena, panels, padded(p.d), kPanelRows),
          .transposed_d_outs = take_stack(arena, panels, padded(p.dv), kPanelRows),
          .keys = matrix(kTileKeys, p.d),
          .transposed_keys = matrix(padded(p.d), kTileKeys),
          .transposed_values = matrix(padded(p.dv), kTileKeys),
          .staged = matrix(kMaxLanes, std::max(p.d, p.dv)),
          .scores = matrix(kPanelRows, kTileKeys),
          .d_scores = matrix(kPanelRows, kTileKeys),
          .cap_slopes = matrix(p.softcap != 0 ? kPanelRows : 0, kTileKeys),
          .d_keys = take_stack(arena, tiles, padded(p.d), kTileKeys),
          .d_values = take_stack(arena, tiles, padded(p.dv), kTileKeys)};
}

View<4> take_bias_sums(const BackwardProblem& p, Arena& arena) {
  if (!p.d_bias || (p.bias_shape[2] != 1 && p.bias_shape[3] != 1)) return p.d_bias;
  View<4> sums{.dtype = DType::f64, .present = true};
  int64_t bytes = sizeof(double);
  for (int axis = 3; axis >= 0; --axis) {
    sums.strides[axis] = p.bias_shape[axis] == 1 ? 0 : bytes;
    bytes *= p.bias_shape[axis];
  }
  sums.data = arena.take(bytes);
  return sums;
}

}  // namespace

BlockShape::BlockShape(const Problem& p) {
  // A block's five matrices share the level 2 cache with a tile's.
  const int channels = p.d + p.dv;
  const int most_rows = (channels <= 128 ? kMostPanels : channels <= 256 ? 2 : 1) * kPanelRows;
  members = even_block(p.group(), most_rows);
  queries = clamp(p.max_queries, 1, most_rows / members);
}

Workspace::Workspace(const BackwardProblem& p, int keys, int workers, std::byte* memory)
    : keys_(keys) {
  Arena shared(memory, kCacheLine);
  job = {&p, shared.take<RowTerms>(p.query_tokens() * p.heads), take_bias_sums(p, shared)};
  Arena measure(nullptr, kCacheLine);
  carve_scratch(p, keys, measure);
  workers_memory_ = shared.rest();
  worker_bytes_ = measure.used();
  bytes = shared.used() + workers * worker_bytes_;
}

Scratch Workspace::scratch(int worker) const {
  Arena arena(workers_memory_ + worker * worker_bytes_, kCacheLine);
  return carve_scratch(*job.problem, keys_, arena);
}

}  // namespace foveal::cpu::backward
