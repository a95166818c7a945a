#include "verify/trial.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <mutex>

#include "core/backward.hpp"
#include "core/operands.hpp"
#include "core/validate.hpp"
#include "foveal/error.hpp"
#include "verify/backward.hpp"

namespace foveal::verify {
namespace {

struct Runs {
  Results first;
  std::optional<Results> second;
  bool overran_workspace = false;
};

/// First in a workspace of poison, then in whatever that run left there.
Runs runs_of(const Plan& plan, const Problem& p, const Placement& placed, const Sample& sample,
             const std::function<void(Variant)>& on_turn, Depth depth) {
  // This workspace is aligned already, so the slack for aligning it goes to the guard bytes.
  const size_t bytes =
      std::max(workspace_bytes(plan, p, {}), kWorkspaceAlignment) - kWorkspaceAlignment;
  const std::vector poison(bytes + kGuardBytes, kPoison);
  std::vector<std::byte> guard(kGuardBytes);

  static std::mutex turn;
  const std::scoped_lock lock(turn);
  if (on_turn) on_turn(plan.variant);
  Context context;
  const Buffer workspace = allocate_exactly(poison.size(), p.device, context);
  plan.backend->copy(workspace.get(), poison.data(), poison.size(), p.device, context);
  context.workspace = {workspace.get(), poison.size()};
  const auto results = [&] {
    run(plan, p, context);
    Results collected = placed.collect(sample.call);
    if (!sample.gradients) return collected;
    for_each_written(*sample.gradients, [&](std::string_view /*name*/, const Tensor& gradient) {
      collected.gradients.push_back(placed.collect(gradient));
    });
    return collected;
  };
  Runs runs;
  runs.first = results();
  if (depth == Depth::full) runs.second = results();
  plan.backend->copy(guard.data(), workspace.get() + bytes, guard.size(), p.device, context);
  runs.overran_workspace = std::ranges::count(guard, kPoison) != kGuardBytes;
  return runs;
}

}  // namespace

Call placed_call(Call call, const Place& place) {
  for_each_input(call, [&](std::string_view /*name*/, Tensor& input) { input = place(input); });
  for_each_output(call, [&](Tensor& output) { output = place(output); });
  return call;
}

std::map<Operation, Examiner>& examiners() {
  static std::map<Operation, Examiner> all{
      {Operation::attention,
       {[](const Sample& sample, const Place& place) {
          return std::make_shared<const Problem>(validate(placed_call(sample.call, place)));
        },
        [](const Sample& sample, int64_t effort) {
          return std::function(Judge(sample.call, effort));
        }}},
      {Operation::backward, backward_examiner()}};
  return all;
}

Refusal refusal_of(const Route& route, Device device, const Sample& sample) {
  // Routes judge addresses only by their alignment, which placing keeps.
  const auto as_if_placed = [&](Tensor array) {
    array.device = device;
    return array;
  };
  try {
    const auto posed = examiners().at(route.operation).pose(sample, as_if_placed);
    return posed ? refusal(route, *posed) : "it computes another operation";
  } catch (const Error& error) {
    // A whole back end can refuse a dtype.
    if (error.kind() != ErrorKind::unsupported) throw;
    return error.what();
  }
}

std::vector<Variant> variants_of(const Route& route, const Problem& problem, Depth depth) {
  std::vector all{own_variant(route, problem, {})};
  if (problem.batch_invariant || problem.query_tokens() == 0) return all;
  for (const Variant variant : listed_variants(route, problem, {})) {
    if (variant != all.front()) all.push_back(variant);
  }
  if (depth == Depth::full) return all;
  Random random(int64_t{problem.max_queries} * problem.heads + problem.max_keys + problem.d);
  return {random.pick(all)};
}

Outcome try_route(const Route& route, Device device, const Sample& sample, int64_t effort,
                  const std::function<void(Variant)>& on_turn, Depth depth) {
  Outcome outcome;
  outcome.refusal = refusal_of(route, device, sample);
  if (outcome.refusal) return outcome;
  const Examiner& examiner = examiners().at(route.operation);
  const auto judge = examiner.judge(sample, effort);
  std::string verdicts;
  std::string details;
  try {
    const Placement placed(sample.memory, device);
    const std::shared_ptr<const Problem> posed = examiner.pose(sample, std::cref(placed));
    const Problem& problem = *posed;
    for (const Variant variant : variants_of(route, problem, depth)) {
      verdicts += fmt::format(" ({},{})", variant.tile, variant.splits);
      const Plan plan{&backend_for(device.kind), &route, variant};
      const Runs runs = runs_of(plan, problem, placed, sample, on_turn, depth);
      Finding finding = judge(runs.first);
      if (runs.second && runs.second != runs.first)
        finding.failure += "\n  a second run gave other bits";
      if (runs.overran_workspace) finding.failure += "\n  memory after the workspace was written";
      verdicts += finding.failure.empty() ? "ok" : "WRONG";
      if (details.empty()) details = finding.failure;
      outcome.error = std::max(outcome.error, finding.error);
    }
  } catch (const Error& error) {
    verdicts += "THREW";
    details += fmt::format("\n  {}", error.what());
    outcome.device_failed = error.kind() == ErrorKind::device;
  }
  if (!details.empty()) {
    outcome.failure =
        fmt::format("{}\n  variants (tile,splits):{}{}", describe(sample.spec), verdicts, details);
  }
  return outcome;
}

}  // namespace foveal::verify
