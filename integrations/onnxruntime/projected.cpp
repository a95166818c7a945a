#include "projected.hpp"

#include <algorithm>

#include "operators.hpp"

namespace foveal::ort {
namespace {

using HiddenSizes = std::array<std::int64_t, 3>;

/// Nothing unless they share the weights' columns out in whole heads.
std::optional<HiddenSizes> hidden_sizes(const Projected::Node& node, std::int64_t columns) {
  HiddenSizes sizes{columns / 3, columns / 3, columns / 3};
  if (node.hidden_sizes.size() == sizes.size()) std::ranges::copy(node.hidden_sizes, sizes.begin());
  const std::int64_t heads = node.attention.num_heads;
  const auto fits = [&](std::int64_t size) {
    return size > 0 && size <= columns && size % heads == 0;
  };
  if (heads < 1 || !std::ranges::all_of(sizes, fits) || sizes[0] + sizes[1] + sizes[2] != columns) {
    return {};
  }
  return sizes;
}

/// `count` entries of an axis of f32.
Tensor part_of(Tensor t, int axis, std::int64_t first, std::int64_t count) {
  t.shape[axis] = count;
  if (t.elements() > 0) t.data = static_cast<float*>(t.data) + first * t.strides[axis];
  return t;
}

/// The keys, or else the values, of a past or a present whose first two axes are one.
Tensor half_of(const Tensor& both, int half) {
  return part_of(both, 0, half * both.shape[0] / 2, both.shape[0] / 2);
}

}  // namespace

Projected::Node Projected::define(const Definition& d) {
  Node node{.attention = MultiHead::define(d),
            .hidden_sizes = d.integers("qkv_hidden_sizes"),
            .projection = nullptr,
            .has_unserved_attribute =
                d.integer("do_rotary", 0) != 0 || d.integer("past_present_share_buffer", 0) != 0};
  if (const std::optional<Tensor> weights = d.constant_matrix(1)) {
    node.projection = std::make_shared<onnx::Projection>(*weights);
  }
  return node;
}

void Projected::attend(Invocation& in, const Node& node, bool has_present) {
  if (node.has_unserved_attribute) {
    throw Error(ErrorKind::unsupported, "do_rotary and past_present_share_buffer are not served");
  }
  const auto projection = node.projection
                              ? node.projection
                              : std::make_shared<onnx::Projection>(in.required("weights"));
  const std::optional<HiddenSizes> sizes = hidden_sizes(node, projection->columns());
  if (!sizes) {
    throw Error(ErrorKind::invalid_value,
                "weights has " + std::to_string(projection->columns()) +
                    " columns, expected the sum of three hidden sizes that num_heads divides");
  }
  const Tensor input = in.required("input");
  const Tensor products = in.scratch(projection->layout(input));
  const auto [of_q, of_k, of_v] = *sizes;
  onnx::MultiHeadAttention attention = node.attention;
  attention.query = part_of(products, 2, 0, of_q);
  attention.key = part_of(products, 2, of_q, of_k);
  attention.value = part_of(products, 2, of_q + of_k, of_v);
  attention.bias = in.input("bias");
  attention.key_padding_mask = in.input("mask_index");
  attention.attention_bias = in.input("attention_bias");
  if (const std::optional<Tensor> past = in.input("past")) {
    if (past->dtype != DType::f32 || past->shape[0] != 2 * input.shape[0] || !has_present) {
      throw Error(ErrorKind::invalid_value,
                  "past is not f32 [2, b, heads, p, head size] with a present");
    }
    attention.past_key = half_of(*past, 0);
    attention.past_value = half_of(*past, 1);
  }
  const onnx::Outputs layouts = output_layouts(attention);
  if (has_present && of_k != of_v) {
    throw Error(ErrorKind::invalid_value, "present is asked for, expected equal hidden sizes");
  }

  onnx::Outputs outputs{in.output(0, layouts.output)};
  if (has_present) {
    const auto [b, heads, keys, d] = layouts.present_key.value().shape;
    void* memory = in.output_memory(1, std::array<std::int64_t, 5>{2, b, heads, keys, d});
    const Tensor both = Tensor::contiguous(memory, DType::f32, {2 * b, heads, keys, d});
    outputs.present_key = half_of(both, 0);
    outputs.present_value = half_of(both, 1);
  }
  projection->apply(input, products, {.threads = &in});
  run(attention, outputs, {.threads = &in});
}

std::optional<Sizes> Projected::sizes(const Invocation& in, const Node& node) {
  const Tensor input = in.shape("input");
  const std::optional<HiddenSizes> hidden = hidden_sizes(node, in.shape("weights").shape[1]);
  if (input.rank != 3 || !hidden) return {};
  const std::int64_t heads = node.attention.num_heads;
  const std::int64_t keys = in.shape("past").shape[2] + input.shape[1];
  return Sizes{.batch = input.shape[0],
               .queries = input.shape[1],
               .keys = keys,
               .capacity = keys,
               .heads = heads,
               .kv_heads = heads,
               .d = (*hidden)[0] / heads,
               .dv = (*hidden)[2] / heads,
               .has_one_present = true};
}

}  // namespace foveal::ort
