#include "onnx/kv_cache.hpp"

#include <algorithm>
#include <cstring>

#include "core/fail.hpp"

namespace foveal::onnx {
namespace {

Tensor rows_of(const Tensor& cache, int sequence, int64_t first, int64_t end) {
  return slice(slice(cache, 0, sequence, 1), 2, first, end - first);
}

/// Moves the `count` rows from `first` on to the start of each head.
void shift_down(const Tensor& cache, int sequence, int64_t first, int64_t count) {
  for (int64_t head = 0; first > 0 && count > 0 && head < cache.shape[1]; ++head) {
    const Tensor rows = slice(slice(cache, 0, sequence, 1), 1, head, 1);
    std::memmove(rows.data, slice(rows, 2, first, count).data,
                 count * row_bytes(cache.dtype, cache.shape[3]));
  }
}

}  // namespace

CacheStep::CacheStep(const GroupQueryAttention& node, const Operands& operands)
    : capacity_(operands.past_capacity()) {
  if (!node.sliding_window_cache) return;
  window_ = node.local_window_size;
  if (window_ < 1 || window_ > capacity_) {
    bad_value("local_window_size is {}, expected 1 to past_key's {} rows with sliding_window_cache",
              window_, capacity_);
  }
  if (operands.new_keys() == 0) {
    fail(ErrorKind::unsupported, "sliding_window_cache is not served without new keys");
  }
}

int CacheStep::first_held(int tokens) const {
  if (window_ == 0 || tokens <= capacity_) return 0;
  return static_cast<int>(round_up(tokens - capacity_, capacity_ - window_ + 1));
}

void CacheStep::add(int before, int after) {
  if (window_ == 0 && before > capacity_) {
    bad_value("seqlens_k[{}] needs {} past tokens, expected at most the {} of past_key",
              before_.size(), before, capacity_);
  }
  before_.push_back(before);
  after_.push_back(after);
  const int64_t first_seen = std::max<int64_t>(before - window_ + 1, 0);
  is_staged_ |= after > before && first_held(after) > first_seen;
  staged_capacity_ = std::max<int64_t>(staged_capacity_, after - first_held(before));
}

Tensor CacheStep::attended_columns(const Tensor& bias, int64_t keys) const {
  if (window_ == 0 || before_.empty() || bias.rank == 0 || bias.sizes().back() == 1) return bias;
  const int first = first_attended(0);
  for (int i = 1; i < std::ssize(before_); ++i) {
    if (first_attended(i) == first) continue;
    fail(ErrorKind::unsupported,
         "attention_bias is not served where sliding_window_cache has evicted unequal numbers");
  }
  return slice(bias, bias.rank - 1, first, keys);
}

KvCache::KvCache(Workbench& bench, const CacheStep& step, const std::optional<Tensor>& past,
                 const Tensor& present)
    : bench_(bench), step_(step), past_(past), present_(present), attended_(present) {
  const auto [batch, heads, capacity, d] = present.shape;
  if (step.window_ != 0 && (present.strides[3] != 1 || present.strides[2] != d)) {
    bad_value("sliding_window_cache is set with a strided present, expected a row-major one");
  }
  if (step.is_staged_) {
    attended_ = bench.scratch(present.dtype, {batch, heads, step.staged_capacity_, d});
  }
}

Tensor KvCache::attended(int64_t total) const {
  int first = step_.before_.empty() ? 0 : kMaxCount;
  for (int i = 0; i < std::ssize(step_.before_); ++i)
    first = std::min(first, step_.first_attended(i));
  return slice(swap_heads(attended_), 1, 0, std::min(total - first, attended_.shape[2]));
}

void KvCache::carry_over(int sequence) const {
  const int first = step_.first_attended(sequence);
  const int64_t dropped = first - step_.first_held(step_.before_[sequence]);
  const int64_t kept = step_.before_[sequence] - first;
  if (past_ && is_same_memory(attended_, *past_))
    return shift_down(attended_, sequence, dropped, kept);
  if (past_) {
    bench_.sum(rows_of(attended_, sequence, 0, kept),
               rows_of(*past_, sequence, dropped, dropped + kept));
  }
  bench_.sum(rows_of(attended_, sequence, step_.after_[sequence] - first, attended_.shape[2]), {});
}

void KvCache::finish() const {
  for (int i = 0; step_.is_staged_ && i < std::ssize(step_.after_); ++i) {
    const int64_t held = step_.after_[i] - step_.first_held(step_.after_[i]);
    const int64_t end = step_.after_[i] - step_.first_attended(i);
    bench_.sum(rows_of(present_, i, 0, held), rows_of(attended_, i, end - held, end));
    bench_.sum(rows_of(present_, i, held, present_.shape[2]), {});
  }
}

}  // namespace foveal::onnx
