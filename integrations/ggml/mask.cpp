#include "mask.hpp"

#include <algorithm>
#include <atomic>

namespace foveal::ggml {
namespace {

constexpr ggml_fp16_t kMinusInfinity = 0xFC00;
constexpr ggml_fp16_t kMagnitude = 0x7FFF;

/// The bits in which any entry differs from `bits`. Without an early exit it is vectorized.
ggml_fp16_t differences(const ggml_fp16_t* entries, int count, ggml_fp16_t bits) {
  ggml_fp16_t any = 0;
  for (int i = 0; i < count; ++i) any |= entries[i] ^ bits;
  return any;
}

/// The least [lo, hi) that holds all entries but -inf. It is [keys, keys) if there is none.
std::pair<int, int> shown_keys(const ggml_fp16_t* row, int keys) {
  constexpr int kRun = 32;
  int lo = 0;
  int hi = keys;
  while (hi - lo >= kRun && differences(row + lo, kRun, kMinusInfinity) == 0) lo += kRun;
  while (lo < hi && row[lo] == kMinusInfinity) ++lo;
  while (hi - lo >= kRun && differences(row + hi - kRun, kRun, kMinusInfinity) == 0) hi -= kRun;
  while (lo < hi && row[hi - 1] == kMinusInfinity) --hi;
  return {lo, hi};
}

/// Calls `work(row)` for each row, on as many threads as their entries are worth.
template <class Work>
void for_each_row(ThreadPool& threads, int64_t rows, int64_t entries_per_row, const Work& work) {
  constexpr int64_t kEntriesPerWorker = 1 << 16;
  const auto workers = static_cast<int>(
      std::clamp<int64_t>(rows * entries_per_row / kEntriesPerWorker, 1, threads.size()));
  const auto share = [&](int worker) {
    for (int64_t row = rows * worker / workers; row < rows * (worker + 1) / workers; ++row) {
      work(row);
    }
  };
  workers > 1 ? threads.run(workers, share) : share(0);
}

}  // namespace

const ggml_fp16_t* MaskReader::row(int64_t sequence, int64_t head, int64_t query) const {
  const size_t offset = query * mask_->nb[1] + head % mask_->ne[2] * mask_->nb[2] +
                        sequence % mask_->ne[3] * mask_->nb[3];
  return static_cast<const ggml_fp16_t*>(mask_->data) + offset / sizeof(ggml_fp16_t);
}

void MaskReader::survey(const ggml_tensor& mask, const ggml_tensor& q, const ggml_tensor& k,
                        ThreadPool& threads) {
  mask_ = &mask;
  sequences_ = q.ne[3];
  queries_ = q.ne[1];
  ranges_.resize(sequences_ * queries_);
  const auto keys = static_cast<int>(k.ne[1]);
  std::atomic<bool> is_ranges = true;
  for_each_row(threads, sequences_ * queries_, keys * mask.ne[2], [&](int64_t index) {
    const auto row_of = [&](int64_t head) { return row(index / queries_, head, index % queries_); };
    Range range{keys, 0};
    for (int64_t head = 0; head < mask.ne[2]; ++head) {
      const auto [lo, hi] = shown_keys(row_of(head), keys);
      if (lo < hi) range = {std::min(range.lo, lo), std::max(range.hi, hi)};
    }
    range.lo = std::min(range.lo, range.hi);
    ranges_[index] = range;
    for (int64_t head = 0; head < mask.ne[2] && is_ranges; ++head) {
      const ggml_fp16_t bits = differences(row_of(head) + range.lo, range.hi - range.lo, 0);
      if ((bits & kMagnitude) != 0) is_ranges = false;
    }
  });
  is_ranges_ = is_ranges;
  keys_in_use_ = std::ranges::max(ranges_, {}, &Range::hi).hi;
}

Tensor MaskReader::ranges() const {
  return Tensor::contiguous(ranges_.data(), DType::i32, {sequences_, queries_, 2});
}

Tensor MaskReader::bias(const Band& band, std::span<const float> factors, ThreadPool& threads) {
  const auto planes = static_cast<int64_t>(factors.size());
  bias_.resize(std::max<size_t>(bias_.size(), planes * band.queries * keys_in_use_));
  for_each_row(threads, band.queries, planes * keys_in_use_, [&](int64_t i) {
    const auto [lo, hi] = ranges_[band.sequence * queries_ + band.first + i];
    const auto plane = [&](int64_t head) {
      return bias_.data() + (head * band.queries + i) * keys_in_use_;
    };
    // Heads that share a row of the mask share its conversion, so the first of them comes last.
    for (int64_t head = 0; head < mask_->ne[2]; ++head) {
      ggml_fp16_to_fp32_row(row(band.sequence, head, band.first + i) + lo, plane(head) + lo,
                            hi - lo);
    }
    for (int64_t head = planes - 1; head >= 0; --head) {
      const float* from = plane(head % mask_->ne[2]);
      std::transform(from + lo, from + hi, plane(head) + lo,
                     [factor = factors[head]](float entry) { return factor * entry; });
    }
  });
  return Tensor::contiguous(bias_.data(), DType::f32, {1, planes, band.queries, keys_in_use_});
}

}  // namespace foveal::ggml
