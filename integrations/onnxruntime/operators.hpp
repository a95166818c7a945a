// The operators that the library takes over: their inputs in ONNX's order, and how a node's
// attributes and inputs fill Foveal's description of it.
#pragma once

#include <array>
#include <string>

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
};

struct GroupQuery {
  using Node = onnx::GroupQueryAttention;
  static constexpr const char* kName = "GroupQueryAttention";
  static constexpr auto kInputs = std::to_array<std::string_view>(
      {"query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length",
       "cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink", "k_scale",
       "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"});

  static Node define(const Definition& d) {
    if (d.integer("sliding_window_cache", 0) != 0) {
      throw Error(ErrorKind::unsupported, "the attribute sliding_window_cache is not served");
    }
    return {.num_heads = d.integer("num_heads", 0),
            .kv_num_heads = d.integer("kv_num_heads", 0),
            .scale = d.real("scale").value_or(0),
            .softcap = d.real("softcap").value_or(0),
            .causal = d.integer("causal", 1) != 0,
            .local_window_size = d.integer("local_window_size", -1),
            .do_rotary = d.integer("do_rotary", 0) == 1,
            .rotary_interleaved = d.integer("rotary_interleaved", 0) == 1,
            .smooth_softmax = d.integer("smooth_softmax", 0) == 1,
            .qk_output = d.integer("qk_output", 0)};
  }

  static void bind(const Invocation& in, Node& node) {
    for (const std::string name : {"k_scale", "v_scale", "q_norm_weight", "k_norm_weight"}) {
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
  }
};

template <int Opset>
struct Standard {
  using Node = onnx::Attention;
  static constexpr const char* kName = "Attention";
  static constexpr auto kInputs = std::to_array<std::string_view>(
      {"Q", "K", "V", "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen"});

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

  static void bind(const Invocation& in, Node& node) {
    node.q = in.required("Q");
    node.k = in.required("K");
    node.v = in.required("V");
    node.attn_mask = in.input("attn_mask");
    node.past_key = in.input("past_key");
    node.past_value = in.input("past_value");
    node.nonpad_kv_seqlen = in.int64s("nonpad_kv_seqlen");
  }
};

}  // namespace foveal::ort
