// Software prefetch. The rows of one head lie too far apart for the hardware's prefetcher.
#pragma once

#include <utility>

#include "cpu/kernels/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Into the level 2 cache. In level 1 the rows to come would share their sets with those in use.
HWY_INLINE void prefetch_line(const std::byte* at) { __builtin_prefetch(at, 0, 2); }

/// Into the level 1 cache.
HWY_INLINE void prefetch_line_near(const std::byte* at) { __builtin_prefetch(at, 0, 3); }

HWY_INLINE void prefetch(const std::byte* from, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine) prefetch_line(from + offset);
  // A row that does not start a line can end in one more.
  prefetch_line(from + bytes - 1);
}

/// Rows that will be needed soon. They are fetched a few at a time between blocks of arithmetic:
/// all at once they would fill the core's queue of misses, and stall it.
class PrefetchQueue {
 public:
  void clear() { runs_ = next_ = rows_ = 0; }

  /// `count` rows, `stride` bytes apart. Those beyond the capacity are left to the hardware.
  void add(const std::byte* first, int bytes, int count = 1, int64_t stride = 0) {
    if (runs_ == kCapacity || count <= 0) return;
    queue_[runs_++] = {first, stride, count, bytes};
    rows_ += count;
  }

  /// Paces the prefetches so that the last is issued once `advance` has been told of this much
  /// work.
  void spread_over(int64_t work) {
    work_per_row_ = work / (rows_ + 1);
    credit_ = work_per_row_;
  }

  HWY_INLINE void advance(int64_t work) {
    int64_t credit = credit_ + work;
    while (next_ < runs_ && credit >= work_per_row_) {
      Run run = queue_[next_];
      for (; run.count > 0 && credit >= work_per_row_; --run.count, credit -= work_per_row_) {
        prefetch(std::exchange(run.first, run.first + run.stride), run.bytes);
      }
      queue_[next_] = run;
      next_ += run.count == 0 ? 1 : 0;
    }
    credit_ = credit;
  }

 private:
  static constexpr int kCapacity = 1024;
  struct Run {
    const std::byte* first;
    int64_t stride;
    int count;
    int bytes;
  };

  int runs_ = 0;
  int next_ = 0;
  int rows_ = 0;
  int64_t work_per_row_ = 0;
  int64_t credit_ = 0;
  Run queue_[kCapacity];
};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
