// Compiled for each of the two libraries.
#include "foveal/export.h"
#include "library.hpp"

namespace foveal::ort {

extern "C" FOVEAL_API Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) {
  return register_operators(options, base, Domains::FOVEAL_DOMAINS);
}

}  // namespace foveal::ort
