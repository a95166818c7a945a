// What a back end gives the core.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/arena.hpp"
#include "core/faults.hpp"
#include "foveal/context.hpp"
#include "foveal/devices.hpp"

namespace foveal {

/// Why a route cannot be used, or nothing if it can.
using Refusal = std::optional<std::string>;

/// A validated `merge`. All parts have the extents of `merged.out`.
struct MergeProblem {
  Device device;
  int heads = 0;
  int dv = 0;
  std::vector<MergePart> parts;
  MergePart merged;
};

/// Queues `work` on a stream, waits for it and returns its seconds.
using Timer = std::function<double(const std::function<void()>& work)>;

/// Where timed work finds its operands: in the device's cache, or in memory as a model's layers do.
enum class Operands { cached, evicted };

struct BlockMaskProblem;
struct MoveProblem;
struct Route;
struct SumProblem;

class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual DeviceKind kind() const = 0;
  [[nodiscard]] virtual std::span<const Route> routes() const = 0;
  /// By device index. Empty when there is no device or no driver.
  [[nodiscard]] virtual std::vector<std::string> device_names() const = 0;

  /// Device memory with `kWorkspaceAlignment`. Both calls are ordered on the context's stream.
  [[nodiscard]] virtual std::byte* allocate(size_t bytes, Device, const Context&) const = 0;
  virtual void release(std::byte* memory, Device, const Context&) const noexcept = 0;
  /// Copies to or from the host after the stream's earlier work, and waits for it.
  virtual void copy(void* to, const void* from, size_t bytes, Device, const Context&) const = 0;

  virtual void merge(const MergeProblem&, const Context&) const = 0;
  /// A back end that lacks these five refuses them as unsupported.
  virtual void convert(const ConvertProblem&, const Context&) const;
  virtual void append(const AppendProblem&, const Context&) const;
  virtual void move(const MoveProblem&, const Context&) const;
  virtual void sum(const SumProblem&, const Context&) const;
  virtual void make_block_mask(const BlockMaskProblem&, const Context&) const;

  /// A fault that the device's kernels have reported since this was last asked, or zero. It does
  /// not wait. A back end whose arrays the host can read has none.
  [[nodiscard]] virtual FaultCode take_fault(Device) const { return 0; }
  /// Waits for all work on the devices that may report a fault, and returns them.
  [[nodiscard]] virtual std::vector<Device> await_used_devices() const { return {}; }

  /// The host threads that a call can use, where those do its work.
  [[nodiscard]] virtual int threads(const Context&) const { return 0; }

  /// For the tuner. The default reads the host's clock, waits through `copy` and evicts nothing.
  /// The context must outlive the timer.
  [[nodiscard]] virtual Timer timer(Device, const Context&, Operands) const;
  /// Whether the stream's work is being recorded in a graph, and so cannot be awaited.
  [[nodiscard]] virtual bool is_capturing(Device, const Context&) const { return false; }
  /// What decides a route's speed beside Foveal's version and the device's name.
  [[nodiscard]] virtual std::string driver_version() const { return {}; }
};

/// The back ends in this build, which dispatch/backends.cpp lists.
std::span<const Backend* const> backends();
/// Throws if this build lacks the back end.
const Backend& backend_for(DeviceKind kind);

}  // namespace foveal
