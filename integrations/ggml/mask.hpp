// ggml's additive f16 mask, [keys, queries, heads, sequences], as Foveal's options.
#pragma once

#include <ggml.h>

#include <foveal/context.hpp>
#include <foveal/tensor.hpp>
#include <span>
#include <vector>

namespace foveal::ggml {

/// Some queries of one sequence.
struct Band {
  int64_t sequence = 0;
  int64_t first = 0;
  int64_t queries = 0;
  /// Whether each gets a list of its keys, as suits keys that are few and scattered.
  bool lists_keys = false;
};

/// What the mask shows to some queries.
struct Sight {
  /// The least [lo, hi) that holds all their keys.
  int32_t lo = 0;
  int32_t hi = 0;
  /// The sum of their counts of keys, and the largest.
  int64_t shown = 0;
  int32_t most_shown = 0;
  /// Whether a query's range has hidden keys, and whether it has entries other than 0 and -inf.
  bool has_holes = false;
  bool has_numbers = false;

  [[nodiscard]] int32_t span() const { return hi - lo; }
  void join(const Sight& other);
};

/// Keeps its memory from one mask to the next.
class MaskReader {
 public:
  /// Finds what each query sees. `q` and `k` give the sizes.
  void survey(const ggml_tensor& mask, const ggml_tensor& q, const ggml_tensor& k,
              ThreadPool& threads);

  [[nodiscard]] int64_t sequences() const { return sequences_; }
  [[nodiscard]] int64_t queries() const { return queries_; }
  [[nodiscard]] bool is_same_for_heads() const { return mask_->ne[2] == 1; }
  /// The end of the last range. llama.cpp pads the keys.
  [[nodiscard]] int64_t keys_in_use() const { return keys_in_use_; }
  /// [sequences, queries, 2].
  [[nodiscard]] Tensor ranges() const;

  [[nodiscard]] Sight sight(const Band& band) const;
  /// Whether the band's ranges, or its lists, leave some of the mask unsaid.
  [[nodiscard]] bool needs_bias(const Band& band) const;
  /// How many keys the band would compute together: Foveal skips the runs that are hidden from all.
  [[nodiscard]] int64_t keys_of_a_pass(const Band& band) const;

  /// The band's visible keys, [1, queries, most shown], padded with -1.
  Tensor lists(const Band& band, ThreadPool& threads);
  /// The band's f32 bias, [1, planes, queries, keys in use]: a plane for each of `factors`, which
  /// multiply the mask. Only the entries within the ranges are written.
  Tensor bias(const Band& band, std::span<const float> factors, ThreadPool& threads);

 private:
  [[nodiscard]] const ggml_fp16_t* row(int64_t sequence, int64_t head, int64_t query) const;
  [[nodiscard]] std::span<const Sight> sights_of(const Band& band) const;

  const ggml_tensor* mask_ = nullptr;
  int64_t sequences_ = 0;
  int64_t queries_ = 0;
  int64_t keys_in_use_ = 0;
  std::vector<Sight> sights_;
  std::vector<int32_t> ranges_;
  std::vector<int32_t> lists_;
  std::vector<float> bias_;
};

}  // namespace foveal::ggml
