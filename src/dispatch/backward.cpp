#include "core/backward.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "dispatch/planner.hpp"
#include "trace/trace.hpp"

namespace foveal {
namespace {

BackwardProblem problem_of(const Call& call, const Gradients& gradients) {
  BackwardProblem problem = validate(call, gradients);
  const Device target = target_device(call);
  const auto is_backward = [](const Route& route) {
    return route.operation == Operation::backward;
  };
  if (std::ranges::none_of(backend_for(target.kind).routes(), is_backward)) {
    fail(ErrorKind::unsupported,
         "there is no backward pass on {}, since that back end has no route for it: train on the "
         "CPU or CUDA, or with another attention",
         name(target));
  }
  if (target != problem.device) {
    bad_value("q is on {}, expected arrays on {} for a backward pass there", name(problem.device),
              name(target));
  }
  return problem;
}

}  // namespace

void attention_backward(const Call& call, const Gradients& gradients, const Context& context) {
  const BackwardProblem problem = problem_of(call, gradients);
  const Plan chosen = plan(problem, call.route, context);
  raise_reported_fault(*chosen.backend, problem.device);
  trace_call(problem, chosen);
  run(chosen, problem, context);
}

size_t backward_workspace_bytes(const Call& call, const Gradients& gradients,
                                const Context& context) {
  const BackwardProblem problem = problem_of(call, gradients);
  return workspace_bytes(plan(problem, call.route, context), problem, context);
}

Explanation explain_backward(const Call& call, const Gradients& gradients, const Context& context) {
  return Planner(problem_of(call, gradients), call.route, context).explain();
}

}  // namespace foveal
