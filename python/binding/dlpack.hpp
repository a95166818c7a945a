// The parts of DLPack 1's C ABI that nanobind does not declare.
#pragma once

#include <nanobind/ndarray.h>

#include <cstdint>

namespace foveal::python::dlpack {

using Tensor = nanobind::dlpack::dltensor;

struct Version {
  std::uint32_t major;
  std::uint32_t minor;
};

/// What a capsule named "dltensor_versioned" holds. One named "dltensor" starts with its `Tensor`.
struct VersionedTensor {
  static constexpr std::uint64_t kReadOnly = 1;
  static constexpr std::uint64_t kCopied = 2;

  Version version;
  void* owner;
  void (*release)(VersionedTensor*);
  std::uint64_t flags;
  Tensor tensor;
};

/// What an array type's `__dlpack_c_exchange_api__` holds. A function that fails returns nonzero
/// with a Python error set.
struct Exchange {
  Version version;
  const Exchange* older;
  void* allocate;
  void* export_owned;
  void* import_owned;
  /// May be null.
  int (*view)(void* array, Tensor* result);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_index, void** result);
};

}  // namespace foveal::python::dlpack
