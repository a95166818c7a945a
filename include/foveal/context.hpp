#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "foveal/export.h"
#include "foveal/step.hpp"

namespace foveal {

/// The threads that CPU routes run on. Implement it to use a runtime's own.
class FOVEAL_API ThreadPool {
 public:
  virtual ~ThreadPool() = default;

  /// How many workers can run at once, the calling thread included.
  [[nodiscard]] virtual int size() const = 0;

  /// Calls `work(0)` to `work(workers - 1)` once each and returns when all are done. The calls may
  /// run in any order or one after another: none waits for another, and none throws.
  virtual void run(int workers, const std::function<void(int worker)>& work) = 0;
};

/// Sets the size of the built-in pool. Zero restores the default: `FOVEAL_NUM_THREADS`, else the
/// least of `OMP_NUM_THREADS`, the CPUs that the process may run on and its CPU quota.
FOVEAL_API void set_num_threads(int count);
FOVEAL_API int num_threads();

/// Where a call runs, and where its scratch memory comes from.
struct Context {
  /// The `cudaStream_t`, `hipStream_t` or `foveal_metal_stream*` to queue on. Null is the default.
  void* stream = nullptr;
  /// Null is the built-in pool.
  ThreadPool* threads = nullptr;
  /// Scratch memory on the call's device, of at least `workspace_bytes(call)`. With it a call
  /// allocates no scratch of its own.
  std::span<std::byte> workspace{};
  /// Asked at most once per call when there is no `workspace`. The caller owns the memory, and
  /// keeps it until the call's work on `stream` is done.
  std::function<void*(std::size_t bytes)> allocate{};
  /// Shares one schedule among the layers of a model step.
  Step* step = nullptr;
  /// Called on the calling thread about ten times a second while the CPU computes attention. An
  /// exception that it throws ends the call, and leaves the outputs partly written.
  std::function<void()> check_interrupt{};
};

}  // namespace foveal
