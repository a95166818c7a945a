#include "dispatch/planner.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/buffer.hpp"
#include "core/fail.hpp"
#include "core/validate.hpp"
#include "dispatch/doctor_records.hpp"
#include "dispatch/plans.hpp"
#include "tuning/winners.hpp"

namespace foveal {
namespace {

/// A browser has no cache folder, so it knows no tuned winners and no records of `foveal doctor`.
#ifdef __EMSCRIPTEN__
constexpr bool kHasCacheFolder = false;
#else
constexpr bool kHasCacheFolder = true;
#endif

Evidence evidence_of(const Route& route, Device device) {
  if constexpr (kHasCacheFolder) return evidence_on(route, device);
  return route.evidence;
}

/// A route's answer to one problem.
struct Bid {
  const Route* route = nullptr;
  Refusal refusal;
  double cost = 0;
  Evidence evidence = Evidence::compiled;

  [[nodiscard]] bool beats(const Bid& other) const {
    return evidence != other.evidence ? evidence > other.evidence : cost < other.cost;
  }
};

bool needs_second_pass(const Route& route, const Problem& p) {
  return p.transforms_output() &&
         !(route.transforms_output != nullptr && route.transforms_output(p));
}

/// The problem without its output's rotation and format.
Problem first_pass(Problem p, std::byte* out = nullptr) {
  p.out = plain_output(p, float_dtype(p.q.dtype));
  p.out.data = out;
  p.out_rotation = {};
  return p;
}

size_t first_pass_bytes(const Problem& p) {
  return round_up<size_t>(p.query_tokens() * p.heads * row_bytes(float_dtype(p.q.dtype), p.dv),
                          kWorkspaceAlignment);
}

/// Returns `question(problem as the route gets it)`.
template <class Question>
auto as_given_to(const Route& route, const Problem& p, const Question& question) {
  return needs_second_pass(route, p) ? question(first_pass(p)) : question(p);
}

void run_two_passes(const Plan& plan, const Problem& p, std::byte* workspace,
                    const Context& context) {
  const Problem first = first_pass(p, workspace);
  plan.route->launch(first, plan.variant, workspace + first_pass_bytes(p), context);
  const Transfer rows{first.out, p.out, p.dv, p.out.dtype == DType::fp8};
  plan.backend->convert({p.device, p.heads, rows, p.out_rotation}, context);
}

double cost_of(const Route& route, const Problem& p, const Context& context) {
  // Only enough to prefer one pass among routes that are close.
  constexpr double kSecondPassShare = 1.2;
  if (!needs_second_pass(route, p)) return route.cost(p, context);
  return kSecondPassShare * route.cost(first_pass(p), context);
}

Refusal refusal_of_problem(const Route& route, const Problem& problem) {
  if (problem.extra && !route.reads_extra) return "it takes no extra segment";
  if (problem.qkv_bias && !route.adds_qkv_bias) return "it takes no qkv_bias";
  for (const Rows* cache : {&problem.k, &problem.v, &problem.extra.k, &problem.extra.v}) {
    if (has_scale_bytes(cache->dtype) && !route.reads_scale_bytes) {
      return fmt::format("it does not read {}", name(cache->dtype));
    }
  }
  return as_given_to(route, problem, route.declines);
}

Bid offer(const Route& route, const Problem& problem, Refusal reason, const Context& context) {
  Bid bid{&route, std::move(reason)};
  if (bid.refusal) return bid;
  // Costs follow the lengths, and two routes need not give the same bits.
  bid.cost = problem.batch_invariant ? 0 : cost_of(route, problem, context);
  bid.evidence = evidence_of(route, problem.device);
  return bid;
}

Bid ask(const Route& route, const Problem& problem, const Context& context) {
  return offer(route, problem, refusal(route, problem), context);
}

std::optional<Bid> best_bid(std::span<const Route> routes, const Problem& problem,
                            std::string_view forced_route, const Context& context) {
  std::optional<Bid> best;
  for (const Route& route : routes) {
    if (!forced_route.empty() && route.name != forced_route) continue;
    // Another route's bid shows that the device is there.
    const bool loads_late = route.loads_library && best;
    const Bid bid = loads_late ? offer(route, problem, refusal_of_problem(route, problem), context)
                               : ask(route, problem, context);
    if (bid.refusal || (best && !bid.beats(*best))) continue;
    if (!loads_late || !route.unavailable(problem.device)) best = bid;
  }
  return best;
}

Variant own_choice(const Route& route, const Problem& problem, const Context& context) {
  return as_given_to(route, problem, [&](const Problem& p) { return route.choose(p, context); });
}

std::vector<Variant> variants_of(const Route& route, const Problem& problem,
                                 const Context& context) {
  return as_given_to(route, problem, [&](const Problem& p) { return route.variants(p, context); });
}

/// What `tune` has stored for calls like this one. It may have measured other lengths, and its
/// file is not trusted, so the route has to accept this call and to list the variant.
std::optional<Plan> tuned_plan(const Problem& problem, std::string_view forced_route,
                               const Context& context) {
  tuning::Winner winner;
  if constexpr (kHasCacheFolder) winner = tuning::stored_winner(problem, forced_route, context);
  const auto [route, stored] = winner;
  if (route == nullptr || refusal(*route, problem)) return std::nullopt;
  if (!forced_route.empty() && route->name != forced_route) return std::nullopt;
  const Backend& backend = backend_for(problem.device.kind);
  const Evidence evidence = evidence_of(*route, problem.device);
  if (evidence != Evidence::hardware &&
      evidence < best_bid(backend.routes(), problem, forced_route, context)->evidence) {
    return std::nullopt;
  }
  std::optional<Variant> nearest;
  const auto distance = [wanted = stored](Variant v) {
    return std::abs(int64_t{v.splits} - wanted.splits);
  };
  for (const Variant variant : variants_of(*route, problem, context)) {
    if (variant.tile != stored.tile) continue;
    if (!nearest || distance(variant) < distance(*nearest)) nearest = variant;
  }
  return Plan{&backend, route, nearest ? *nearest : own_choice(*route, problem, context)};
}

Plan estimated_plan(const Problem& problem, std::string_view forced_route, const Context& context) {
  const Backend& backend = backend_for(problem.device.kind);
  if (const std::optional<Bid> best = best_bid(backend.routes(), problem, forced_route, context)) {
    return {&backend, best->route, own_choice(*best->route, problem, context)};
  }
  // Without a device every route has the same reason.
  if (backend.device_names().empty() && forced_route.empty()) {
    if (const Refusal reason = backend.routes().front().unavailable(problem.device)) {
      fail(ErrorKind::unsupported, "no route serves this call on {} ({})", name(problem.device),
           *reason);
    }
  }
  std::vector<std::string> reasons;
  for (const Verdict& verdict :
       explain(backend.routes(), problem, forced_route, context).verdicts) {
    if (forced_route.empty() || verdict.route == forced_route) {
      reasons.push_back(fmt::format("{}: {}", verdict.route, verdict.reason));
    }
  }
  fail(ErrorKind::unsupported, "{} on {} ({})",
       forced_route.empty() ? "no route serves this call" : "the forced route declines this call",
       name(problem.device), fmt::join(reasons, "; "));
}

std::string why_it_lost(const Bid& bid, const Bid& winner) {
  if (bid.evidence != winner.evidence) {
    return "it has not passed on hardware; `foveal doctor` can pass it on this device";
  }
  if (bid.cost == winner.cost) return "of equally good routes the first is taken";
  return fmt::format("estimated at {:.3g} us, against {:.3g} us", bid.cost * 1e6,
                     winner.cost * 1e6);
}

DeviceKind kind_named(std::string_view backend) {
  using enum DeviceKind;
  for (const DeviceKind kind : {cpu, cuda, hip, webgpu, metal}) {
    if (name(kind) == backend) return kind;
  }
  bad_value("backend is '{}', expected cpu, cuda, hip, webgpu or metal", backend);
}

}  // namespace

Problem as_launched(const Route& route, const Problem& problem) {
  return needs_second_pass(route, problem) ? first_pass(problem) : problem;
}

Refusal refusal(const Route& route, const Problem& problem) {
  if (Refusal reason = route.unavailable(problem.device)) return reason;
  return refusal_of_problem(route, problem);
}

std::pair<const Backend*, const Route*> find_route(std::string_view wanted) {
  for (const Backend* backend : backends()) {
    for (const Route& route : backend->routes()) {
      if (route.name == wanted) return {backend, &route};
    }
  }
  std::vector<std::string> names;
  for (const RouteInfo& route : routes()) names.push_back(route.name);
  bad_value("route is '{}', expected one in this build: {}", wanted, fmt::join(names, ", "));
}

Device target_device(const Call& call) {
  const Device home = call.q.device;
  DeviceKind kind = call.backend.empty() ? home.kind : kind_named(call.backend);
  if (!call.route.empty()) {
    const DeviceKind route_kind = find_route(call.route).first->kind();
    if (!call.backend.empty() && route_kind != kind) {
      bad_value("route is '{}', expected one of backend '{}'", call.route, call.backend);
    }
    kind = route_kind;
  }
  if (kind == home.kind) return home;
  if (home.kind != DeviceKind::cpu) {
    bad_value("{} asks for {}, but q is on {}, expected arrays on that back end or on the host",
              call.backend.empty() ? "route" : "backend", name(kind), name(home));
  }
  return {kind, 0};
}

Plan plan(const Problem& problem, std::string_view forced_route, const Context& context) {
  const std::optional<Plan> tuned = tuned_plan(problem, forced_route, context);
  return tuned ? *tuned : estimated_plan(problem, forced_route, context);
}

std::vector<Plan> every_plan(const Problem& problem, std::string_view forced_route,
                             const Context& context) {
  const Plan untuned = estimated_plan(problem, forced_route, context);
  std::vector<Bid> bids;
  for (const Route& route : untuned.backend->routes()) {
    if (!forced_route.empty() && route.name != forced_route) continue;
    const Bid bid = ask(route, problem, context);
    if (!bid.refusal && bid.evidence == evidence_of(*untuned.route, problem.device)) {
      bids.push_back(bid);
    }
  }
  std::ranges::stable_sort(bids, {}, &Bid::cost);
  std::vector plans{untuned};
  for (const Bid& bid : bids) {
    for (const Variant variant : variants_of(*bid.route, problem, context)) {
      if (bid.route == untuned.route && variant == untuned.variant) continue;
      plans.push_back({untuned.backend, bid.route, variant});
    }
  }
  return plans;
}

Explanation explain(std::span<const Route> routes, const Problem& problem,
                    std::string_view forced_route, const Context& context) {
  const std::optional<Bid> best = best_bid(routes, problem, forced_route, context);
  Explanation explanation{best ? std::string(best->route->name) : "", problem.device, {}};
  const std::optional<Plan> tuned = tuned_plan(problem, forced_route, context);
  if (tuned) explanation.route = tuned->route->name;
  for (const Route& route : routes) {
    const Bid bid = ask(route, problem, context);
    std::string reason = bid.refusal.value_or("");
    if (!bid.refusal && route.name != explanation.route) {
      reason = best && forced_route.empty() ? why_it_lost(bid, *best) : "another route is forced";
      if (tuned && forced_route.empty()) reason = "tuning measured the chosen route as faster";
    }
    explanation.verdicts.push_back({std::string(route.name), route.evidence, !bid.refusal, reason});
  }
  return explanation;
}

size_t workspace_bytes(const Plan& plan, const Problem& problem, const Context& context) {
  if (problem.query_tokens() == 0) return 0;
  size_t bytes = as_given_to(*plan.route, problem, [&](const Problem& p) {
    return plan.route->workspace_bytes(p, plan.variant, context);
  });
  if (needs_second_pass(*plan.route, problem)) bytes += first_pass_bytes(problem);
  return bytes == 0 ? 0 : bytes + kWorkspaceAlignment;
}

void run(const Plan& plan, const Problem& problem, const Context& context) {
  if (problem.query_tokens() == 0) return;
  const size_t bytes = workspace_bytes(plan, problem, context);
  Buffer owned;
  std::byte* memory = context.workspace.data();
  if (memory != nullptr && context.workspace.size() < bytes) {
    bad_value("workspace has {} bytes, expected at least {}", context.workspace.size(), bytes);
  }
  if (memory == nullptr && bytes > 0) {
    if (!context.allocate) owned = allocate(*plan.backend, bytes, problem.device, context);
    memory = context.allocate ? static_cast<std::byte*>(context.allocate(bytes)) : owned.get();
    if (memory == nullptr) {
      fail(ErrorKind::out_of_memory, "the allocator gave no workspace of {} bytes", bytes);
    }
  }
  const size_t padding = -reinterpret_cast<std::uintptr_t>(memory) % kWorkspaceAlignment;
  if (needs_second_pass(*plan.route, problem))
    return run_two_passes(plan, problem, memory + padding, context);
  plan.route->launch(problem, plan.variant, bytes == 0 ? nullptr : memory + padding, context);
}

}  // namespace foveal
