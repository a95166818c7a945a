// The layers of a model differ only in their addresses, so the first one plans for all.
#include "dispatch/kept_plans.hpp"

#include <algorithm>
#include <bit>

#include "core/operands.hpp"
#include "core/settings.hpp"
#include "core/step.hpp"
#include "platform/per_thread.hpp"
#include "tuning/memo.hpp"

namespace foveal {
namespace {

/// Shapes that change with every token must not pile up.
constexpr size_t kMostPlans = 32;

/// Writes down every fact that a plan can depend on. It goes by the table of options, so a new
/// option is part of it.
class KindOfCall {
 public:
  KindOfCall(const Call& call, const Problem& p, const Context& context) {
    constexpr size_t kUsualFacts = 128;
    facts.reserve(kUsualFacts);
    addresses_.reserve(kUsualFacts);
    add(p.device.kind, p.device.index, p.operation, p.max_queries, p.expected_queries);
    add(call.lse.has_value(), reinterpret_cast<int64_t>(&settings_in_force()));
    // These rise when tuning or `foveal doctor` changes what it has stored.
    add(tuning::generation.load(), tuning::revision.load());
    add(backend_for(p.device.kind).threads(context));
    for_each_option([&](const Option&, const auto& field) { add_option(field); }, call);
    for_each_input(call, [&](std::string_view, const Tensor& input) { add_array(input); });
    for_each_output(call, [&](const Tensor& output) { add_array(output); });
  }

  Step::State::Kind facts;

 private:
  template <class... Integers>
  void add(Integers... numbers) {
    (facts.push_back(static_cast<int64_t>(numbers)), ...);
  }

  /// Of an address, routes see only its alignment and which other array starts there.
  void add_array(const Tensor& t) {
    const auto address = reinterpret_cast<std::uintptr_t>(t.data);
    const auto twin = std::ranges::find(addresses_, address) - addresses_.begin();
    addresses_.push_back(address);
    add(t.dtype, t.rank, address % kWorkspaceAlignment, twin);
    facts.insert(facts.end(), t.shape.begin(), t.shape.begin() + t.rank);
    facts.insert(facts.end(), t.strides.begin(), t.strides.begin() + t.rank);
  }

  // For options that are arrays, these overloads add only which of them are given.
  void add_option(const Tensor& /*array*/) {}
  void add_option(const OutRotary& /*arrays*/) {}
  void add_option(const QkvBias& bias) { add(!bias.q, !bias.k, !bias.v); }
  void add_option(const Segment& extra) {
    add(!extra.k.scales, !extra.k.global_scale, !extra.v.scales, !extra.v.global_scale);
  }
  void add_option(const BlockMask& mask) {
    add(mask.queries, mask.keys, mask.block_queries, mask.block_keys, !mask.bits);
  }
  void add_option(bool flag) { add(flag); }
  void add_option(int64_t number) { add(number); }
  void add_option(double number) { add(std::bit_cast<int64_t>(number)); }
  void add_option(DType dtype) { add(dtype); }
  void add_option(Window window) { add(window.before, window.after); }
  void add_option(const std::string& text) {
    add(text.size());
    facts.insert(facts.end(), text.begin(), text.end());
  }
  void add_option(const decltype(Call::q_start)& q_start) {
    const int64_t* position = std::get_if<int64_t>(&q_start);
    add(q_start.index(), position != nullptr ? *position : 0);
  }
  template <class T>
  void add_option(const std::optional<T>& option) {
    add(option.has_value());
    if (option) add_option(*option);
  }

  std::vector<std::uintptr_t> addresses_;
};

struct ThreadsPlans {
  decltype(Step::State::plans) plans;
};

}  // namespace

Plan kept_plan(const Call& call, const Problem& problem, const Context& context) {
  // CUDA has the most routes to ask, and their bids see no array's values.
  if (context.step == nullptr && problem.device.kind != DeviceKind::cuda)
    return plan(problem, call.route, context);
  auto& plans = context.step != nullptr ? context.step->state().plans
                                        : platform::per_thread<ThreadsPlans>().plans;
  KindOfCall kind(call, problem, context);
  for (const auto& [facts, kept] : plans) {
    if (facts == kind.facts) return kept;
  }
  const Plan made = plan(problem, call.route, context);
  if (plans.size() == kMostPlans) plans.clear();
  plans.emplace_back(std::move(kind.facts), made);
  return made;
}

}  // namespace foveal
