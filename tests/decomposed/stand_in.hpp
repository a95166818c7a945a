// How a test steers and observes the CPU stand-in for hipBLASLt.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace foveal::verify {

struct StandIn {
  enum class Fault {
    none,
    unusable,  ///< Its heuristic result has a bad state.
    fails,
    writes_nothing,
    one_wrong_element,
  };
  struct Candidate {
    /// What a run adds to `clock`.
    double seconds = 1e-3;
    std::size_t workspace_bytes = 0;
    Fault fault = Fault::none;
  };

  std::vector<Candidate> candidates{{}};
  bool multiplies_bf16 = true;
  int version = 1100;

  double clock = 0;
  double multiplications = 0;
  /// The candidate of each run.
  std::vector<int> runs{};
  int candidates_wanted = 0;
  /// Descriptions that are not destroyed yet.
  int live_objects = 0;
  /// Every misuse of the interface.
  std::string complaints{};
};

extern "C" __attribute__((visibility("default"))) StandIn* foveal_stand_in();

}  // namespace foveal::verify
