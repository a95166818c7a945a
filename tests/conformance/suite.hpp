// The fixtures of the conformance suite. They walk the lists of back ends and routes.
//
//   FOVEAL_TEST_SCALE=0.1         runs that share of the cases, for sanitizers and emulators
//   FOVEAL_TEST_BRIEF=1           runs a case once on one variant, and not twice on every one
//   FOVEAL_TEST_CASE='seed=17 '   runs only the cases whose line contains the text
//   FOVEAL_TEST_TRACE=1           runs one case at a time and prints it first, to find a crash
//   FOVEAL_TEST_PATIENCE=60       seconds that a GPU may take over one case, 10 by default
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <map>

#include "verify/trial.hpp"

namespace foveal::verify {

using Cases = std::vector<Case>;
/// Changes the values in a sample before it runs.
using Edit = std::function<void(Sample&)>;

inline constexpr std::array kFloats{DType::f16, DType::bf16, DType::f32};

struct Target {
  const Backend* backend = nullptr;
  /// Null in tests of a whole back end.
  const Route* route = nullptr;
};

void PrintTo(const Target& target, std::ostream* out);

std::vector<Target> every_route(Operation operation = Operation::attention);
std::vector<Target> every_route_on(DeviceKind kind);
std::vector<Target> every_backend();
/// The route's or back end's name, with _ for dots.
std::string target_name(const testing::TestParamInfo<Target>& info);

/// `count` times FOVEAL_TEST_SCALE, and at least 1.
int scaled(int count);

/// By FOVEAL_TEST_BRIEF.
Depth depth();

/// The case in each of f16, bf16 and f32.
Cases in_each_dtype(const Case& c);

/// The message of the `Error` that `work` throws. Empty if it throws none.
std::string message_thrown_by(const std::function<void()>& work);
/// Waits for the devices, and takes the fault that a kernel has reported. Empty if there is none.
std::string reported_fault();

/// Skips the test where the device is absent.
class OnDevice : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;
  /// Fails on a fault report that the test left, and names the case that broke the device.
  void TearDown() override;

  [[nodiscard]] static const Route& route() { return *GetParam().route; }
  [[nodiscard]] static const Backend& backend() { return *GetParam().backend; }
  [[nodiscard]] static Device device() { return {backend().kind(), 0}; }
  [[nodiscard]] static bool on_gpu() { return device().kind != DeviceKind::cpu; }
  /// Whether the device gets the larger cases: it is a GPU, and not a software model of one.
  [[nodiscard]] static bool is_fast();

  /// Tells the watchdog what runs next.
  static void announce(const std::string& what);
  /// Expects the results of a sample to be right.
  static void expect_right(const Sample& sample, const Results& results);
};

class Routes : public OnDevice {
 protected:
  /// Reports the failures, and skips a test whose cases were all declined.
  void TearDown() override;

  /// Judges a share of the cases by FOVEAL_TEST_SCALE, on several threads.
  void check(const Cases& cases, const Edit& edit = {});
  /// Judges all of them.
  void check_all(const Cases& cases, const Edit& edit = {});
  /// For tests that run a sample themselves. Counts it as run or declined.
  bool accepts(const Sample& sample);
  /// The sample's call on the device, forced onto the route.
  static Call forced(const Placement& placed, const Sample& sample);

  [[nodiscard]] int accepted() const { return accepted_; }
  [[nodiscard]] std::string refusals() const;

 private:
  void count(const Outcome& outcome);

  int accepted_ = 0;
  double worst_error_ = 0;
  std::map<std::string, int> refusals_;
  std::vector<std::string> failures_;
};

class Backends : public OnDevice {
 protected:
  /// Runs random calls through the public API, with arrays on `home`.
  static void check_public_calls(Device home, int count);
};

}  // namespace foveal::verify
