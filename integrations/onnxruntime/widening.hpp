// ONNX Runtime runs an f16 node for which it has only an f32 kernel between casts. It adds none
// around Foveal's operators, so they make those casts themselves where they need f32.
#pragma once

#include <map>

#include "runtime.hpp"

namespace foveal::ort {

/// The runtime's own Cast kernels, for one node.
class Casts {
 public:
  Casts(const OrtApi* api, const Definition& node);

  /// From f16 to f32, or back.
  void run(OrtKernelContext* context, const OrtValue* from, OrtValue* to) const;

 private:
  const OrtApi* api_;
  Owned<OrtOp> to_f32_;
  Owned<OrtOp> to_f16_;
};

/// The f32 copies of one run's f16 inputs and outputs.
class Widening {
 public:
  Widening(const OrtApi* api, OrtKernelContext* context, const Casts& casts)
      : api_(api), context_(context), casts_(casts) {}

  /// Each returns a value of another dtype as it is.
  const OrtValue* of_input(const OrtValue* value);
  OrtValue* of_output(OrtValue* value);

  /// Fills the outputs from their copies.
  void finish() const;

 private:
  /// Uninitialized. Null unless the value is f16.
  [[nodiscard]] Owned<OrtValue> copy_of(const OrtValue* value) const;

  const OrtApi* api_;
  OrtKernelContext* context_;
  const Casts& casts_;
  std::map<const OrtValue*, Owned<OrtValue>> inputs_;
  std::map<OrtValue*, Owned<OrtValue>> outputs_;
};

}  // namespace foveal::ort
