// Estimates of a problem's seconds on one core. They rank the routes and decide how many threads
// are worth waking.
#pragma once

#include "core/problem.hpp"

namespace foveal::cpu {

struct Prices {
  /// For each channel of a key: once to fetch it, and once for each row that reads it.
  double fetch = 0;
  double product = 0;
  /// For each score, each row and each key head of a sequence.
  double score = 0;
  double row = 0;
  double head = 0;
  /// A head's rows, keys and channels are rounded up to multiples of these.
  int row_multiple = 1;
  int key_multiple = 1;
  int channel_multiple = 1;
};

/// The most keys that one query visits in a sequence of `keys`.
int keys_per_query(const Problem& p, int keys);

/// From the shapes alone, so that neither the route nor its workspace changes as a cache fills.
double seconds_when_full(const Problem& p, const Prices& prices);

double seconds_now(const Problem& p, const Prices& prices);

}  // namespace foveal::cpu
