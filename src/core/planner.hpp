#pragma once

#include "core/route.hpp"
#include "foveal/attention.hpp"

namespace foveal {

struct Plan {
  const Backend* backend = nullptr;
  const Route* route = nullptr;
  Variant variant;
};

/// Throws if this build lacks the back end.
const Backend& backend_for(DeviceKind kind);

/// The device that a call runs on: where its arrays are, unless it names a back end or a route.
Device target_device(const Call& call);

/// The cheapest route that accepts the problem, or `forced_route`. Throws with the reasons if none.
Plan plan(const Problem& problem, std::string_view forced_route, const Context& context);

Explanation explain(const Problem& problem, std::string_view forced_route, const Context& context);

/// Finds the plan its scratch memory and launches it.
void run(const Plan& plan, const Problem& problem, const Context& context);

/// What `Context::workspace` has to hold, with room to align it.
size_t workspace_bytes(const Plan& plan, const Problem& problem, const Context& context);

}  // namespace foveal
