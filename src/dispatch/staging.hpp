#pragma once

#include <vector>

#include "core/buffer.hpp"
#include "foveal/attention.hpp"

namespace foveal {

/// Carries host arrays to a GPU and results back. Its copies live as long as it does.
class Staging {
 public:
  Staging(Device device, const Context& context);

  /// A device copy with the same strides.
  Tensor upload(const Tensor& host);
  /// Uninitialized, row-major device memory for `host`'s shape.
  Tensor make_room(const Tensor& host);
  /// Copies a tensor from `make_room` into `host`'s elements, and touches nothing between them.
  void download(const Tensor& staged, const Tensor& host) const;

  /// The call with its inputs uploaded and room made for its outputs.
  Call stage(const Call& host);

 private:
  std::byte* reserve(int64_t bytes);

  Device device_;
  const Backend* backend_;
  const Context* context_;
  std::vector<Buffer> buffers_;
};

}  // namespace foveal
