// What a browser has in place of a host's back ends and files: one device, and nothing stored.
#include "core/passes.hpp"
#include "tuning/winners.hpp"
#include "webgpu/backend.hpp"

namespace foveal {

std::span<const Backend* const> backends() {
  static const std::array all{&webgpu::backend()};
  return all;
}

Evidence evidence_on(const Route& route, Device /*device*/) { return route.evidence; }

tuning::Winner tuning::stored_winner(const Problem& /*problem*/, std::string_view /*forced_route*/,
                                     const Context& /*context*/) {
  return {};
}

}  // namespace foveal
