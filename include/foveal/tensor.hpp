#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>

#include "foveal/export.h"

namespace foveal {

enum class DType : std::int32_t {
  f32,
  f16,
  bf16,
  i32,
  boolean,   ///< One byte; nonzero is true.
  f64,       ///< Only for the results of `reference`.
  fp8,       ///< e4m3, with f32 scales in a second tensor.
  q8_0,      ///< ggml's blocks of 32 channels in 34 bytes.
  q4_0,      ///< ggml's blocks of 32 channels in 18 bytes.
  nvfp4,     ///< e2m1, two channels a byte, with an fp8 scale for each 16 in a second tensor.
  fp8_bf16,  ///< e4m3 with an e8m0 scale for each 64 in a second tensor, then 64 channels of bf16.
  e8m0,      ///< A power of two: only for the scales of fp8_bf16.
  fp8_ds_mla,  ///< 576 channels in 656 bytes: 512 e4m3, an f32 scale for each 128, and 64 bf16.
  i64,         ///< Only for the slots and positions of `append`, and the entries of a `Move`.
};

enum class DeviceKind : std::int32_t { cpu, cuda, hip, webgpu, metal };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

/// A view of the caller's memory. Strides count elements and may be zero or negative. In q8_0,
/// q4_0, nvfp4, fp8_bf16 and fp8_ds_mla the shape counts channels, the strides count bytes and the
/// last stride is 1.
struct FOVEAL_API Tensor {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  DType dtype = DType::f32;
  Device device{};
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  /// A row-major view. Foveal writes only through tensors that are passed as outputs.
  static Tensor contiguous(const void* data, DType dtype, std::span<const std::int64_t> shape,
                           Device device = {});
  static Tensor contiguous(const void* data, DType dtype, std::initializer_list<std::int64_t> shape,
                           Device device = {}) {
    return contiguous(data, dtype, std::span(shape.begin(), shape.size()), device);
  }

  [[nodiscard]] std::span<const std::int64_t> sizes() const {
    return {shape.data(), static_cast<std::size_t>(rank)};
  }
  [[nodiscard]] std::int64_t elements() const;
};

/// The bytes that `channels` adjacent elements take.
FOVEAL_API std::int64_t row_bytes(DType dtype, std::int64_t channels);

FOVEAL_API std::string_view name(DType dtype);
FOVEAL_API std::string_view name(DeviceKind kind);
/// "cpu" or, for example, "cuda:0".
FOVEAL_API std::string name(Device device);

}  // namespace foveal
