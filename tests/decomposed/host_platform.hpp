// The decomposed route on the host: its jobs run as CTAs of one thread, and its GEMMs go through
// the hipBLASLt layer to the stand-in.
#pragma once

#include "core/route.hpp"
#include "decomposed/stand_in.hpp"

namespace foveal::verify {

struct Host {
  StandIn& library;
  bool is_capturing = false;
  /// The most that any softmax has been given.
  int64_t most_score_bytes = 0;
};

Host& host();
const Route& host_route();
/// Forgets what the route has asked the library, as a new process would.
void restart_host_platform();

}  // namespace foveal::verify
