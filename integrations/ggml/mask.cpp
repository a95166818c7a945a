#include "mask.hpp"

#include <algorithm>

namespace foveal::ggml {
namespace {

constexpr ggml_fp16_t kMinusInfinity = 0xFC00;
constexpr ggml_fp16_t kMagnitude = 0x7FFF;
/// The keys that are tested together, and that Foveal skips together.
constexpr int kRun = 32;

/// The bits in which any entry differs from `bits`. Without an early exit it is vectorized.
ggml_fp16_t differences(const ggml_fp16_t* entries, int count, ggml_fp16_t bits) {
  ggml_fp16_t any = 0;
  for (int i = 0; i < count; ++i) any |= entries[i] ^ bits;
  return any;
}

bool is_hidden(const ggml_fp16_t* entries, int count) {
  return differences(entries, count, kMinusInfinity) == 0;
}

/// The least [lo, hi) that holds all entries but -inf. It is [keys, keys) if there is none.
std::pair<int, int> shown_keys(const ggml_fp16_t* row, int keys) {
  int lo = 0;
  int hi = keys;
  while (hi - lo >= kRun && is_hidden(row + lo, kRun)) lo += kRun;
  while (lo < hi && row[lo] == kMinusInfinity) ++lo;
  while (hi - lo >= kRun && is_hidden(row + hi - kRun, kRun)) hi -= kRun;
  while (lo < hi && row[hi - 1] == kMinusInfinity) --hi;
  return {lo, hi};
}

Sight sight_of(const ggml_fp16_t* row, int keys) {
  const auto [lo, hi] = shown_keys(row, keys);
  int hidden = 0;
  ggml_fp16_t bits = 0;
  // Most rows are 0 throughout, which is quicker to see.
  if (differences(row + lo, hi - lo, 0) != 0) {
    for (int key = lo; key < hi; ++key) {
      hidden += row[key] == kMinusInfinity ? 1 : 0;
      bits |= row[key] == kMinusInfinity ? 0 : row[key];
    }
  }
  const int shown = hi - lo - hidden;
  return {.lo = lo,
          .hi = hi,
          .shown = shown,
          .most_shown = shown,
          .has_numbers = (bits & kMagnitude) != 0};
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

void Sight::join(const Sight& other) {
  if (other.shown == 0) return;
  lo = shown == 0 ? other.lo : std::min(lo, other.lo);
  hi = std::max(hi, other.hi);
  shown += other.shown;
  most_shown = std::max(most_shown, other.most_shown);
  has_holes |= other.has_holes;
  has_numbers |= other.has_numbers;
}

const ggml_fp16_t* MaskReader::row(int64_t sequence, int64_t head, int64_t query) const {
  const size_t offset = query * mask_->nb[1] + head % mask_->ne[2] * mask_->nb[2] +
                        sequence % mask_->ne[3] * mask_->nb[3];
  return static_cast<const ggml_fp16_t*>(mask_->data) + offset / sizeof(ggml_fp16_t);
}

std::span<const Sight> MaskReader::sights_of(const Band& band) const {
  return std::span(sights_).subspan(band.sequence * queries_ + band.first, band.queries);
}

void MaskReader::survey(const ggml_tensor& mask, const ggml_tensor& q, const ggml_tensor& k,
                        ThreadPool& threads) {
  mask_ = &mask;
  sequences_ = q.ne[3];
  queries_ = q.ne[1];
  sights_.resize(sequences_ * queries_);
  ranges_.resize(2 * sights_.size());
  const auto keys = static_cast<int>(k.ne[1]);
  for_each_row(threads, sequences_ * queries_, keys * mask.ne[2], [&](int64_t index) {
    Sight sight;
    for (int64_t head = 0; head < mask.ne[2]; ++head) {
      sight.join(sight_of(row(index / queries_, head, index % queries_), keys));
    }
    // The heads share one range, so a head with a shorter one has holes in it.
    sight.has_holes = sight.shown < sight.span() * mask.ne[2];
    sights_[index] = sight;
    ranges_[2 * index] = sight.lo;
    ranges_[2 * index + 1] = sight.hi;
  });
  keys_in_use_ = std::ranges::max(sights_, {}, &Sight::hi).hi;
}

Tensor MaskReader::ranges() const {
  return Tensor::contiguous(ranges_.data(), DType::i32, {sequences_, queries_, 2});
}

Sight MaskReader::sight(const Band& band) const {
  Sight all;
  for (const Sight& sight : sights_of(band)) all.join(sight);
  return all;
}

bool MaskReader::needs_bias(const Band& band) const {
  const Sight all = sight(band);
  return all.has_numbers || (all.has_holes && !band.lists_keys);
}

int64_t MaskReader::keys_of_a_pass(const Band& band) const {
  const Sight all = sight(band);
  const std::span sights = sights_of(band);
  int64_t keys = 0;
  for (int start = all.lo / kRun * kRun; start < all.hi; start += kRun) {
    const int lo = std::max(start, all.lo);
    const int hi = std::min(start + kRun, all.hi);
    for (int64_t i = 0; i < band.queries; ++i) {
      if (hi <= sights[i].lo || sights[i].hi <= lo) continue;
      if (is_hidden(row(band.sequence, 0, band.first + i) + lo, hi - lo)) continue;
      keys += hi - lo;
      break;
    }
  }
  return keys;
}

Tensor MaskReader::lists(const Band& band, ThreadPool& threads) {
  const int64_t length = sight(band).most_shown;
  lists_.resize(std::max<size_t>(lists_.size(), band.queries * length));
  for_each_row(threads, band.queries, keys_in_use_, [&](int64_t i) {
    const Sight sight = sights_of(band)[i];
    const ggml_fp16_t* entries = row(band.sequence, 0, band.first + i);
    int32_t* const list = lists_.data() + i * length;
    int64_t count = 0;
    for (int start = sight.lo; start < sight.hi; start += kRun) {
      const int end = std::min(start + kRun, sight.hi);
      if (is_hidden(entries + start, end - start)) continue;
      // The range's last key is visible, so no hidden one is written past the list's end.
      for (int key = start; key < end; ++key) {
        list[count] = key;
        count += entries[key] == kMinusInfinity ? 0 : 1;
      }
    }
    std::fill(list + count, list + length, -1);
  });
  return Tensor::contiguous(lists_.data(), DType::i32, {1, band.queries, length});
}

Tensor MaskReader::bias(const Band& band, std::span<const float> factors, ThreadPool& threads) {
  const auto planes = static_cast<int64_t>(factors.size());
  bias_.resize(std::max<size_t>(bias_.size(), planes * band.queries * keys_in_use_));
  for_each_row(threads, band.queries, planes * keys_in_use_, [&](int64_t i) {
    const int lo = sights_of(band)[i].lo;
    const int hi = sights_of(band)[i].hi;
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
