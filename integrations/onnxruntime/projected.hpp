// com.microsoft.Attention, which is a projection of its input and then a MultiHeadAttention.
#pragma once

#include <array>
#include <memory>

#include "built_in.hpp"
#include "foveal/onnx_host.hpp"

namespace foveal::ort {

struct Projected {
  struct Node {
    /// Only its attributes are set.
    onnx::MultiHeadAttention attention;
    /// Of q, k and v. Empty if they are equal.
    std::vector<std::int64_t> hidden_sizes;
    /// Null unless the weights are constant.
    std::shared_ptr<const onnx::Projection> projection;
    bool has_unserved_attribute = false;
  };

  static constexpr const char* kName = "Attention";
  static constexpr auto kInputs = std::to_array<std::string_view>(
      {"input", "weights", "bias", "mask_index", "past", "attention_bias", "past_sequence_length"});
  static constexpr std::array kAttributes{
      "num_heads",        "scale",     "unidirectional",       "mask_filter_value",
      "qkv_hidden_sizes", "do_rotary", "rotary_embedding_dim", "past_present_share_buffer"};
  static constexpr Signature kBuiltIn{"com.microsoft", 1, "T", kAttributes};

  static Node define(const Definition& d);
  static void attend(Invocation& in, const Node& node, bool has_present);
  static std::optional<Sizes> sizes(const Invocation& in, const Node& node);
};

}  // namespace foveal::ort
