// A route is one way to compute an operation on a back end.
#pragma once

#include <string_view>
#include <vector>

#include "core/backend.hpp"
#include "core/wrapper.hpp"

namespace foveal {

/// The choices within a route that change its speed and not what it computes.
struct Variant {
  /// A tile shape, in the route's own numbering. Tuning stores it, so no number ever changes.
  int tile = 0;
  /// How many parts the keys are cut into. Zero leaves that to a route that decides as it runs.
  int splits = 1;
  /// The CPU threads that the workspace has room for.
  int threads = 1;

  bool operator==(const Variant&) const = default;
};

/// A route's answer to a problem: why it declines, or how long it would take and with what.
struct Bid {
  Refusal refusal{};
  /// An estimate, which only has to rank the routes of one back end.
  double seconds = 0;
  /// A route whose search is slow may leave it out. If it wins, the first of `variants` is taken.
  std::optional<Variant> variant{};
};

/// Its functions see only problems of its operation that use no feature beyond `serves`, and they
/// see them from inside its wrappers. They may judge an address only by its alignment and by which
/// others equal it, because a `Step` reuses a plan for arrays elsewhere.
struct Route {
  std::string_view name{};
  std::string_view summary{};
  Evidence evidence = Evidence::compiled;
  Operation operation = Operation::attention;
  /// The features that its kernels implement.
  Features serves{};
  /// From the outermost to the innermost.
  std::vector<Wrapper> wrappers{};

  Refusal (*unavailable)(Device) = nullptr;
  /// The functions below see only problems that this accepts.
  Bid (*bid)(const Problem&, const Context&) = nullptr;
  /// Every variant worth measuring. The conformance suite runs them all.
  std::vector<Variant> (*variants)(const Problem&, const Context&) = nullptr;
  size_t (*workspace_bytes)(const Problem&, Variant, const Context&) = nullptr;
  /// There is at least one query token, unless it is a backward pass. `workspace` is uninitialized
  /// and `kWorkspaceAlignment`ed.
  void (*launch)(const Problem&, Variant, std::byte* workspace, const Context&) = nullptr;

  /// `unavailable` loads a large library, so the planner asks it only if the route would win.
  bool loads_library = false;

  /// What it serves with its wrappers' help.
  [[nodiscard]] Features features() const {
    Features all = serves;
    for (const Wrapper& wrapper : wrappers) all = all | wrapper.serves;
    return all;
  }
};

/// The planner's choice for a problem.
struct Plan {
  const Backend* backend = nullptr;
  const Route* route = nullptr;
  Variant variant;
};

}  // namespace foveal
