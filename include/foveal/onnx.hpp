// ONNX's com.microsoft.MultiHeadAttention, on every back end.
// docs/guide/onnx.md defines the fields.
#pragma once

#include <optional>
#include <string>

#include "foveal/context.hpp"
#include "foveal/tensor.hpp"

namespace foveal::onnx {

/// The operator's inputs and attributes, under their ONNX names.
struct MultiHeadAttention {
  /// [b, s, hidden]. Without `key` and `value`: [b, s, heads, 3 * head size].
  Tensor query{};
  /// [b, l, hidden] or [b, heads, l, head size]. Without `value`: [b, l, heads, 2 * head size].
  std::optional<Tensor> key{};
  std::optional<Tensor> value{};
  std::optional<Tensor> bias{};
  std::optional<Tensor> key_padding_mask{};
  std::optional<Tensor> attention_bias{};
  std::optional<Tensor> past_key{};
  std::optional<Tensor> past_value{};
  /// How many tokens of the past are in use. The present has its shape, and may be its memory.
  std::optional<std::int64_t> past_sequence_length{};
  /// Needs host arrays.
  std::optional<Tensor> cache_indirection{};

  std::int64_t num_heads = 0;
  /// Zero is 1 / sqrt(head size).
  double scale = 0;
  bool unidirectional = false;
  float mask_filter_value = -10000;

  /// As in `Call`.
  std::string backend{};
  std::string route{};

  /// Reads `unidirectional` as ONNX Runtime's CPU provider does, which leaves the last query
  /// unmasked. That matters with more new keys than queries, which then need host arrays.
  bool last_query_sees_all_keys = false;
};

struct Outputs {
  Tensor output{};
  std::optional<Tensor> present_key{};
  std::optional<Tensor> present_value{};
  /// The scores, for diagnosis. They take a pass of their own, and need host arrays.
  std::optional<Tensor> qk{};
};

/// The dtype, device and shape of all four outputs, row-major and with null data.
FOVEAL_API Outputs output_layouts(const MultiHeadAttention& node);

/// Computes the outputs that are given. On a GPU the work is queued, not awaited.
FOVEAL_API void run(const MultiHeadAttention& node, const Outputs& outputs,
                    const Context& context = {});

}  // namespace foveal::onnx
