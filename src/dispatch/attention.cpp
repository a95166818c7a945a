#include "foveal/attention.hpp"

#include "core/fail.hpp"
#include "core/operands.hpp"
#include "core/validate.hpp"
#include "dispatch/planner.hpp"
#include "dispatch/staging.hpp"

namespace foveal {
namespace {

/// The problem that a route would get, without copying anything to its device.
Problem problem_as_run(const Call& call) {
  const Problem problem = validate(call);
  const Device target = target_device(call);
  if (target == problem.device) return problem;
  // Routes judge addresses by their alignment and by which are equal, so these stand in for the
  // device copies: each is aligned, and none is a view of another.
  std::uintptr_t address = 0;
  Call staged = call;
  for_each_input(staged, [&](std::string_view /*name*/, Tensor& input) {
    input.data = reinterpret_cast<void*>(address += kWorkspaceAlignment);
    input.device = target;
  });
  staged.out = staged.out_scales = staged.lse = std::nullopt;
  Problem as_staged = validate(staged);
  as_staged.lse.present = problem.lse.present;
  return as_staged;
}

}  // namespace

void attention(const Call& call, const Context& context) {
  if (!call.out) bad_value("out is missing, expected a tensor as result_layout(call) describes");
  const Problem problem = problem_as_run(call);
  const Plan chosen = plan(problem, call.route, context);
  raise_reported_fault(*chosen.backend, problem.device);
  if (problem.device == call.q.device) return run(chosen, problem, context);

  Staging staging(problem.device, context);
  const Call staged = staging.stage(call);
  // The copies of the index arrays are new, although their addresses may not be.
  Context unshared = context;
  unshared.step = nullptr;
  attention(staged, unshared);
  if (staged.out) staging.download(*staged.out, *call.out);
  if (staged.lse && call.lse) staging.download(*staged.lse, *call.lse);
  if (staged.out_scales && call.out_scales) staging.download(*staged.out_scales, *call.out_scales);
}

size_t workspace_bytes(const Call& call, const Context& context) {
  const Problem problem = problem_as_run(call);
  return workspace_bytes(plan(problem, call.route, context), problem, context);
}

Explanation explain(const Call& call, const Context& context) {
  const Problem problem = problem_as_run(call);
  return explain(backend_for(problem.device.kind).routes(), problem, call.route, context);
}

}  // namespace foveal
