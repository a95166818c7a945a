#pragma once

#include "verify/memory.hpp"

namespace foveal::verify {

/// A host copy of an output with the poison around it.
struct Output {
  std::vector<std::byte> bytes;
  /// Where the tensor's data starts in `bytes`.
  int64_t start = 0;

  bool operator==(const Output&) const = default;
  /// `layout`, reading from this copy.
  [[nodiscard]] Tensor view(Tensor layout) const;
};

struct Results {
  Output out;
  Output lse;
  /// Those that a backward pass writes, in the order of their fields.
  std::vector<Output> gradients{};

  bool operator==(const Results&) const = default;
};

/// A copy of host memory on a device, with the same strides, misalignment and aliasing.
class Placement {
 public:
  /// `memory` must outlive the placement.
  Placement(const Memory& memory, Device device, Context context = {});
  Placement(const Placement&) = delete;
  Placement& operator=(const Placement&) = delete;

  [[nodiscard]] Tensor operator()(Tensor host) const;
  [[nodiscard]] Call operator()(Call host) const;

  /// Copies the block that holds `host` to the device again.
  void refresh(const Tensor& host) const;
  /// Reads an output and poisons it anew.
  [[nodiscard]] Output collect(const Tensor& host) const;
  [[nodiscard]] Results collect(const Call& host) const;

 private:
  const Memory* memory_;
  Device device_;
  const Backend* backend_;
  Context context_;
  std::vector<Buffer> copies_;
};

}  // namespace foveal::verify
