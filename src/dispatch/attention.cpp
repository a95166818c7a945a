#include "foveal/attention.hpp"

#include "core/fail.hpp"
#include "core/operands.hpp"
#include "core/validate.hpp"
#include "dispatch/host_prefixes.hpp"
#include "dispatch/kept_plans.hpp"
#include "dispatch/planner.hpp"
#include "dispatch/staging.hpp"
#include "trace/trace.hpp"

namespace foveal {
namespace {

/// The problem that a route would get on another device, without copying anything there.
Problem as_staged(const Call& call, Device target) {
  // Routes judge addresses by their alignment and by which are equal, so these stand in for the
  // device copies: each is aligned, and none is a view of another.
  std::uintptr_t address = 0;
  Call staged = call;
  for_each_input(staged, [&](std::string_view /*name*/, Tensor& input) {
    input.data = reinterpret_cast<void*>(address += kWorkspaceAlignment);
    input.device = target;
  });
  staged.out = staged.out_scales = staged.lse = std::nullopt;
  Problem problem = validate(staged);
  problem.lse.present = call.lse.has_value();
  return problem;
}

Problem problem_as_run(const Call& call) {
  Problem problem = validate(call);
  if (const Device target = target_device(call); target != problem.device) {
    problem = as_staged(call, target);
  }
  return problem;
}

/// For host arrays and a GPU's back end.
void stage_and_attend(const Call& call, Device target, const Context& context) {
  // A call that no route serves is refused before anything is copied.
  plan(as_staged(call, target), call.route, context);
  Staging staging(target, context);
  const Call staged = staging.stage(call);
  // The copies of the index arrays are new, although their addresses may not be.
  Context unshared = context;
  unshared.step = nullptr;
  attention(staged, unshared);
  if (staged.out) staging.download(*staged.out, *call.out);
  if (staged.lse && call.lse) staging.download(*staged.lse, *call.lse);
  if (staged.out_scales && call.out_scales) staging.download(*staged.out_scales, *call.out_scales);
}

/// `problem` is the call's validated inputs.
void attend(const Call& call, Problem& problem, const Context& context) {
  if (!call.out) bad_value("out is missing, expected a tensor as result_layout(call) describes");
  finish_validation(call, problem);
  if (const Device target = target_device(call); target != problem.device) {
    return stage_and_attend(call, target, context);
  }
  const Plan chosen = kept_plan(call, problem, context);
  raise_reported_fault(*chosen.backend, problem.device);
  trace_call(problem, chosen);
  // Sharing takes other routes and more memory, so a caller who has settled either does without.
  if (call.route.empty() && context.workspace.empty()) {
    if (const auto prefixes = find_host_prefixes(problem); !prefixes.empty())
      return attend_by_prefixes(problem, prefixes, context);
  }
  run(chosen, problem, context);
}

}  // namespace

void attention(const Call& call, const Context& context) {
  Problem problem = validate_inputs(call);
  attend(call, problem, context);
}

CheckedCall::CheckedCall(const Call& call)
    : call_(call), problem_(new Problem(validate_inputs(call))) {}
CheckedCall::~CheckedCall() = default;

Tensor CheckedCall::result_layout() const { return output_layout(call_, *problem_); }

void CheckedCall::attention(const Context& context) && { attend(call_, *problem_, context); }

size_t workspace_bytes(const Call& call, const Context& context) {
  const Problem problem = problem_as_run(call);
  // A staged call's arrays are not laid out as `call` says.
  const Plan chosen = problem.device == call.q.device ? kept_plan(call, problem, context)
                                                      : plan(problem, call.route, context);
  return workspace_bytes(chosen, problem, context);
}

Explanation explain(const Call& call, const Context& context) {
  return Planner(problem_as_run(call), call.route, context).explain();
}

}  // namespace foveal
