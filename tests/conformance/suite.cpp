#include "conformance/suite.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "conformance/watchdog.hpp"
#include "foveal/error.hpp"

namespace foveal::verify {
namespace {

constexpr size_t kFailuresShown = 4;

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

/// A faulted GPU fails every later call, which would bury the case that did it.
std::atomic<bool> device_failed = false;

bool takes_only_narrow_heads(const Route& route, Device device) {
  const auto declines = [&](int d) {
    return refusal_of(route, device, Sample({.queries = 8, .keys = 8, .d = d})).has_value();
  };
  return declines(64) && !declines(16);
}

/// Most cases have a head size of 64 or 128 only because those are common.
Case with_narrow_heads(Case c) {
  const bool must_be_wide = c.k_dtype == DType::fp8_bf16 || c.v_dtype == DType::fp8_bf16;
  if (must_be_wide || c.d != c.dv || (c.d != 64 && c.d != 128)) return c;
  c.d = c.dv = is_quantized(c.k_dtype) || is_quantized(c.v_dtype) ? 32 : c.d / 4;
  if (c.rotary) c.rotary = std::min(*c.rotary, c.d / 2);
  return c;
}

}  // namespace

std::vector<Target> every_route(Operation operation) {
  std::vector<Target> all;
  for (const Backend* backend : backends()) {
    for (const Route& route : backend->routes()) {
      if (route.operation == operation) all.push_back({backend, &route});
    }
  }
  return all;
}

std::vector<Target> every_route_on(DeviceKind kind) {
  std::vector<Target> targets = every_route();
  std::erase_if(targets, [&](const Target& t) { return t.backend->kind() != kind; });
  return targets;
}

std::vector<Target> every_backend() {
  std::vector<Target> all;
  for (const Backend* backend : backends()) all.push_back({backend, nullptr});
  return all;
}

void PrintTo(const Target& target, std::ostream* out) {
  *out << (target.route != nullptr ? target.route->name : name(target.backend->kind()));
}

std::string target_name(const testing::TestParamInfo<Target>& info) {
  std::string label = testing::PrintToString(info.param);
  std::ranges::replace(label, '.', '_');
  return label;
}

int scaled(int count) {
  const std::string scale = setting("FOVEAL_TEST_SCALE");
  return std::max(1, static_cast<int>(count * (scale.empty() ? 1 : std::stod(scale))));
}

Depth depth() { return setting("FOVEAL_TEST_BRIEF").empty() ? Depth::full : Depth::brief; }

Cases in_each_dtype(const Case& c) {
  Cases cases;
  for (const DType dtype : kFloats) {
    Case& copy = cases.emplace_back(c);
    copy.dtype = dtype;
    if (c.k_dtype == c.dtype) copy.k_dtype = dtype;
    if (c.v_dtype == c.dtype) copy.v_dtype = dtype;
  }
  return cases;
}

std::string message_thrown_by(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

std::string reported_fault() { return message_thrown_by(foveal::check); }

bool OnDevice::is_fast() {
  const std::string device_name = backend().device_names().front();
  return on_gpu() && !device_name.starts_with("model of ") && !device_name.starts_with("llvmpipe");
}

void OnDevice::SetUp() {
  if (backend().device_names().empty()) GTEST_SKIP() << "no " << name(device().kind) << " device";
  if (on_gpu() && device_failed) GTEST_SKIP() << "the device failed in an earlier test";
  if (GetParam().route == nullptr) return;
  if (const Refusal refusal = route().unavailable(device())) GTEST_SKIP() << *refusal;
}

void OnDevice::TearDown() {
  if (on_gpu() && !device_failed) {
    EXPECT_EQ(reported_fault(), "") << "a valid call reported it";
  }
  if (on_gpu() && HasFailure()) {
    try {
      const Sample sample({});
      const Placement placed(sample.memory, device());
    } catch (const Error& error) {
      device_failed = true;
      ADD_FAILURE() << error.what() << "\nthe last case before the fault: " << last_watched();
    }
  }
  watch("", 0);
}

void OnDevice::announce(const std::string& what) {
  const std::string patience = setting("FOVEAL_TEST_PATIENCE");
  const int seconds = patience.empty() ? 10 : std::stoi(patience);
  watch(what, on_gpu() ? seconds : 0);
}

void OnDevice::expect_right(const Sample& sample, const Results& results) {
  const std::string failure = Judge(sample.call)(results).failure;
  if (!failure.empty()) ADD_FAILURE() << describe(sample.spec) << failure;
}

void Routes::count(const Outcome& outcome) {
  ++(outcome.refusal ? refusals_[*outcome.refusal] : accepted_);
  worst_error_ = std::max(worst_error_, outcome.error);
  if (!outcome.failure.empty() && !device_failed) failures_.push_back(outcome.failure);
  if (outcome.device_failed) device_failed = true;
}

bool Routes::accepts(const Sample& sample) {
  Outcome outcome;
  outcome.refusal = refusal_of(route(), device(), sample);
  count(outcome);
  announce(describe(sample.spec));
  return !outcome.refusal;
}

Call Routes::forced(const Placement& placed, const Sample& sample) {
  Call call = placed(sample.call);
  call.route = route().name;
  return call;
}

void Routes::check(const Cases& cases, const Edit& edit) {
  Cases kept = cases;
  Random random(cases.size());
  while (std::ssize(kept) > scaled(static_cast<int>(cases.size()))) {
    kept.erase(kept.begin() + random.between(0, static_cast<int>(kept.size()) - 1));
  }
  check_all(kept, edit);
}

void Routes::check_all(const Cases& cases, const Edit& edit) {
  const bool trace = !setting("FOVEAL_TEST_TRACE").empty();
  const std::string wanted = setting("FOVEAL_TEST_CASE");
  // A GPU's host has nothing to do but the reference.
  const int64_t effort = is_fast() ? 4 * Judge::kDefaultEffort : Judge::kDefaultEffort / 2;
  const bool narrow = takes_only_narrow_heads(route(), device());
  std::atomic<size_t> next = 0;
  std::mutex tally;
  const auto work = [&] {
    for (size_t i = next++; i < cases.size() && !(on_gpu() && device_failed); i = next++) {
      const Case c = narrow ? with_narrow_heads(cases[i]) : cases[i];
      const std::string line = describe(c);
      if (line.find(wanted) == std::string::npos) continue;
      if (trace) fmt::print(stderr, "{}\n", line);
      Outcome outcome;
      try {
        Sample sample = examiners().at(route().operation).sample(c);
        if (edit) edit(sample);
        const auto on_turn = [&](Variant variant) {
          announce(fmt::format("{}, variant ({},{})", line, variant.tile, variant.splits));
        };
        outcome = try_route(route(), device(), sample, effort, on_turn, depth());
      } catch (const std::exception& error) {
        outcome.failure = fmt::format("{}\n  is not a valid case: {}", line, error.what());
      }
      const std::scoped_lock lock(tally);
      count(outcome);
    }
  };
  std::vector<std::thread> helpers(
      trace ? 0 : std::clamp(std::thread::hardware_concurrency(), 1U, 16U) - 1);
  for (std::thread& helper : helpers) helper = std::thread(work);
  work();
  for (std::thread& helper : helpers) helper.join();
}

std::string Routes::refusals() const {
  std::string reasons;
  int shown = 0;
  for (const auto& [reason, count] : refusals_) {
    if (++shown <= 3) reasons += fmt::format("{} ({} cases); ", reason, count);
  }
  return reasons;
}

void Routes::TearDown() {
  if (IsSkipped()) return;
  if (!failures_.empty()) {
    // The shortest lines have the fewest options, and are the easiest to learn from.
    std::ranges::stable_sort(failures_, {},
                             [](const std::string& text) { return text.find('\n'); });
    std::string report = fmt::format("{} of {} cases failed", failures_.size(), accepted_);
    for (size_t i = 0; i < std::min(failures_.size(), 3 * kFailuresShown); ++i) {
      const std::string& failure = failures_[i];
      report += "\n" + (i < kFailuresShown ? failure : failure.substr(0, failure.find('\n')));
    }
    ADD_FAILURE() << report;
  }
  OnDevice::TearDown();
  if (accepted_ == 0 && !HasFailure()) GTEST_SKIP() << "declined: " << refusals();
  if (worst_error_ > 0 && !HasFailure() && !GTEST_FLAG_GET(brief)) {
    fmt::print("             {} cases, at most {:.2f} of the tolerance\n", accepted_, worst_error_);
  }
}

INSTANTIATE_TEST_SUITE_P(Conformance, Backends, testing::ValuesIn(every_backend()), target_name);
INSTANTIATE_TEST_SUITE_P(Conformance, Routes, testing::ValuesIn(every_route()), target_name);

}  // namespace foveal::verify
