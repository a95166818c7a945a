// Rows of one head lie too far apart for the hardware to fetch ahead, so the kernels do.
#pragma once

#include "cpu/kernels/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Into the level 2 cache. In level 1 the rows to come would share their sets with those in use.
HWY_INLINE void prefetch_line([[maybe_unused]] const std::byte* at) {
#ifdef __GNUC__
  __builtin_prefetch(at, 0, 2);
#endif
}

HWY_INLINE void prefetch(const std::byte* from, int64_t bytes) {
  for (int64_t offset = 0; offset < bytes; offset += kCacheLine) prefetch_line(from + offset);
  // A row that does not start a line can end in one more.
  prefetch_line(from + bytes - 1);
}

/// Rows that will be needed soon. They are fetched a few at a time between blocks of arithmetic:
/// all at once they would fill the core's queue of misses, and stall it.
class Lookahead {
 public:
  void clear() { count_ = next_ = 0; }

  /// Rows beyond the capacity are left to the hardware.
  void add(const std::byte* row, int64_t bytes) {
    if (count_ < kCapacity) rows_[count_++] = {row, bytes};
  }

  /// The rows are due when `advance` has been told of this much work.
  void spread_over(int64_t work) {
    price_ = work / (count_ + 1);
    credit_ = price_;
  }

  HWY_INLINE void advance(int64_t work) {
    int64_t credit = credit_ + work;
    int next = next_;
    for (; next < count_ && credit >= price_; ++next, credit -= price_) {
      prefetch(rows_[next].data, rows_[next].bytes);
    }
    credit_ = credit;
    next_ = next;
  }

 private:
  static constexpr int kCapacity = 1024;
  struct Bytes {
    const std::byte* data;
    int64_t bytes;
  };

  int count_ = 0;
  int next_ = 0;
  int64_t price_ = 0;
  int64_t credit_ = 0;
  Bytes rows_[kCapacity];
};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
