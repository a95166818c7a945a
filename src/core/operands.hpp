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
  visit_given("k_global_scale", call.k_global_scale);
  visit_given("v_global_scale", call.v_global_scale);
  visit_given("out_global_scale", call.out_global_scale);
  visit_given("qkv_bias's q", call.qkv_bias.q);
  visit_given("qkv_bias's k", call.qkv_bias.k);
  visit_given("qkv_bias's v", call.qkv_bias.v);
  if (call.out_rotary) {
    visit("out_rotary's cos", call.out_rotary->cos);
    visit("out_rotary's sin", call.out_rotary->sin);
  }
  if (!call.extra) return;
  visit("extra's k", call.extra->k.data);
  visit("extra's v", call.extra->v.data);
  visit("extra's indices", call.extra->indices);
  for (auto* cache : {&call.extra->k, &call.extra->v}) {
    visit_given("extra's scales", cache->scales);
    visit_given("extra's global scale", cache->global_scale);
  }
}

}  // namespace foveal
