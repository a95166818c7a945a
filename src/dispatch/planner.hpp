#pragma once

#include "core/route.hpp"
#include "foveal/attention.hpp"

namespace foveal {

struct Plan {
  const Backend* backend = nullptr;
  const Route* route = nullptr;
  Variant variant;
};

/// Throws if this build lacks the route.
std::pair<const Backend*, const Route*> find_route(std::string_view wanted);

/// The device that a call runs on: where its arrays are, unless it names a back end or a route.
Device target_device(const Call& call);

/// `forced_route`, or of the routes that accept the problem and have the best evidence, the
/// cheapest. Throws with the reasons if there is none.
Plan plan(const Problem& problem, std::string_view forced_route, const Context& context);

/// How `plan` would choose among `routes`.
Explanation explain(std::span<const Route> routes, const Problem& problem,
                    std::string_view forced_route, const Context& context);

/// Finds the plan its scratch memory and launches it.
void run(const Plan& plan, const Problem& problem, const Context& context);

/// What `Context::workspace` has to hold, with room to align it.
size_t workspace_bytes(const Plan& plan, const Problem& problem, const Context& context);

/// The problem that a route is launched with, up to the address of its output.
Problem as_launched(const Route& route, const Problem& problem);

/// Why a route cannot serve a problem, if it cannot.
Refusal refusal(const Route& route, const Problem& problem);

}  // namespace foveal
