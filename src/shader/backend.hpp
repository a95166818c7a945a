// All of a back end that runs the shared kernels, but for its calls to the driver.
#pragma once

#include "core/route.hpp"
#include "shader/families.hpp"
#include "shader/kernels/arguments.h"

namespace foveal::shader {

struct Gpu {
  std::string name;
  Family family;
  int processors = 0;
  /// Why the kernels cannot run on it.
  Refusal refusal;
};

/// An address in an array that a kernel may touch.
struct Use {
  const void* address = nullptr;
  bool writes = false;
};

struct Grid {
  int groups = 1;
  int threads = 1;
  int shared_bytes = 0;
};

struct Dispatch {
  std::string kernel;
  std::span<const std::byte> arguments;
  Grid grid;
  kernels::Features features{};
  std::span<const Use> uses{};
};

class Backend : public foveal::Backend {
 public:
  /// By device index. Empty when there is no device or no driver.
  [[nodiscard]] virtual std::span<const Gpu> gpus() const = 0;
  /// Why that is empty.
  [[nodiscard]] virtual std::string absence() const = 0;
  /// Queues a kernel, and copies its arguments.
  virtual void dispatch(const Dispatch&, Device, const Context&) const = 0;
  /// Where a kernel that is about to be queued may leave a `FaultCode` for `take_fault`.
  [[nodiscard]] virtual std::byte* fault_word(Device, const Context&) const = 0;
  /// A tensor's address as a kernel follows it.
  [[nodiscard]] virtual kernels::Address for_kernels(std::byte* address) const {
    return reinterpret_cast<kernels::Address>(address);
  }

  /// Why the kernels cannot run on a device, which need not exist.
  [[nodiscard]] Refusal unavailable(Device device) const;
  /// Throws unless they can.
  [[nodiscard]] const Gpu& gpu(Device device) const;

  [[nodiscard]] std::vector<std::string> device_names() const final;
  void merge(const MergeProblem&, const Context&) const final;
  void convert(const ConvertProblem&, const Context&) const final;
  void append(const AppendProblem&, const Context&) const final;
  void sum(const SumProblem&, const Context&) const final;
};

/// The routes of the attention kernel, named for the Metal or the HIP back end.
std::vector<Route> fused_routes(DeviceKind kind);

}  // namespace foveal::shader
