// The operators that the library takes over: their inputs in ONNX's order, and how a node's
// attributes and inputs fill Foveal's description of it. Their `sizes` are for the runtime's own
// kernel, and are nothing for inputs that it cannot take either.
#pragma once

#include <algorithm>
#include <array>
#include <string>

#include "built_in.hpp"
#include "foveal/error.hpp"
#include "foveal/onnx_host.hpp"
#include "runtime.hpp"

namespace foveal::ort {

struct MultiHead {
  using Node = onnx::MultiHeadAttention;
  static constexpr const char* kName = "MultiHeadAttention";
  static constexpr auto kInputs = std::to_array<std::string_view>(
      {"query", "key", "value", "bias", "key_padding_mask", "attention_bias", "past_key",
       "past_value", "past_sequence_length", "cache_indirection"});
  static constexpr std::array kAttributes{"num_heads", "scale", "unidirectional",
                                          "mask_filter_value"};
  static constexpr Signature kBuiltIn{"com.microsoft", 1, "T", kAttributes};

  static Node define(const Definition& d) {
    Node node{.num_heads = d.integer("num_heads", 0),
              .scale = d.real("scale").value_or(0),
              .unidirectional = d.integer("unidirectional", 0) == 1,
              .last_query_sees_all_keys = true};
    node.mask_filter_value = d.real("mask_filter_value").value_or(node.mask_filter_value);
    return node;
  }

  static void bind(const Invocation& in, Node& node) {
    node.query = in.required("query");
    node.key = in.input("key");
    node.value = in.input("value");
    node.bias = in.input("bias");
    node.key_padding_mask = in.input("key_padding_mask");
    node.attention_bias = in.input("attention_bias");
    node.past_key = in.input("past_key");
    node.past_value = in.input("past_value");
    node.past_sequence_length = in.scalar("past_sequence_length");
    node.cache_indirection = in.input("cache_indirection");
  }

  static std::optional<Sizes> sizes(const Invocation& in, const Node& node) {
    const Tensor q = in.shape("query");
    const Tensor v = in.shape("value");
    const std::int64_t heads = node.num_heads;
    if (q.rank != 3 || v.rank < 3 || heads < 1) return {};
    const std::int64_t capacity = in.shape("past_key").shape[2];
    const std::int64_t past =
        in.has("past_key") ? in.scalar("past_sequence_length").value_or(capacity) : 0;
    const std::int64_t keys = past + v.shape[v.rank - 2];
    if (past < 0 || (in.has("past_key") && in.has("past_sequence_length") && keys > capacity))
      return {};
    return Sizes{q.shape[0],
                 q.shape[1],
                 keys,
                 std::max(keys, capacity),
                 heads,
                 heads,
                 q.shape[2] / heads,
                 v.rank == 4 ? v.shape[3] : v.shape[2] / heads};
  }
};

struct GroupQuery {
  using Node = onnx::GroupQueryAttention;
  static constexpr const char* kName = "GroupQueryAttention";
  static constexpr auto kInputs = std::to_array<std::string_view>(
      {"query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length",
       "cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink", "k_scale",
       "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"});
  static constexpr std::array kAttributes{"num_heads",
                                          "kv_num_heads",
                                          "scale",
                                          "softcap",
                                          "causal",
                                          "local_window_size",
                                          "sliding_window_cache",
                                          "do_rotary",
                                          "rotary_interleaved",
                                          "smooth_softmax",
                                          "qk_output",
                                          "k_quant_type",
                                          "v_quant_type",
                                          "kv_cache_bit_width",
                                          "qk_norm_epsilon",
                                          "q_norm_epsilon",
                                          "k_norm_epsilon"};
  static constexpr Signature kBuiltIn{"com.microsoft", 1, "T", kAttributes};

  static Node define(const Definition& d) {
    const float epsilon = d.real("qk_norm_epsilon").value_or(1e-6F);
    return {.num_heads = d.integer("num_heads", 0),
            .kv_num_heads = d.integer("kv_num_heads", 0),
            .scale = d.real("scale").value_or(0),
            .softcap = d.real("softcap").value_or(0),
            .causal = d.integer("causal", 1) != 0,
            .local_window_size = d.integer("local_window_size", -1),
            .do_rotary = d.integer("do_rotary", 0) == 1,
            .rotary_interleaved = d.integer("rotary_interleaved", 0) == 1,
            .smooth_softmax = d.integer("smooth_softmax", 0) == 1,
            .qk_output = d.integer("qk_output", 0),
            .sliding_window_cache = d.integer("sliding_window_cache", 0) == 1,
            .q_norm_epsilon = d.real("q_norm_epsilon").value_or(epsilon),
            .k_norm_epsilon = d.real("k_norm_epsilon").value_or(epsilon)};
  }

  static void bind(const Invocation& in, Node& node) {
    for (const std::string name : {"k_scale", "v_scale"}) {
      if (in.has(name)) throw Error(ErrorKind::unsupported, "the input " + name + " is not served");
    }
    node.query = in.required("query");
    node.key = in.input("key");
    node.value = in.input("value");
    node.past_key = in.input("past_key");
    node.past_value = in.input("past_value");
    node.seqlens_k = in.required("seqlens_k");
    node.total_sequence_length = in.scalar("total_sequence_length").value_or(0);
    node.cos_cache = in.input("cos_cache");
    node.sin_cache = in.input("sin_cache");
    node.position_ids = in.int64s("position_ids");
    node.attention_bias = in.input("attention_bias");
    node.head_sink = in.input("head_sink");
    node.query_seqlens = in.input("query_seqlens");
    node.q_norm_weight = in.input("q_norm_weight");
    node.k_norm_weight = in.input("k_norm_weight");
  }

  static std::optional<Sizes> sizes(const Invocation& in, const Node& node) {
    const Tensor q = in.shape("query");
    const Tensor past = in.shape("past_key");
    const std::int64_t total = in.scalar("total_sequence_length").value_or(0);
    if (q.rank != 3 || total < 1 || node.num_heads < 1 || node.kv_num_heads < 1) return {};
    const std::int64_t d =
        q.shape[2] / (node.num_heads + (in.has("key") ? 0 : 2 * node.kv_num_heads));
    const bool keeps_capacity = node.sliding_window_cache && past.rank == 4;
    return Sizes{.batch = q.shape[0],
                 .queries = q.shape[1],
                 .keys = total,
                 .capacity = keeps_capacity ? past.shape[2] : std::max(total, past.shape[2]),
                 .heads = node.num_heads,
                 .kv_heads = node.kv_num_heads,
                 .d = d,
                 .dv = d,
                 .channels_per_element = past.rank == 4 && past.shape[3] < d ? 2 : 1};
  }
};

template <int Opset>
struct Standard {
  using Node = onnx::Attention;
  static constexpr const char* kName = "Attention";
  static constexpr auto kInputs = std::to_array<std::string_view>(
      {"Q", "K", "V", "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen"});
  static constexpr std::array kAttributes{
      "q_num_heads",           "kv_num_heads",     "scale", "softcap", "is_causal",
      "qk_matmul_output_mode", "softmax_precision"};
  /// From opset 25 on the runtime has only the operator's function.
  static constexpr Signature kBuiltIn{"", Opset < 25 ? Opset : 0, "T1", kAttributes};

  static Node define(const Definition& d) {
    return {.q_num_heads = d.integer("q_num_heads", 0),
            .kv_num_heads = d.integer("kv_num_heads", 0),
            .scale = d.real("scale"),
            .softcap = d.real("softcap").value_or(0),
            .is_causal = d.integer("is_causal", 0) == 1,
            .left_window_size = d.integer("left_window_size", -1),
            .right_window_size = d.integer("right_window_size", -1),
            .qk_matmul_output_mode = d.integer("qk_matmul_output_mode", 0),
            .opset = Opset};
  }

  static void bind(Invocation& in, Node& node) {
    node.q = in.required("Q");
    node.k = in.required("K");
    node.v = in.required("V");
    node.attn_mask = in.mask("attn_mask");
    node.past_key = in.input("past_key");
    node.past_value = in.input("past_value");
    node.nonpad_kv_seqlen = in.int64s("nonpad_kv_seqlen");
  }

  /// The runtime's kernel makes those the lowest float, where ONNX defines -inf.
  static bool outputs_hidden_scores(const Invocation& in, const Node& node) {
    return node.qk_matmul_output_mode == 2 &&
           (node.is_causal || in.has("nonpad_kv_seqlen") ||
            in.element("attn_mask") == ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL);
  }

  static std::optional<Sizes> sizes(const Invocation& in, const Node& node) {
    const Tensor q = in.shape("Q");
    const Tensor v = in.shape("V");
    if (q.rank < 3 || v.rank != q.rank) return {};
    const auto mask = in.element("attn_mask");
    if (in.element("V") != in.element("Q") ||
        (mask && mask != ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL && mask != in.element("Q"))) {
      return {};
    }
    const std::int64_t keys = in.shape("past_key").shape[2] + v.shape[v.rank - 2];
    if (q.rank == 4) {
      return Sizes{q.shape[0], q.shape[2], keys,       keys, q.shape[1],
                   v.shape[1], q.shape[3], v.shape[3], true};
    }
    if (node.q_num_heads < 1 || node.kv_num_heads < 1) return {};
    return Sizes{q.shape[0],
                 q.shape[1],
                 keys,
                 keys,
                 node.q_num_heads,
                 node.kv_num_heads,
                 q.shape[2] / node.q_num_heads,
                 v.shape[2] / node.kv_num_heads};
  }
};

}  // namespace foveal::ort
