#include "decomposed/hipblaslt.hpp"

namespace foveal::decomposed {

std::unique_ptr<GemmLibrary> open_hipblaslt(const char* file) {
  return std::make_unique<LtLibrary<HipblasLt>>(file);
}

}  // namespace foveal::decomposed
