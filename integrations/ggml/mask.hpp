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
};

/// Keeps its memory from one mask to the next.
class MaskReader {
 public:
  /// Finds each query's first and last visible key. `q` and `k` give the sizes.
  void survey(const ggml_tensor& mask, const ggml_tensor& q, const ggml_tensor& k,
              ThreadPool& threads);

  /// Whether the mask is 0 throughout each query's range, which then says it all.
  [[nodiscard]] bool is_ranges() const { return is_ranges_; }
  /// The end of the last range. llama.cpp pads the keys.
  [[nodiscard]] int64_t keys_in_use() const { return keys_in_use_; }
  /// [sequences, queries, 2].
  [[nodiscard]] Tensor ranges() const;

  /// The band's f32 bias, [1, planes, queries, keys in use]: a plane for each of `factors`, which
  /// multiply the mask. Only the entries within the ranges are written.
  Tensor bias(const Band& band, std::span<const float> factors, ThreadPool& threads);

 private:
  struct Range {
    int32_t lo;
    int32_t hi;
  };

  [[nodiscard]] const ggml_fp16_t* row(int64_t sequence, int64_t head, int64_t query) const;

  const ggml_tensor* mask_ = nullptr;
  int64_t sequences_ = 0;
  int64_t queries_ = 0;
  int64_t keys_in_use_ = 0;
  bool is_ranges_ = false;
  std::vector<Range> ranges_;
  std::vector<float> bias_;
};

}  // namespace foveal::ggml
