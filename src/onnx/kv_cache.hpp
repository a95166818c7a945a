// The cache of GroupQueryAttention over one step. With `sliding_window_cache` it holds only each
// sequence's latest tokens, and evicts `capacity - window + 1` of them whenever it is full.
#pragma once

#include "foveal/onnx_host.hpp"
#include "onnx/operands.hpp"

namespace foveal::onnx {

/// Which tokens each sequence has before, in and after a step.
class CacheStep {
 public:
  CacheStep(const GroupQueryAttention& node, const Operands& operands);

  /// The next sequence, which goes from `before` tokens to `after`.
  void add(int before, int after);

  /// The position of the first key that attention is given.
  [[nodiscard]] int first_attended(int sequence) const {
    return first_held(is_staged_ ? before_[sequence] : after_[sequence]);
  }
  /// The part of a bias, whose columns are positions, for the first `keys` of those.
  [[nodiscard]] Tensor attended_columns(const Tensor& bias, int64_t keys) const;

 private:
  friend class KvCache;

  /// The position of row 0, when a sequence has had that many tokens.
  [[nodiscard]] int first_held(int tokens) const;

  int64_t capacity_;
  /// Zero if nothing is evicted.
  int64_t window_ = 0;
  std::vector<int> before_;
  std::vector<int> after_;
  /// The step evicts keys that its own queries see, so attention reads a longer copy.
  bool is_staged_ = false;
  int64_t staged_capacity_ = 0;
};

/// The keys or the values, each [b, heads, capacity, head size]. It keeps references.
class KvCache {
 public:
  KvCache(Workbench& bench, const CacheStep& step, const std::optional<Tensor>& past,
          const Tensor& present);

  /// What attention reads, as [b, at most `total` keys, heads, head size].
  [[nodiscard]] Tensor attended(int64_t total) const;
  /// Brings a sequence's old tokens there. The caller adds the new ones.
  void carry_over(int sequence) const;
  /// Completes the present, once attention is done.
  void finish() const;

 private:
  const Workbench& bench_;
  const CacheStep& step_;
  const std::optional<Tensor>& past_;
  Tensor present_;
  Tensor attended_;
};

}  // namespace foveal::onnx
