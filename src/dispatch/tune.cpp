#include "dispatch/tune.hpp"

#include "core/fail.hpp"
#include "core/operands.hpp"
#include "core/settings.hpp"
#include "core/validate.hpp"
#include "dispatch/planner.hpp"
#include "tuning/race.hpp"
#include "tuning/winners.hpp"

namespace foveal::tuning {
namespace {

/// One workspace for all candidates, so that none is timed with its allocation.
class SharedWorkspace {
 public:
  SharedWorkspace(const Problem& p, const Context& context) : p_(p), owner_(context) {
    context_.stream = context.stream;
    context_.threads = context.threads;
    context_.check_interrupt = context.check_interrupt;
  }

  /// A context in which `plan` allocates nothing.
  const Context& room_for(const Plan& plan) {
    const size_t bytes = workspace_bytes(plan, p_, context_);
    if (bytes > context_.workspace.size()) {
      context_.workspace = {};
      memory_.reset();
      memory_ = allocate(*plan.backend, bytes, p_.device, owner_);
      context_.workspace = {memory_.get(), bytes};
    }
    return context_;
  }

 private:
  const Problem& p_;
  const Context& owner_;
  Buffer memory_;
  Context context_;
};

void check_tunable(const Problem& p, Device device, const Context& context,
                   const TuneOptions& options) {
  if (!(options.time_limit > 0)) {
    bad_value("time_limit is {}, expected seconds above 0", options.time_limit);
  }
  if (!settings_in_force().tuning) {
    bad_value("the setting tuning (FOVEAL_TUNING) is off, expected on: no call would use a winner");
  }
  if (p.batch_invariant) bad_value("batch_invariant is set, and such calls ignore tuning");
  if (p.query_tokens() == 0) bad_value("q has no tokens, expected work to measure");
  if (backend_for(device.kind).is_capturing(device, context)) {
    bad_value("the stream is capturing a graph, expected tuning before the capture");
  }
}

}  // namespace

Tuning race_plans(std::span<const Plan> plans, const Outputs& outputs, const Context& context,
                  const TuneOptions& options) {
  const Problem& p = outputs.problem();
  SharedWorkspace workspace(p, context);
  Sample expected;
  const auto warm_up = [&](size_t index) -> Refusal {
    outputs.poison();
    run(plans[index], p, workspace.room_for(plans[index]));
    const Sample got = outputs.sample();
    if (index == 0) expected = got;
    return agree(got, expected, outputs.tolerance()) ? Refusal()
                                                     : "its result differs from the untuned one";
  };
  const Timer timer = plans[0].backend->timer(p.device, context, Operands::evicted);
  const auto time = [&](size_t index) {
    const Context& with_room = workspace.room_for(plans[index]);
    return timer([&] { run(plans[index], p, with_room); });
  };
  const Outcome outcome = race({plans.size(), warm_up, time, options.time_limit, options.progress});
  if (!outcome.laps[0].seconds) {
    fail(ErrorKind::device, "{} failed: {}", plans[0].route->name, outcome.laps[0].skipped);
  }
  log_outcome(describe_bucket(p, context), outcome, [&](size_t index) {
    const auto [backend, route, variant] = plans[index];
    return fmt::format("{} ({}, {})", route->name, variant.tile, variant.splits);
  });

  Tuning tuning{.candidates = {}, .winner = outcome.winner, .seconds = outcome.seconds};
  for (size_t i = 0; i < plans.size(); ++i) {
    const auto [backend, route, variant] = plans[i];
    tuning.candidates.push_back({std::string(route->name), variant.tile, variant.splits,
                                 outcome.laps[i].seconds, outcome.laps[i].skipped});
  }
  return tuning;
}

Tuning tune_routes(std::span<const Route> routes, const Outputs& outputs,
                   std::string_view forced_route, const Context& context,
                   const TuneOptions& options) {
  const Problem& p = outputs.problem();
  const std::vector<Plan> plans = Planner(routes, p, forced_route, context).every_plan();
  Tuning tuning = race_plans(plans, outputs, context, options);
  const Plan& best = plans[tuning.winner];
  tuning.saved = store_winner(p, forced_route, context,
                              tuning.winner == 0 ? Winner{} : Winner{best.route, best.variant});
  return tuning;
}

}  // namespace foveal::tuning

namespace foveal {

Tuning tune(const Call& call, const Context& context, const TuneOptions& options) {
  const Device device = target_device(call);
  tuning::check_tunable(validate(call), device, context, options);
  Staging staging(device, context);
  Call on_device = call;
  if (device != call.q.device) {
    for_each_input(on_device, [&](std::string_view, Tensor& t) { t = staging.upload(t); });
  }
  return tuning::tune_routes(backend_for(device.kind).routes(),
                             tuning::AttentionOutputs(on_device, staging, context), call.route,
                             context, options);
}

}  // namespace foveal
