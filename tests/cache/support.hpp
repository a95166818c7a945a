#pragma once

#include "conformance/suite.hpp"
#include "core/support.hpp"

namespace foveal::verify {

/// Runs on every back end that has a device.
class Caches : public OnDevice {
 protected:
  /// Normal numbers times `spread`.
  Tensor random_input(DType dtype, const Shape& shape, Layout layout = {}, double spread = 1);

  void quantize_there(const Tensor& x, const foveal::Cache& out, Scaling scaling = Scaling::fit);

  Memory memory_;
  Random random_{1};
};

inline constexpr std::array kCacheFormats{DType::f32,  DType::f16,  DType::bf16,  DType::fp8,
                                          DType::q8_0, DType::q4_0, DType::nvfp4, DType::fp8_bf16};

foveal::Cache on_device(const Placement& placed, foveal::Cache cache);
/// Copies the arrays that a call wrote back into their host memory.
void bring_back(const Placement& placed, const foveal::Cache& cache);

/// Runs on the placement's device, and brings back what it wrote.
void append_there(const Placement& placed, const Append& host);

/// What the host refuses at once, or a device reports afterwards. Empty if all went well.
std::string complaint_of(const std::function<void()>& work);

/// A poisoned cache. fp8 has two scales for each token and head, and nvfp4 a global one of 50.
foveal::Cache empty_cache(Memory& memory, DType format, const Shape& shape, Layout layout = {});

/// The whole allocation that holds a host array.
std::vector<std::byte> block_bytes(const Memory& memory, const Tensor& t);

/// One element of a host array of four axes, dequantized.
float number_at(const foveal::Cache& cache, const Index& index);

/// The stored bytes of the row that holds `index`, whose channels are adjacent.
std::vector<uint8_t> row_at(const Tensor& t, Index index);

}  // namespace foveal::verify
