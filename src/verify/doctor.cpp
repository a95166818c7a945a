#include "verify/doctor.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "dispatch/doctor_records.hpp"
#include "verify/trial.hpp"

namespace foveal {
namespace verify {
namespace {

constexpr int kCasesWanted = 100;
/// Enough draws for a route that accepts few of them.
constexpr uint64_t kMostDraws = 2000;
constexpr size_t kMostFailures = 10;
constexpr int64_t kEffort = Judge::kDefaultEffort / 2;

/// What the draws reach seldom or never: a rescaled output, narrow and wide, and DeepSeek V4.
std::vector<Case> rare_cases() {
  return {{.queries = 40, .keys = 700, .heads = 2, .d = 128, .dtype = DType::bf16, .rising = true},
          {.queries = 5, .keys = 300, .heads = 4, .d = 512, .rising = true},
          {.keys = 300,
           .heads = 16,
           .d = 512,
           .dtype = DType::bf16,
           .k_dtype = DType::fp8_bf16,
           .cache = Cache::paged,
           .indices = 128,
           .extra = 65,
           .sinks = true,
           .rotary = 32,
           .sharing = Sharing::v_in_k}};
}

}  // namespace

Checkup examine(const Route& route, Device device) {
  Checkup checkup{.device = device, .failures = {}};
  const Examiner& examiner = examiners().at(route.operation);
  const auto goes_on_after = [&](const Case& c) {
    const Outcome outcome = try_route(route, device, examiner.sample(c), kEffort);
    if (!outcome.refusal) ++checkup.cases;
    if (!outcome.failure.empty()) checkup.failures.push_back(outcome.failure);
    checkup.error = std::max(checkup.error, outcome.error);
    return !outcome.device_failed && checkup.failures.size() < kMostFailures;
  };
  if (!std::ranges::all_of(typical_cases(), goes_on_after)) return checkup;
  if (!std::ranges::all_of(rare_cases(), goes_on_after)) return checkup;
  for (uint64_t seed = 0; seed < kMostDraws && checkup.cases < kCasesWanted; ++seed) {
    if (!goes_on_after(draw_case(seed))) break;
  }
  return checkup;
}

}  // namespace verify

namespace {

std::pair<const Route*, Device> runnable(std::string_view route_name, int device_index) {
  const auto [backend, route] = find_route(route_name);
  const Device device{backend->kind(), device_index};
  Refusal refusal = route->unavailable(device);
  if (!refusal && (device_index < 0 || device_index >= std::ssize(backend->device_names()))) {
    refusal = fmt::format("there is no device {}", device_index);
  }
  if (refusal) {
    fail(ErrorKind::unsupported, "{} cannot run on {}: {}", route_name, name(device), *refusal);
  }
  return {route, device};
}

}  // namespace

Checkup check_route(std::string_view route, int device_index) {
  const auto [found, device] = runnable(route, device_index);
  return verify::examine(*found, device);
}

void record_check(std::string_view route, int device_index, bool passed) {
  const auto [found, device] = runnable(route, device_index);
  store_record(*found, device, passed);
}

bool has_passed(std::string_view route, int device_index) {
  const auto [found, device] = runnable(route, device_index);
  return load_record(*found, device);
}

}  // namespace foveal
