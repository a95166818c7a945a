// What a back end gives the core.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/faults.hpp"
#include "foveal/context.hpp"
#include "foveal/devices.hpp"

namespace foveal {

/// Why a route cannot be used, or nothing if it can.
using Refusal = std::optional<std::string>;

/// The choices within a route that change its speed and not what it computes.
struct Variant {
  /// A tile shape, in the route's own numbering.
  int tile = 0;
  /// How many parts the keys are cut into. Zero leaves that to a route that decides as it runs.
  int splits = 1;
  /// The CPU threads that the workspace has room for.
  int threads = 1;

  bool operator==(const Variant&) const = default;
};

/// One way to compute attention. Only `unavailable` and `declines` see problems that it refuses.
struct Route {
  std::string_view name;
  std::string_view summary;
  Evidence evidence;

  Refusal (*unavailable)(Device);
  Refusal (*declines)(const Problem&);
  /// Estimated seconds. It only has to rank the routes of one back end.
  double (*cost)(const Problem&, const Context&);
  /// The variant that the route's own rules pick.
  Variant (*choose)(const Problem&, const Context&);
  /// Every variant worth measuring. The conformance suite runs them all.
  std::vector<Variant> (*variants)(const Problem&, const Context&);
  size_t (*workspace_bytes)(const Problem&, Variant, const Context&);
  /// There is at least one query token. `workspace` is uninitialized and `kWorkspaceAlignment`ed.
  void (*launch)(const Problem&, Variant, std::byte* workspace, const Context&);

  /// The planner keeps `extra`, nvfp4 and fp8_bf16 from a route that does not claim them.
  bool reads_extra = false;
  bool reads_scale_bytes = false;
  /// Whether the route rotates and quantizes this output itself. If not, it is given a plain one
  /// in the workspace, and a second pass does that.
  bool (*transforms_output)(const Problem&) = nullptr;
  /// `unavailable` loads a large library, so the planner asks it only if the route would win.
  bool loads_library = false;
  /// The planner keeps `qkv_bias` from a route that does not claim it.
  bool adds_qkv_bias = false;
};

inline constexpr size_t kWorkspaceAlignment = 256;

/// A validated `merge`. All parts have the extents of `merged.out`.
struct MergeProblem {
  Device device;
  int heads = 0;
  int dv = 0;
  std::vector<MergePart> parts;
  MergePart merged;
};

/// Queues `work` on a stream, waits for it and returns its seconds.
using Stopwatch = std::function<double(const std::function<void()>& work)>;

/// Where timed work finds its operands: in the device's cache, or in memory as a model's layers do.
enum class Operands { cached, evicted };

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
  /// A back end that lacks these three refuses them as unsupported.
  virtual void convert(const ConvertProblem&, const Context&) const;
  virtual void append(const AppendProblem&, const Context&) const;
  virtual void sum(const SumProblem&, const Context&) const;

  /// A fault that the device's kernels have reported since this was last asked, or zero. It does
  /// not wait. A back end whose arrays the host can read has none.
  [[nodiscard]] virtual FaultCode take_fault(Device) const { return 0; }
  /// Waits for all work on the devices that may report a fault, and returns them.
  [[nodiscard]] virtual std::vector<Device> await_used_devices() const { return {}; }

  /// For the tuner. The default reads the host's clock, waits through `copy` and evicts nothing.
  /// The context must outlive the stopwatch.
  [[nodiscard]] virtual Stopwatch stopwatch(Device, const Context&, Operands) const;
  /// Whether the stream's work is being recorded in a graph, and so cannot be awaited.
  [[nodiscard]] virtual bool is_capturing(Device, const Context&) const { return false; }
  /// What decides a route's speed beside Foveal's version and the device's name.
  [[nodiscard]] virtual std::string driver_version() const { return {}; }
};

/// The back ends in this build.
std::span<const Backend* const> backends();

}  // namespace foveal
