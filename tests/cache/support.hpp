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

foveal::Cache on_device(const Placement& placed, foveal::Cache cache);
/// Copies the arrays that a call wrote back into their host memory.
void bring_back(const Placement& placed, const foveal::Cache& cache);

/// One element of a host array of four axes, dequantized.
float number_at(const foveal::Cache& cache, const Index& index);

/// The stored bytes of the row that holds `index`, whose channels are adjacent.
std::vector<uint8_t> row_at(const Tensor& t, Index index);

}  // namespace foveal::verify
