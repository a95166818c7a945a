#include "foveal/tensor.hpp"

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/fail.hpp"
#include "core/numbers.hpp"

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
    stride *= axis == t.rank - 1 && is_blocked(dtype) ? row_bytes(dtype, shape[axis]) : shape[axis];
  }
  return t;
}

int64_t Tensor::elements() const {
  return std::accumulate(shape.begin(), shape.begin() + rank, int64_t{1}, std::multiplies<>());
}

int64_t row_bytes(DType dtype, int64_t channels) {
  if (!is_blocked(dtype)) return channels * stride_bytes(dtype);
  return channels / kBlockChannels * (dtype == DType::q8_0 ? kQ8BlockBytes : kQ4BlockBytes);
}

std::string_view name(DType dtype) {
  return name_from(std::array{"f32", "f16", "bf16", "int32", "bool", "f64", "fp8", "q8_0", "q4_0"},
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
