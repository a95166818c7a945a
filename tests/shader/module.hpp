// A module is one GPU's kernels, compiled for the model. It is loaded as a code object would be.
#pragma once

#include "foveal/tensor.hpp"
#include "shader/families.hpp"
#include "shader/kernels/arguments.h"
#include "shader/model.hpp"

#define FOVEAL_MODULE_EXPORT extern "C" __attribute__((visibility("default")))

namespace foveal::model {

/// A module exports one as `foveal_module`, and each kernel by its name.
struct Module {
  const char* gpu;
  DeviceKind kind;
  shader::Family family;
  Counts (*launch)(void* kernel, const void* arguments, kernels::Features, const Launch&);
};

}  // namespace foveal::model
