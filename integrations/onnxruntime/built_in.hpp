// ONNX Runtime's own kernel for a node, which gets the runs that Foveal refuses. So registering the
// library breaks no model that the runtime's kernels can run.
#pragma once

#include <memory>
#include <vector>

#include "runtime.hpp"

namespace foveal::ort {

/// What is needed to make that kernel. The C API cannot list a node's attributes.
struct Signature {
  const char* domain;
  /// Zero if the runtime has no kernel.
  int version;
  /// The name of the first input's type.
  const char* type;
  std::span<const char* const> attributes;
};

/// The sizes of one run. The built-in kernel cannot allocate its outputs, and trusts these.
struct Sizes {
  std::int64_t batch = 0;
  std::int64_t queries = 0;
  /// Past and new.
  std::int64_t keys = 0;
  /// Of the present.
  std::int64_t capacity = 0;
  std::int64_t heads = 0;
  std::int64_t kv_heads = 0;
  std::int64_t d = 0;
  std::int64_t dv = 0;
  /// The output is [b, heads, s, dv] and not [b, s, heads * dv].
  bool is_heads_first = false;
  /// Of the present: 2 where a byte holds two.
  std::int64_t channels_per_element = 1;
  /// The keys and the values are the halves of one output.
  bool has_one_present = false;
};

class BuiltIn {
 public:
  BuiltIn(const OrtApi* api, const Definition& node, const char* name, const Signature& signature);

  /// False if there is no such kernel, or if it refuses the run too. `why` is for a trace.
  bool run(const Invocation& invocation, const Sizes& sizes, std::string_view why) const;
  /// Whether the node is f16, and the kernel takes only an invocation that is widened.
  [[nodiscard]] bool needs_f32() const { return needs_f32_; }

 private:
  const OrtApi* api_;
  Owned<OrtOp> kernel_;
  std::size_t inputs_;
  /// Which of the node's outputs have a name.
  std::vector<bool> outputs_;
  ONNXTensorElementDataType element_;
  bool needs_f32_ = false;
};

}  // namespace foveal::ort
