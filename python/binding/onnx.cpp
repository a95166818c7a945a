#include "onnx.hpp"

#include "foveal/onnx.hpp"
#include "options.hpp"

namespace foveal::python {
namespace {

onnx::MultiHeadAttention read_node(Arrays& arrays, const nb::dict& given) {
  const auto input = [&](const char* name, const char* dtypes = "query's dtype") {
    return arrays.view_given({name, dtypes}, given[name]);
  };
  const auto text = [&](const char* name) {
    return given[name].is_none() ? std::string() : to_text(name, given[name]);
  };
  onnx::MultiHeadAttention node{
      .query = arrays.view({"query"}, given["query"]),
      .key = input("key"),
      .value = input("value"),
      .bias = input("bias"),
      .key_padding_mask = input("key_padding_mask", "int32"),
      .attention_bias = input("attention_bias"),
      .past_key = input("past_key"),
      .past_value = input("past_value"),
      .cache_indirection = input("cache_indirection", "int32"),
      .num_heads = to_integer("num_heads", given["num_heads"]),
      .scale = to_real("scale", given["scale"]),
      .unidirectional = to_flag("unidirectional", given["unidirectional"]),
      .mask_filter_value =
          static_cast<float>(to_real("mask_filter_value", given["mask_filter_value"])),
      .backend = text("backend"),
      .route = text("route")};
  if (const nb::object length = given["past_sequence_length"]; !length.is_none()) {
    node.past_sequence_length = to_integer("past_sequence_length", length);
  }
  return node;
}

nb::object call_multi_head_attention(const nb::dict& given) {
  Arrays arrays;
  const onnx::MultiHeadAttention node = read_node(arrays, given);
  const onnx::Outputs layouts = output_layouts(node);
  std::vector<Result> results;
  const auto make = [&](const std::optional<Tensor>& layout) {
    return results.emplace_back(arrays.allocate(layout->dtype, layout->sizes())).tensor;
  };
  const bool returns_present = to_flag("return_present", given["return_present"]);
  const auto present = [&](const char* past,
                           const std::optional<Tensor>& layout) -> std::optional<Tensor> {
    // Such a past is a buffer, which is extended in place.
    if (node.past_sequence_length && node.past_key) {
      const Tensor buffer = arrays.view({past}, given[past], Arrays::Access::write);
      if (returns_present) results.push_back({given[past], buffer});
      return buffer;
    }
    return returns_present ? std::optional(make(layout)) : std::nullopt;
  };
  onnx::Outputs outputs{make(layouts.output), present("past_key", layouts.present_key),
                        present("past_value", layouts.present_value)};
  if (to_flag("return_qk", given["return_qk"])) outputs.qk = make(layouts.qk);
  arrays.run([&](const Context& context) { run(node, outputs, context); });

  nb::list finished;
  for (const Result& result : results) finished.append(arrays.finish(result));
  return results.size() == 1 ? nb::object(finished[0]) : nb::tuple(finished);
}

}  // namespace

void define_onnx(nb::module_& module) {
  module.def("multi_head_attention", call_multi_head_attention);
}

}  // namespace foveal::python
