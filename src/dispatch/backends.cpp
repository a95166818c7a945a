// The one place that knows every back end.
#include <array>
#include <map>

#include "core/backend.hpp"
#include "core/fail.hpp"
#include "foveal/metal.hpp"
#ifndef __EMSCRIPTEN__
#include "cpu/backend.hpp"
#endif
#ifdef FOVEAL_WITH_CUDA
#include "cuda/backend.hpp"
#endif
#ifdef FOVEAL_WITH_WEBGPU
#include "webgpu/backend.hpp"
#endif
#ifdef FOVEAL_WITH_HIP
#include "hip/backend.hpp"
#endif
#ifdef FOVEAL_WITH_METAL
#include "metal/backend.hpp"
#endif

namespace foveal {
namespace {

[[noreturn]] void refuse_left_out(DeviceKind kind) {
  // The build writes the list.
  std::map<DeviceKind, std::string> reasons{
#ifndef __EMSCRIPTEN__
#include "left_out.inc"
#endif
  };
  fail(ErrorKind::unsupported, "this build of Foveal has no {} back end{}{}", name(kind),
       reasons[kind].empty() ? "" : ": ", reasons[kind]);
}

}  // namespace

std::span<const Backend* const> backends() {
  static const std::array all{
#ifndef __EMSCRIPTEN__
      &cpu::backend(),
#endif
#ifdef FOVEAL_WITH_CUDA
      &cuda::backend(),
#endif
#ifdef FOVEAL_WITH_WEBGPU
      &webgpu::backend(),
#endif
#ifdef FOVEAL_WITH_HIP
      &hip::backend(),
#endif
#ifdef FOVEAL_WITH_METAL
      &metal::backend(),
#endif
  };
  return all;
}

const Backend& backend_for(DeviceKind kind) {
  for (const Backend* backend : backends()) {
    if (backend->kind() == kind) return *backend;
  }
  refuse_left_out(kind);
}

#ifndef FOVEAL_WITH_METAL
std::shared_ptr<std::byte> metal::borrow(void* /*buffer*/) { refuse_left_out(DeviceKind::metal); }
#endif

}  // namespace foveal
