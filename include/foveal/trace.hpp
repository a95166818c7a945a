// A record of the calls that a process makes. docs/guide/trace.md describes it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "foveal/export.h"

namespace foveal {

struct TracedCall {
  bool is_backward = false;
  std::string device{};
  /// Of the queries.
  std::string dtype{};
  std::int64_t b = 0;
  /// The most queries and keys of a sequence. Where the lengths are in device memory, they are the
  /// mean of packed sequences and the capacity of a cache.
  std::int64_t sq = 0;
  std::int64_t sk = 0;
  std::int64_t h = 0;
  std::int64_t hkv = 0;
  std::int64_t d = 0;
  std::int64_t dv = 0;
  /// The options and formats that it uses.
  std::vector<std::string> features{};
  /// Empty if the call was left to the framework, and `reason` then says why.
  std::string route{};
  std::string reason{};
  /// What would make it faster.
  std::vector<std::string> hints{};
  /// Its fields in a workload table, beyond the sizes. Empty if it was left to the framework.
  std::string workload{};
  /// The keys that each query lists in `indices`, or 0.
  std::int64_t topk = 0;
};

/// Records the calls of all threads, from its construction until `stop` or its end.
class FOVEAL_API Trace {
 public:
  Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  void stop();
  /// From the call numbered `first` on.
  [[nodiscard]] std::vector<TracedCall> calls(std::size_t first = 0) const;
  /// A table with a line for each kind of call, and then the reasons and hints.
  [[nodiscard]] std::string summary() const;
  /// The calls as TOML for `foveal bench` and `foveal tune`.
  [[nodiscard]] std::string workload_table() const;

 private:
  friend struct Tracers;
  std::vector<TracedCall> calls_;
};

/// Whether a `Trace` or FOVEAL_TRACE is recording.
FOVEAL_API bool is_tracing();
/// For adapters: records a call that was left to the framework.
FOVEAL_API void trace_call(const TracedCall& call);

}  // namespace foveal
