#include "foveal/tensor.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "core/fail.hpp"
#include "core/problem.hpp"
#include "foveal/cache.hpp"

namespace foveal {
namespace {

template <class Enum, size_t N>
std::string_view name_from(const std::array<const char*, N>& names, Enum value) {
  const auto index = static_cast<size_t>(value);
  return index < N ? names[index] : "unknown";
}

}  // namespace

Tensor Tensor::contiguous(const void* data, DType dtype, std::span<const int64_t> shape,
                          Device device) {
  if (shape.size() > kMaxRank) {
    bad_value("a tensor has {} axes, expected at most {}", shape.size(), kMaxRank);
  }
  Tensor t{const_cast<void*>(data), dtype, device, static_cast<int>(shape.size())};
  std::ranges::copy(shape, t.shape.begin());
  uint64_t stride = 1;  // Unsigned, so that an absurd shape reaches validation.
  for (int axis = t.rank - 1; axis >= 0; --axis) {
    t.strides[axis] = static_cast<int64_t>(stride);
    stride *= axis == t.rank - 1 && is_packed(dtype) ? row_bytes(dtype, shape[axis]) : shape[axis];
  }
  return t;
}

int64_t Tensor::elements() const {
  return std::accumulate(shape.begin(), shape.begin() + rank, int64_t{1}, std::multiplies<>());
}

int64_t row_bytes(DType dtype, int64_t channels) {
  if (dtype == DType::nvfp4) return channels / 2;
  if (dtype == DType::fp8_bf16) return channels + kMixedChannels;
  if (dtype == DType::fp8_ds_mla) return channels + kDsMlaRowBytes - kDsMlaChannels;
  if (!is_blocked(dtype)) return channels * stride_bytes(dtype);
  return channels / kBlockChannels * (dtype == DType::q8_0 ? kQ8BlockBytes : kQ4BlockBytes);
}

Tensor scales_layout(const Tensor& data, ScaleOrder order) {
  using enum DType;
  if (data.dtype != fp8 && !has_scale_bytes(data.dtype)) {
    fail(ErrorKind::invalid_type, "data has dtype {}, expected fp8, nvfp4 or fp8_bf16",
         name(data.dtype));
  }
  if (data.rank < 1 || data.rank > Tensor::kMaxRank) {
    bad_value("data has {} axes, expected 1 to {}", data.rank, Tensor::kMaxRank);
  }
  const int width = data.dtype == fp8 ? kFp8OutputChannels : block_channels(data.dtype);
  const int unscaled = data.dtype == fp8_bf16 ? 1 : 0;
  std::array shape = data.shape;
  int64_t& blocks = shape[data.rank - 1];
  if (blocks % width != 0 || blocks / width <= unscaled) {
    bad_value("the head size is {}, expected a multiple of {} from {} on for {}", blocks, width,
              (1 + unscaled) * width, name(data.dtype));
  }
  blocks = blocks / width - unscaled;
  if (order == ScaleOrder::plain) {
    const DType dtype = data.dtype == fp8 ? f32 : (data.dtype == nvfp4 ? fp8 : e8m0);
    return Tensor::contiguous(nullptr, dtype, std::span(shape.data(), data.rank), data.device);
  }
  if (data.dtype != nvfp4 || data.rank < 3) {
    bad_value(
        "swizzled scales are asked of {} with {} axes, expected nvfp4 [..., tokens, heads, d]",
        name(data.dtype), data.rank);
  }
  const double rows =
      static_cast<double>(shape[0]) * static_cast<double>(data.rank == 4 ? shape[1] : 1);
  const double columns = static_cast<double>(shape[data.rank - 2]) * static_cast<double>(blocks);
  const double bytes = std::ceil(rows / 128) * std::ceil(columns / 4) * 512;
  if (bytes < 0 || bytes > kMaxCount) {
    bad_value("swizzled scales would take {} bytes, expected at most {}", bytes, kMaxCount);
  }
  return Tensor::contiguous(nullptr, fp8, {static_cast<int64_t>(bytes)}, data.device);
}

std::string_view name(DType dtype) {
  return name_from(std::array{"f32", "f16", "bf16", "int32", "bool", "f64", "fp8", "q8_0", "q4_0",
                              "nvfp4", "fp8_bf16", "e8m0", "fp8_ds_mla", "int64"},
                   dtype);
}

std::string_view name(DeviceKind kind) {
  return name_from(std::array{"cpu", "cuda", "hip", "webgpu", "metal"}, kind);
}

std::string name(Device device) {
  if (device.kind == DeviceKind::cpu) return "cpu";
  return fmt::format("{}:{}", name(device.kind), device.index);
}

}  // namespace foveal
