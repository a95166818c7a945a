#include "dispatch/planner.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/buffer.hpp"
#include "core/fail.hpp"
#include "dispatch/doctor_records.hpp"
#include "dispatch/wrapped.hpp"
#include "tuning/winners.hpp"

namespace foveal {

struct Planner::Offer {
  const Route* route = nullptr;
  Bid bid{};
  /// Most routes are passed over in silence, so these are put into words only on request.
  Features unserved{};
  Evidence evidence = Evidence::compiled;

  [[nodiscard]] bool accepts() const { return unserved.empty() && !bid.refusal; }
  [[nodiscard]] Refusal refusal() const {
    if (unserved.empty()) return bid.refusal;
    return fmt::format("it does not serve {}", fmt::join(unserved.names(), " or "));
  }
  [[nodiscard]] bool beats(const Offer& other) const {
    return evidence != other.evidence ? evidence > other.evidence : bid.seconds < other.bid.seconds;
  }
};

namespace {

using Offer = Planner::Offer;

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

/// The offer of a route whose device is known to be there. `used` is the problem's features.
Offer offer_of(const Route& route, const Problem& p, Features used, const Context& context) {
  if (route.operation != p.operation) return {&route, {"it computes another operation"}};
  const Wrapped wrapped(route, p);
  if (wrapped.has_passes()) used = Features::used_by(wrapped.inner());
  if (const Features unserved = used - route.serves; !unserved.empty()) {
    return {.route = &route, .unserved = unserved};
  }
  Offer offer{&route, wrapped.bid(context)};
  // Costs follow the lengths, and two routes need not give the same bits.
  if (p.batch_invariant) offer.bid.seconds = 0;
  if (offer.accepts()) offer.evidence = evidence_of(route, p.device);
  return offer;
}

Offer ask(const Route& route, const Problem& p, Features used, const Context& context) {
  if (Refusal reason = route.unavailable(p.device)) return {&route, {std::move(reason)}};
  return offer_of(route, p, used, context);
}

Variant variant_of(const Offer& offer, const Problem& p, const Context& context) {
  return offer.bid.variant ? *offer.bid.variant : listed_variants(*offer.route, p, context).front();
}

std::string why_it_lost(const Offer& offer, const Offer& winner) {
  if (offer.evidence != winner.evidence) {
    return "it has not passed on hardware; `foveal doctor` can pass it on this device";
  }
  if (offer.bid.seconds == winner.bid.seconds) return "of equally good routes the first is taken";
  return fmt::format("estimated at {:.3g} us, against {:.3g} us", offer.bid.seconds * 1e6,
                     winner.bid.seconds * 1e6);
}

/// Keys have gradients even if there is no query.
bool writes_nothing(const Problem& p) {
  return p.query_tokens() == 0 && p.operation != Operation::backward;
}

DeviceKind kind_named(std::string_view backend) {
  using enum DeviceKind;
  for (const DeviceKind kind : {cpu, cuda, hip, webgpu, metal}) {
    if (name(kind) == backend) return kind;
  }
  bad_value("backend is '{}', expected cpu, cuda, hip, webgpu or metal", backend);
}

}  // namespace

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

Refusal refusal(const Route& route, const Problem& problem) {
  return ask(route, problem, Features::used_by(problem), {}).refusal();
}

Variant own_variant(const Route& route, const Problem& problem, const Context& context) {
  return variant_of({&route, Wrapped(route, problem).bid(context)}, problem, context);
}

std::vector<Variant> listed_variants(const Route& route, const Problem& problem,
                                     const Context& context) {
  return route.variants(Wrapped(route, problem).inner(), context);
}

Planner::Planner(std::span<const Route> routes, const Problem& problem,
                 std::string_view forced_route, const Context& context)
    : routes_(routes),
      p_(problem),
      forced_route_(forced_route),
      context_(context),
      used_(Features::used_by(problem)) {}

bool Planner::may_take(const Route& route) const {
  return forced_route_.empty() ? route.operation == p_.operation : route.name == forced_route_;
}

std::optional<Offer> Planner::best_offer() const {
  std::optional<Offer> best;
  for (const Route& route : routes_) {
    if (!may_take(route)) continue;
    // Another route's offer shows that the device is there.
    const bool loads_late = route.loads_library && best;
    Offer offer = (loads_late ? offer_of : ask)(route, p_, used_, context_);
    if (!offer.accepts() || (best && !offer.beats(*best))) continue;
    if (loads_late && route.unavailable(p_.device)) continue;
    best = std::move(offer);
    if (p_.batch_invariant && best->evidence == Evidence::hardware) break;
  }
  return best;
}

Plan Planner::untuned_plan() const {
  const Backend& backend = backend_for(p_.device.kind);
  if (const std::optional<Offer> best = best_offer()) {
    return {&backend, best->route, variant_of(*best, p_, context_)};
  }
  std::vector<std::string> reasons;
  for (const Route& route : routes_) {
    if (!may_take(route)) continue;
    const std::string reason = ask(route, p_, used_, context_).refusal().value_or("");
    // Without a device every route has the same reason.
    if (forced_route_.empty() && backend.device_names().empty()) {
      reasons = {reason};
      break;
    }
    reasons.push_back(fmt::format("{}: {}", route.name, reason));
  }
  fail(ErrorKind::unsupported, "{} on {} ({})",
       forced_route_.empty() ? "no route serves this call" : "the forced route declines this call",
       name(p_.device), fmt::join(reasons, "; "));
}

/// Tuning may have measured other lengths, and its file is not trusted, so the route has to accept
/// this problem and to list the variant.
std::optional<Plan> Planner::tuned_plan() const {
  tuning::Winner winner;
  if constexpr (kHasCacheFolder)
    winner = tuning::stored_winner(routes_, p_, forced_route_, context_);
  if (winner.route == nullptr || !may_take(*winner.route)) return std::nullopt;
  const Offer offer = ask(*winner.route, p_, used_, context_);
  if (!offer.accepts()) return std::nullopt;
  if (offer.evidence != Evidence::hardware && offer.evidence < best_offer()->evidence) {
    return std::nullopt;
  }
  std::optional<Variant> nearest;
  const auto distance = [&](Variant v) {
    return std::abs(int64_t{v.splits} - winner.variant.splits);
  };
  for (const Variant variant : listed_variants(*winner.route, p_, context_)) {
    if (variant.tile != winner.variant.tile) continue;
    if (!nearest || distance(variant) < distance(*nearest)) nearest = variant;
  }
  return Plan{&backend_for(p_.device.kind), winner.route,
              nearest ? *nearest : variant_of(offer, p_, context_)};
}

Plan Planner::plan() const {
  const std::optional<Plan> tuned = tuned_plan();
  return tuned ? *tuned : untuned_plan();
}

std::vector<Plan> Planner::every_plan() const {
  const Plan untuned = untuned_plan();
  std::vector<Offer> offers;
  for (const Route& route : routes_) {
    if (!may_take(route)) continue;
    const Offer offer = ask(route, p_, used_, context_);
    if (offer.accepts() && offer.evidence == evidence_of(*untuned.route, p_.device)) {
      offers.push_back(offer);
    }
  }
  std::ranges::stable_sort(offers, {}, [](const Offer& offer) { return offer.bid.seconds; });
  std::vector plans{untuned};
  for (const Offer& offer : offers) {
    for (const Variant variant : listed_variants(*offer.route, p_, context_)) {
      if (offer.route == untuned.route && variant == untuned.variant) continue;
      plans.push_back({untuned.backend, offer.route, variant});
    }
  }
  return plans;
}

Explanation Planner::explain() const {
  const std::optional<Offer> best = best_offer();
  const std::optional<Plan> tuned = tuned_plan();
  Explanation explanation{"", p_.device, {}};
  if (best) explanation.route = (tuned ? tuned->route : best->route)->name;
  for (const Route& route : routes_) {
    if (route.operation != p_.operation && !may_take(route)) continue;
    const Offer offer = ask(route, p_, used_, context_);
    std::string reason = offer.refusal().value_or("");
    if (offer.accepts() && route.name != explanation.route) {
      reason = !forced_route_.empty() ? "another route is forced"
               : tuned                ? "tuning measured the chosen route as faster"
                                      : why_it_lost(offer, *best);
    }
    explanation.verdicts.push_back(
        {std::string(route.name), route.evidence, offer.accepts(), reason});
  }
  return explanation;
}

size_t workspace_bytes(const Plan& plan, const Problem& problem, const Context& context) {
  if (writes_nothing(problem)) return 0;
  const size_t bytes = Wrapped(*plan.route, problem).workspace_bytes(plan.variant, context);
  return bytes == 0 ? 0 : bytes + kWorkspaceAlignment;
}

void run(const Plan& plan, const Problem& problem, const Context& context) {
  if (writes_nothing(problem)) return;
  const size_t bytes = workspace_bytes(plan, problem, context);
  Buffer owned;
  std::byte* memory = take_workspace(*plan.backend, bytes, problem.device, context, owned);
  Wrapped(*plan.route, problem, memory).launch(plan.variant, context);
}

}  // namespace foveal
