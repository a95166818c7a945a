// Chooses a route and a variant for a problem of any operation, and runs them.
#pragma once

#include "core/route.hpp"
#include "foveal/attention.hpp"

namespace foveal {

/// Throws if this build lacks the route.
std::pair<const Backend*, const Route*> find_route(std::string_view wanted);

/// The device that a call runs on: where its arrays are, unless it names a back end or a route.
Device target_device(const Call& call);

/// Why a route cannot serve a problem, if it cannot.
Refusal refusal(const Route& route, const Problem& problem);
/// For a problem that the route accepts: what its own rules pick, and what is worth measuring.
Variant own_variant(const Route& route, const Problem& problem, const Context& context);
std::vector<Variant> listed_variants(const Route& route, const Problem& problem,
                                     const Context& context);

/// The choice among some routes for one problem. It keeps references to its arguments.
class Planner {
 public:
  /// An empty `forced_route` leaves the choice free.
  Planner(std::span<const Route> routes, const Problem& problem, std::string_view forced_route,
          const Context& context);
  /// Among the routes of the problem's back end.
  Planner(const Problem& problem, std::string_view forced_route, const Context& context)
      : Planner(backend_for(problem.device.kind).routes(), problem, forced_route, context) {}

  /// The winner that tuning has stored, or else the cheapest of the routes that accept the problem
  /// and have the best evidence. Throws with the reasons if none accepts.
  [[nodiscard]] Plan plan() const;
  /// What the tuner chooses from: the untuned plan, then every other variant of the routes that
  /// have its evidence, those of the cheapest route first.
  [[nodiscard]] std::vector<Plan> every_plan() const;
  [[nodiscard]] Explanation explain() const;

  /// A route's bid, with all else that the planner holds for or against it.
  struct Offer;

 private:
  [[nodiscard]] bool may_take(const Route& route) const;
  [[nodiscard]] std::optional<Offer> best_offer() const;
  [[nodiscard]] Plan untuned_plan() const;
  [[nodiscard]] std::optional<Plan> tuned_plan() const;

  std::span<const Route> routes_;
  const Problem& p_;
  std::string_view forced_route_;
  const Context& context_;
  Features used_;
};

inline Plan plan(const Problem& problem, std::string_view forced_route, const Context& context) {
  return Planner(problem, forced_route, context).plan();
}

/// What `Context::workspace` has to hold, with room to align it.
size_t workspace_bytes(const Plan& plan, const Problem& problem, const Context& context);

/// Finds the plan its scratch memory and launches it.
void run(const Plan& plan, const Problem& problem, const Context& context);

}  // namespace foveal
