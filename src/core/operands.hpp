#pragma once

#include <string_view>
#include <type_traits>
#include <variant>

#include "foveal/attention.hpp"

namespace foveal {

/// Calls `visit(name, tensor)` on each array that a `Call`, const or not, reads.
template <class AnyCall, class Visit>
void for_each_input(AnyCall& call, Visit visit) {
  const auto visit_given = [&](std::string_view name, auto& tensor) {
    if (tensor) visit(name, *tensor);
  };
  const auto visit_arrays = [&]<class AnyField>(const Option& option, AnyField& field) {
    using Field = std::remove_const_t<AnyField>;
    if constexpr (std::is_same_v<Field, std::optional<Tensor>>) {
      visit_given(option.name, field);
    } else if constexpr (std::is_same_v<Field, decltype(Call::q_start)>) {
      if (auto* positions = std::get_if<Tensor>(&field)) visit(option.name, *positions);
    } else if constexpr (std::is_same_v<Field, QkvBias>) {
      visit_given("qkv_bias's q", field.q);
      visit_given("qkv_bias's k", field.k);
      visit_given("qkv_bias's v", field.v);
    } else if constexpr (std::is_same_v<Field, std::optional<OutRotary>>) {
      if (!field) return;
      visit("out_rotary's cos", field->cos);
      visit("out_rotary's sin", field->sin);
    } else if constexpr (std::is_same_v<Field, std::optional<BlockMask>>) {
      if (!field) return;
      visit("block_mask's blocks", field->blocks);
      visit_given("block_mask's bits", field->bits);
    } else if constexpr (std::is_same_v<Field, std::optional<Segment>>) {
      if (!field) return;
      visit("extra's k", field->k.data);
      visit("extra's v", field->v.data);
      visit("extra's indices", field->indices);
      for (auto* cache : {&field->k, &field->v}) {
        visit_given("extra's scales", cache->scales);
        visit_given("extra's global scale", cache->global_scale);
      }
    } else {
      static_assert(sizeof(Field) < sizeof(Tensor), "a new kind of option may hold arrays");
    }
  };
  visit("q", call.q);
  visit("k", call.k);
  visit("v", call.v);
  for_each_option(visit_arrays, call);
}

/// Calls `visit(tensor)` on each array that it writes.
template <class AnyCall, class Visit>
void for_each_output(AnyCall& call, Visit visit) {
  for (auto* output : {&call.out, &call.lse, &call.out_scales}) {
    if (*output) visit(**output);
  }
}

}  // namespace foveal
