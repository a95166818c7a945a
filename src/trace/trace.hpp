// What the entry points tell a trace.
#pragma once

#include "core/route.hpp"
#include "foveal/trace.hpp"

namespace foveal {

TracedCall describe(const Problem& p, const Route& route);
/// Reads the problem's arrays if they are on the host.
std::vector<std::string> hints_for(const Problem& p);

#ifdef __EMSCRIPTEN__
inline void trace_call(const Problem& /*p*/, const Plan& /*plan*/) {}
#else
/// Does nothing unless `is_tracing()`.
void trace_call(const Problem& p, const Plan& plan);
#endif

}  // namespace foveal
