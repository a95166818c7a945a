#include "flash_attention.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <foveal/attention.hpp>
#include <optional>

#include "bands.hpp"

namespace foveal::ggml {
namespace {

enum Source { kQ, kK, kV, kMask, kSinks, kSources };
/// The precision and the most keys in a row are hints that change no result.
enum Parameter { kScale, kMaxBias, kSoftcap, kPrecision, kMostKeys, kParameters };

constexpr int64_t kMaxHeadSize = 1024;

std::optional<DType> dtype_of(const ggml_tensor& tensor) {
  switch (tensor.type) {
    case GGML_TYPE_F32:
      return DType::f32;
    case GGML_TYPE_F16:
      return DType::f16;
    case GGML_TYPE_BF16:
      return DType::bf16;
    case GGML_TYPE_Q8_0:
      return DType::q8_0;
    case GGML_TYPE_Q4_0:
      return DType::q4_0;
    default:
      return std::nullopt;
  }
}

bool has_plain_rows(const ggml_tensor& tensor) {
  return dtype_of(tensor) && tensor.nb[0] == ggml_type_size(tensor.type) && tensor.ne[0] > 0 &&
         tensor.ne[0] <= kMaxHeadSize;
}

/// [sequences, tokens, heads, channels] of a tensor whose tokens are the axis `tokens`, 1 or 2.
Tensor view_of(const ggml_tensor& tensor, int tokens) {
  Tensor view{.data = tensor.data, .dtype = *dtype_of(tensor), .rank = 4};
  const size_t unit = ggml_is_quantized(tensor.type) ? 1 : ggml_type_size(tensor.type);
  const int axes[] = {3, tokens, 3 - tokens, 0};
  for (int axis = 0; axis < 4; ++axis) {
    view.shape[axis] = tensor.ne[axes[axis]];
    view.strides[axis] = axis == 3 ? 1 : static_cast<int64_t>(tensor.nb[axes[axis]] / unit);
  }
  return view;
}

Tensor slice(Tensor view, int axis, int64_t first, int64_t count) {
  const bool is_blocked = view.dtype == DType::q8_0 || view.dtype == DType::q4_0;
  const int64_t unit = is_blocked ? 1 : row_bytes(view.dtype, 1);
  view.data = static_cast<std::byte*>(view.data) + first * view.strides[axis] * unit;
  view.shape[axis] = count;
  return view;
}

float parameter(const ggml_tensor& node, Parameter index) {
  return std::bit_cast<float>(node.op_params[index]);
}

/// What each head multiplies the mask by, or a single 1 if all heads have the same bias. Under
/// ALiBi the mask holds the distances, and these are the slopes.
std::vector<float> mask_factors(const ggml_tensor& node) {
  const auto heads = static_cast<unsigned>(node.src[kQ]->ne[2]);
  const float max_bias = parameter(node, kMaxBias);
  std::vector<float> factors(max_bias > 0 || node.src[kMask]->ne[2] > 1 ? heads : 1, 1.0F);
  const unsigned whole = std::bit_floor(heads);
  for (unsigned head = 0; head < heads && max_bias > 0; ++head) {
    const float step = head < whole ? head + 1.0F : head - whole + 0.5F;
    factors[head] = std::exp2(-max_bias * step / static_cast<float>(whole));
  }
  return factors;
}

Call call_for(const Band& band, Call call) {
  const auto rows_of = [&](const Tensor& view) {
    return slice(slice(view, 0, band.sequence, 1), 1, band.first, band.queries);
  };
  call.q = rows_of(call.q);
  call.k = slice(call.k, 0, band.sequence, 1);
  call.v = slice(call.v, 0, band.sequence, 1);
  call.out = rows_of(*call.out);
  call.key_ranges = rows_of(*call.key_ranges);
  return call;
}

void attend_under_mask(const ggml_tensor& node, Call whole, MaskReader& masks,
                       ThreadPool& threads) {
  const ggml_tensor& q = *node.src[kQ];
  const ggml_tensor& k = *node.src[kK];
  masks.survey(*node.src[kMask], q, k, threads);
  whole.k.shape[1] = whole.v.shape[1] = masks.keys_in_use();
  whole.key_ranges = masks.ranges();
  const std::vector<float> factors = mask_factors(node);
  const std::vector<Band> bands = cut_into_bands(masks, q.ne[2] / k.ne[2], std::ssize(factors));
  if (bands.empty()) attention(whole, {.threads = &threads});
  for (const Band& band : bands) {
    Call call = call_for(band, whole);
    if (band.lists_keys) call.indices = masks.lists(band, threads);
    if (masks.needs_bias(band)) call.bias = masks.bias(band, factors, threads);
    attention(call, {.threads = &threads});
  }
}

}  // namespace

bool is_served(const ggml_tensor& node) {
  const auto is_unset = [](auto entry) { return !entry; };
  if (!std::ranges::all_of(std::span(node.src).subspan(kSources), is_unset) ||
      !std::ranges::all_of(std::span(node.op_params).subspan(kParameters), is_unset)) {
    return false;
  }
  const ggml_tensor& q = *node.src[kQ];
  const ggml_tensor& k = *node.src[kK];
  const ggml_tensor& v = *node.src[kV];
  const ggml_tensor* mask = node.src[kMask];
  return node.type == GGML_TYPE_F32 && q.type == GGML_TYPE_F32 && has_plain_rows(q) &&
         has_plain_rows(k) && has_plain_rows(v) && k.ne[2] == v.ne[2] && k.ne[3] == q.ne[3] &&
         v.ne[3] == q.ne[3] && (mask == nullptr || mask->type == GGML_TYPE_F16);
}

void compute(const ggml_tensor& node, MaskReader& masks, ThreadPool& threads) {
  Call call{.q = view_of(*node.src[kQ], 1),
            .k = view_of(*node.src[kK], 1),
            .v = view_of(*node.src[kV], 1),
            .out = view_of(node, 2),
            .scale = parameter(node, kScale)};
  if (const float softcap = parameter(node, kSoftcap); softcap != 0) {
    call.softcap = std::abs(softcap);
  }
  if (const ggml_tensor* sinks = node.src[kSinks]) {
    call.sinks = Tensor::contiguous(sinks->data, DType::f32, {sinks->ne[0]});
  }
  if (node.src[kMask] != nullptr) return attend_under_mask(node, call, masks, threads);
  attention(call, {.threads = &threads});
}

}  // namespace foveal::ggml
