// Where an array's elements are, from each of the protocols that tell.
#pragma once

#include <dlpack.h>
#include <nanobind/nanobind.h>

#include <memory>
#include <string>
#include <string_view>

#include "foveal/tensor.hpp"

namespace foveal::python {

struct Memory {
  /// Complete but for its dtype.
  Tensor tensor;
  /// As NumPy names it. It may be one that Foveal does not know.
  std::string dtype;
  bool writable = true;
  /// A tensor in a Metal buffer can be used while this lives.
  std::shared_ptr<std::byte> loan{};
};

/// The strides must be whole elements.
Memory from_buffer(std::string_view name, nanobind::handle array, std::string_view dtype);
/// The capsule stays unconsumed, so it owns the memory.
Memory from_capsule(std::string_view name, nanobind::handle capsule);
Memory from_exchange(std::string_view name, nanobind::handle array, const DLPackExchangeAPI& api);
/// From (address, back end, device index, dtype, shape, strides in elements).
Memory from_description(std::string_view name, nanobind::handle description);

/// Memory from a framework's allocator, without a Python object. Null if it gives none.
std::shared_ptr<std::byte> borrow_bytes(const DLPackExchangeAPI& api, std::int64_t bytes,
                                        Device device);

}  // namespace foveal::python
