// Compiled for each of the two libraries.
#include "foveal/export.h"
#include "library.hpp"

namespace foveal::ort {

extern "C" FOVEAL_API OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                   const OrtApiBase* base) {
  return register_operators(options, base, Domains::FOVEAL_DOMAINS);
}

}  // namespace foveal::ort
