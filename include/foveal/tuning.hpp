// Choosing a route and its variant by measurement. docs/guide/tuning.md describes it.
#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "foveal/attention.hpp"

namespace foveal {

struct TuneOptions {
  /// Seconds after which no further candidate is started.
  double time_limit = 10;
  /// Told how many candidates are done. An exception from it ends the tuning and stores nothing.
  std::function<void(int done, int total)> progress{};
};

struct Candidate {
  std::string route;
  /// The variant, in the route's own numbering.
  int tile = 0;
  int splits = 1;
  /// Of one call. Absent if the candidate was skipped, and `skipped` then says why.
  std::optional<double> seconds{};
  std::string skipped{};
};

struct Tuning {
  /// The first is what an untuned call runs.
  std::vector<Candidate> candidates;
  std::size_t winner = 0;
  /// What the tuning took.
  double seconds = 0;
  /// Whether the winner reached the cache folder. If not, only this process knows it.
  bool saved = false;
};

/// Times every variant of every route that may serve the call, or of the route that it forces, and
/// stores the winner for calls like it. It writes to none of the call's arrays, and needs no `out`.
FOVEAL_API Tuning tune(const Call& call, const Context& context = {},
                       const TuneOptions& options = {});

/// Removes every stored winner, from this process and from the cache folder.
FOVEAL_API void clear_tuning();

}  // namespace foveal
