// All that the back end asks of a WebGPU implementation. native/ answers through webgpu.h.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace foveal::webgpu {

/// What sets the size of the work that fills a device, and that its watchdog allows.
enum class Power { software, integrated, discrete };

/// Of a product of subgroup matrices, m by k times k by n. All zero where there is none.
struct MatrixShape {
  int m = 0;
  int n = 0;
  int k = 0;

  explicit operator bool() const { return m != 0; }

  /// Becomes `other` if that is larger and the kernels' tiles can be made of it.
  void consider(MatrixShape other) {
    const auto suits = [](int size) { return size == 8 || size == 16; };
    if (!suits(other.m) || !suits(other.n) || !suits(other.k)) return;
    if (other.m * other.n * other.k > m * n * k) *this = other;
  }
};

/// A device's features and limits. The defaults are WebGPU's.
struct Facts {
  std::string name;
  Power power = Power::integrated;
  bool has_subgroups = false;
  bool has_timestamps = false;
  /// Whether its compiler copes with unrolled kernels.
  bool unrolls = true;
  /// By the type of their factors. Their sums are f32.
  MatrixShape f16_matrices{};
  MatrixShape f32_matrices{};
  /// The most lanes that a subgroup may have. It is known where there are matrices.
  int subgroup_size = 0;
  int workgroup_bytes = 16384;
  int workgroup_threads = 256;
  std::uint32_t workgroups_per_dimension = 65535;
  std::uint32_t binding_alignment = 256;
  std::uint64_t binding_bytes = std::uint64_t{128} << 20;
  std::uint64_t buffer_bytes = std::uint64_t{256} << 20;
};

/// A buffer or a pipeline. It is released with its last owner.
using Handle = std::shared_ptr<void>;

struct Stretch {
  Handle buffer;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

/// Every kernel has the same bindings: its parameters as a uniform buffer, then these.
enum Binding { kQ, kK, kV, kSide1, kSide2, kSide3, kOut, kAux, kBindings };
constexpr bool is_written(int binding) { return binding >= kOut; }

inline constexpr int kMostParameterBytes = 2048;

struct Copy {
  Stretch from;
  Stretch to;
};

struct Dispatch {
  Handle pipeline;
  std::vector<std::uint32_t> parameters;
  std::array<Stretch, kBindings> bindings;
  std::array<std::uint32_t, 2> grid{};
  std::vector<Copy> before;
  std::vector<Copy> after;
  /// A word that is sent to the host after the dispatch, and then cleared. Only a submission's last
  /// dispatch has one.
  Stretch report;
};

/// What has come of the dispatches' reports since this was last asked.
struct Reports {
  /// The earliest that is not zero, or else zero.
  std::uint32_t first = 0;
  bool more_to_come = false;
};

/// Three passes over materialized scores, a merge and a search for faults.
inline constexpr int kMostDispatches = 5;

/// One device, used by one thread at a time. Offsets and sizes are multiples of 4. Failures are
/// thrown as `Error`s.
class Driver {
 public:
  virtual ~Driver() = default;

  /// For storage and for copies both ways.
  virtual Handle create_buffer(std::uint64_t bytes) = 0;
  virtual void write(const Stretch& to, const void* from) = 0;
  /// Waits for the work before it.
  virtual void read(void* to, const Stretch& from) = 0;

  /// `source` has no `enable` line for subgroups, since implementations differ on it.
  virtual Handle compile(std::string_view label, const std::string& source,
                         bool uses_subgroups) = 0;
  /// Up to `kMostDispatches`, in order and as one submission. It does not wait.
  virtual void submit(const std::vector<Dispatch>& dispatches) = 0;
  /// It does not wait.
  virtual Reports take_reports() = 0;
  /// Waits until every report has come.
  virtual void await_reports() = 0;
  /// Waits for the submissions that `work` makes, and returns their time on the device.
  virtual double time(const std::function<void()>& work) = 0;
};

struct Adapter {
  Facts facts;
  std::function<std::unique_ptr<Driver>()> open;
};

struct Adapters {
  /// The fastest kind first.
  std::vector<Adapter> found;
  std::string why_none;
};

/// Called once. It creates no device.
Adapters find_adapters();

}  // namespace foveal::webgpu
