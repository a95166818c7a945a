#pragma once

#include <map>

#include "dispatch/planner.hpp"
#include "verify/judge.hpp"
#include "verify/sample.hpp"

namespace foveal::verify {

struct Outcome {
  /// If set, nothing ran.
  Refusal refusal;
  /// The case, the variant and what is wrong. Empty if all is right.
  std::string failure;
  /// The largest `Finding::error` among the variants.
  double error = 0;
  /// The device reported a fault, so later results on it mean nothing.
  bool device_failed = false;
};

enum class Depth {
  /// Every variant, twice.
  full,
  /// One variant, once, for devices that are very slow. Calls of other sizes meet other variants.
  brief,
};

/// Gives an array of a sample as it is on a device.
using Place = std::function<Tensor(Tensor)>;

/// All that the suite and `foveal doctor` have to know of an operation.
struct Examiner {
  /// Its problem on a sample's arrays, wherever those are placed. Null if the sample lacks some.
  std::shared_ptr<const Problem> (*pose)(const Sample&, const Place&);
  /// What judges its results for a sample.
  std::function<Finding(const Results&)> (*judge)(const Sample&, int64_t effort);
  /// Its sample for a case of attention.
  Sample (*sample)(const Case&) = [](const Case& c) { return Sample(c); };
};

/// The call with each of its arrays placed.
Call placed_call(Call call, const Place& place);

std::map<Operation, Examiner>& examiners();

/// Why the route would decline the sample on that device.
Refusal refusal_of(const Route& route, Device device, const Sample& sample);

/// The route's own choice, then its other variants.
std::vector<Variant> variants_of(const Route& route, const Problem& problem, Depth depth);

/// Runs a sample on a route: the results must be right, and those of a second run must have the
/// same bits. Threads may share a device; they take turns, and `on_turn` hears whose it is.
Outcome try_route(const Route& route, Device device, const Sample& sample,
                  int64_t effort = Judge::kDefaultEffort,
                  const std::function<void(Variant)>& on_turn = {}, Depth depth = Depth::full);

}  // namespace foveal::verify
