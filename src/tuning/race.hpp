// The tuner's decisions, for GEMM algorithms and for routes alike.
#pragma once

#include <functional>

#include "core/backend.hpp"

namespace foveal::tuning {

double steady_seconds();

/// Candidate 0 is the incumbent: what runs without tuning.
struct Race {
  size_t candidates = 0;
  /// Runs a candidate once and says what is wrong with its result. It may throw an `Error`.
  std::function<Refusal(size_t)> warm_up;
  /// The seconds of one run. It may throw an `Error`.
  std::function<double(size_t)> time;
  /// No candidate is started unless it, and the final, are expected to end within these seconds.
  double time_limit = 0;
  std::function<void(int done, int total)> progress{};
  std::function<double()> now = steady_seconds;
};

struct Lap {
  std::optional<double> seconds{};
  /// Why there are no seconds.
  std::string skipped{};
};

struct Outcome {
  std::vector<Lap> laps;
  size_t winner = 0;
  double seconds = 0;
};

/// The incumbent wins unless the fastest challenger beats it again, in a final where they take
/// turns. If the incumbent fails, nothing else is tried.
Outcome race(const Race& race);

/// Prints the line of the setting `tuning_log`, if that is on. The incumbent must have a time.
void log_outcome(std::string_view shape, const Outcome& outcome,
                 const std::function<std::string(size_t)>& name_of);

}  // namespace foveal::tuning
