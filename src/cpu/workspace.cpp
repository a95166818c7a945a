#include "cpu/workspace.hpp"

#include <algorithm>

namespace foveal::cpu {
namespace {

/// Hands out consecutive cache lines, or only counts them if it has no memory.
class Arena {
 public:
  Arena(std::byte* memory, size_t offset) : memory_(memory), end_(offset) {}

  [[nodiscard]] size_t end() const { return end_; }

  template <class T>
  T* array(int64_t count) {
    const size_t begin = end_;
    end_ += round_up<size_t>(count * sizeof(T), kCacheLine);
    return memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + begin);
  }
  /// Rows are an odd number of lines apart, so that a column spreads over the cache's sets.
  Matrix matrix(int64_t rows, int columns) {
    const int stride = padded(columns) + kMaxLanes;
    return {array<float>(rows * stride), stride};
  }
  Partials partials(int64_t rows, int columns) {
    return {matrix(rows, columns), array<Mass>(rows)};
  }

 private:
  std::byte* memory_;
  size_t end_;
};

Scratch carve_scratch(const Problem& p, const Schedule& schedule, Arena& arena) {
  // Matrix units work on whole panels.
  const int rows = round_up(schedule.rows(), kMaxPanelRows);
  const int keys = schedule.tile_keys;
  const auto floats = [&](int numbers) { return padded(numbers) * schedule.halves / 2; };
  // A pipeline has two panels in flight.
  const int panels = 2 * kMaxPanelRows;
  const int64_t scores = int64_t{std::max(rows, panels)} * kScoreStride + kMaxLanes;
  return {.rows = arena.array<Row>(rows),
          .queries = arena.matrix(rows, floats(p.d)),
          .segment = arena.partials(rows, p.dv),
          .lane_sums = arena.array<float>(int64_t{rows} * kMaxLanes),
          .total = arena.partials(rows, p.dv),
          .scores = {arena.array<float>(scores), kScoreStride},
          .weights = arena.matrix(panels, floats(keys)),
          .staged = arena.matrix(kMaxLanes, std::max(floats(p.d), p.dv)),
          .values = arena.matrix(floats(keys), p.dv),
          .transposed_keys = arena.matrix(floats(p.d), keys)};
}

}  // namespace

Workspace::Workspace(const Problem& p, const Schedule& schedule, int workers, std::byte* memory)
    : job{&p, schedule, {}, nullptr}, memory_(memory) {
  Arena shared(memory, 0);
  if (p.q_offsets) first_blocks = shared.array<int>(p.batch + 1);
  if (schedule.splits > 1) {
    const int64_t units = schedule.most_units(p);
    job.splits = shared.partials(units * schedule.splits * schedule.rows(), p.dv);
    job.splits_done = shared.array<std::atomic<int>>(units);
  }
  Arena measure(nullptr, 0);
  carve_scratch(p, schedule, measure);
  shared_bytes_ = shared.end();
  worker_bytes_ = measure.end();
  bytes = shared_bytes_ + workers * worker_bytes_;
}

Scratch Workspace::scratch(int worker) const {
  Arena arena(memory_, shared_bytes_ + worker * worker_bytes_);
  return carve_scratch(*job.problem, job.schedule, arena);
}

}  // namespace foveal::cpu
