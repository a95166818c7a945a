#pragma once

#include <onnxruntime_c_api.h>

namespace foveal::ort {

/// ONNX Runtime gives a domain with custom operators version 1000 in a model that does not import
/// it, and then finds none of its own operators there. Its optimizer makes com.microsoft nodes in
/// most models, so those that do not import that domain need a library which leaves it alone.
enum class Domains { all, standard };

OrtStatus* register_operators(OrtSessionOptions* options, const OrtApiBase* base, Domains wanted);

}  // namespace foveal::ort
