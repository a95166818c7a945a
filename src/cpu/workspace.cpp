#include "cpu/workspace.hpp"

#include <algorithm>

#include "core/arena.hpp"

namespace foveal::cpu {
namespace {

/// Rows are an odd number of lines apart, so that a column spreads over the cache's sets.
Matrix take_matrix(Arena& arena, int64_t rows, int columns) {
  const int stride = padded(columns) + kMaxLanes;
  return {arena.take<float>(rows * stride), stride};
}

Partials take_partials(Arena& arena, int64_t rows, int columns) {
  return {take_matrix(arena, rows, columns), arena.take<RowStats>(rows)};
}

Scratch carve_scratch(const Problem& p, const Schedule& schedule, Arena& arena) {
  // Matrix units work on whole panels.
  const int rows = round_up(schedule.rows(), kMaxPanelRows);
  const int keys = schedule.tile_keys;
  const auto floats = [&](int numbers) { return padded(numbers) * schedule.halves / 2; };
  // A pipeline has two panels in flight.
  const int panels = 2 * kMaxPanelRows;
  const int64_t scores = int64_t{std::max(rows, panels)} * kScoreStride + kMaxLanes;
  return {.rows = arena.take<Row>(rows),
          .cells = arena.take<RowCells>(rows),
          .queries = take_matrix(arena, rows, floats(p.d)),
          .chunk = take_partials(arena, rows, p.dv),
          .lane_sums = arena.take<float>(int64_t{rows} * kMaxLanes),
          .total = take_partials(arena, rows, p.dv),
          .scores = {arena.take<float>(scores), kScoreStride},
          .probabilities = take_matrix(arena, panels, floats(keys)),
          .staged = take_matrix(arena, kMaxLanes, std::max(floats(p.d), p.dv)),
          .values = take_matrix(arena, floats(keys), p.dv),
          .transposed_keys = take_matrix(arena, floats(p.d), keys)};
}

}  // namespace

Workspace::Workspace(const Problem& p, const Schedule& schedule, int workers, std::byte* memory)
    : job{&p, schedule, {}, nullptr}, memory_(memory) {
  Arena shared(memory, kCacheLine);
  if (p.q_offsets) first_blocks = shared.take<int>(p.batch + 1);
  if (schedule.splits > 1) {
    const int64_t row_blocks = schedule.most_row_blocks(p);
    job.splits = take_partials(shared, row_blocks * schedule.splits * schedule.rows(), p.dv);
    job.splits_done = shared.take<std::atomic<int>>(row_blocks);
  }
  job.maps = MaskMaps(p, shared);
  Arena measure(nullptr, kCacheLine);
  carve_scratch(p, schedule, measure);
  shared_bytes_ = shared.used();
  worker_bytes_ = measure.used();
  bytes = shared_bytes_ + workers * worker_bytes_;
}

Scratch Workspace::scratch(int worker) const {
  Arena arena(memory_ + shared_bytes_ + worker * worker_bytes_, kCacheLine);
  return carve_scratch(*job.problem, job.schedule, arena);
}

}  // namespace foveal::cpu
