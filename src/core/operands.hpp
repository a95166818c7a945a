#pragma once

#include <string_view>
#include <variant>

#include "foveal/attention.hpp"

namespace foveal {

/// Calls `visit(name, tensor)` on each array that a `Call`, const or not, reads.
template <class AnyCall, class Visit>
void for_each_input(AnyCall& call, Visit visit) {
  visit("q", call.q);
  visit("k", call.k);
  visit("v", call.v);
  if (auto* q_start = std::get_if<Tensor>(&call.q_start)) visit("q_start", *q_start);
  const auto visit_given = [&](std::string_view name, auto& tensor) {
    if (tensor) visit(name, *tensor);
  };
  visit_given("q_scales", call.q_scales);
  visit_given("key_ranges", call.key_ranges);
  visit_given("mask", call.mask);
  visit_given("bias", call.bias);
  visit_given("alibi", call.alibi);
  visit_given("sinks", call.sinks);
  visit_given("kv_lengths", call.kv_lengths);
  visit_given("q_offsets", call.q_offsets);
  visit_given("kv_offsets", call.kv_offsets);
  visit_given("page_table", call.page_table);
  visit_given("indices", call.indices);
  visit_given("k_scales", call.k_scales);
  visit_given("v_scales", call.v_scales);
}

}  // namespace foveal
