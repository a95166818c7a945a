// One way to compute attention on a back end.
#pragma once

#include <string_view>
#include <vector>

#include "core/backend.hpp"

namespace foveal {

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

}  // namespace foveal
