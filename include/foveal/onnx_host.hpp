// The ONNX operators that take host arrays only, as the library for ONNX Runtime calls them. Fields
// have their ONNX names, and the functions are those of foveal/onnx.hpp.
#pragma once

#include <span>
#include <vector>

#include "foveal/onnx.hpp"

namespace foveal::onnx {

/// com.microsoft.GroupQueryAttention.
struct GroupQueryAttention {
  Tensor query{};
  std::optional<Tensor> key{};
  std::optional<Tensor> value{};
  std::optional<Tensor> past_key{};
  std::optional<Tensor> past_value{};
  Tensor seqlens_k{};
  std::int64_t total_sequence_length = 0;
  std::optional<Tensor> cos_cache{};
  std::optional<Tensor> sin_cache{};
  /// Row-major, with a row for each sequence.
  std::optional<std::span<const std::int64_t>> position_ids{};
  std::optional<Tensor> attention_bias{};
  std::optional<Tensor> head_sink{};
  std::optional<Tensor> query_seqlens{};

  std::int64_t num_heads = 0;
  std::int64_t kv_num_heads = 0;
  double scale = 0;
  double softcap = 0;
  bool causal = true;
  std::int64_t local_window_size = -1;
  bool do_rotary = false;
  bool rotary_interleaved = false;
  bool smooth_softmax = false;
  std::int64_t qk_output = 0;
  /// The past and the present hold only each sequence's latest tokens, from row 0 on.
  bool sliding_window_cache = false;
  /// [head size], both or neither. Queries and new keys get an RMS norm before they are rotated.
  std::optional<Tensor> q_norm_weight{};
  std::optional<Tensor> k_norm_weight{};
  double q_norm_epsilon = 1e-6;
  double k_norm_epsilon = 1e-6;
};

/// The standard Attention, from opset 23 on.
struct Attention {
  Tensor q{};
  Tensor k{};
  Tensor v{};
  std::optional<Tensor> attn_mask{};
  std::optional<Tensor> past_key{};
  std::optional<Tensor> past_value{};
  std::optional<std::span<const std::int64_t>> nonpad_kv_seqlen{};

  std::int64_t q_num_heads = 0;
  std::int64_t kv_num_heads = 0;
  std::optional<double> scale{};
  double softcap = 0;
  bool is_causal = false;
  std::int64_t left_window_size = -1;
  std::int64_t right_window_size = -1;
  std::int64_t qk_matmul_output_mode = 0;
  /// In opset 23 a mask's last axis broadcasts. Later, a short one hides the keys beyond it.
  int opset = 24;
};

/// The weights of com.microsoft.Attention, which is `input` times those and then a
/// MultiHeadAttention. It keeps an f32 copy, in the order that the product reads it.
class FOVEAL_API Projection {
 public:
  explicit Projection(const Tensor& weights);
  Projection(const Projection&) = delete;

  [[nodiscard]] std::int64_t columns() const { return columns_; }
  /// Of the product with a row-major f32 [b, s, hidden]. Its rows have room beyond their columns.
  [[nodiscard]] Tensor layout(const Tensor& input) const;
  void apply(const Tensor& input, const Tensor& out, const Context& context) const;

 private:
  std::int64_t depth_;
  std::int64_t columns_;
  /// The columns of each of `strips_`, which lie in `memory_`.
  std::int64_t strip_;
  std::vector<float> memory_;
  float* strips_ = nullptr;
};

FOVEAL_API Outputs output_layouts(const GroupQueryAttention& node);
FOVEAL_API Outputs output_layouts(const Attention& node);
FOVEAL_API void run(const GroupQueryAttention& node, const Outputs& outputs,
                    const Context& context);
FOVEAL_API void run(const Attention& node, const Outputs& outputs, const Context& context);

}  // namespace foveal::onnx
