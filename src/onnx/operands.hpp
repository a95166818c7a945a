// What the operators share: views of ONNX's layouts, and the cache that a node extends.
#pragma once

#include <vector>

#include "core/argument.hpp"
#include "core/buffer.hpp"
#include "cpu/unfused_scores.hpp"
#include "foveal/attention.hpp"
#include "foveal/onnx.hpp"

namespace foveal::onnx {

inline constexpr int64_t kAny = Argument::kAny;

/// `count` entries of an axis.
Tensor slice(Tensor t, int axis, int64_t first, int64_t count);
/// [b, s, h, d] as [b, h, s, d], or back.
Tensor swap_heads(Tensor t);
/// Makes two axes of the last one. `name` and `attribute` are for the error if it does not divide.
Tensor split_heads(std::string_view name, Tensor t, std::string_view attribute, int64_t heads);

/// A node's operands, in the terms of a `Call`.
struct Operands {
  /// [b, s, h, d].
  Tensor q;
  /// The new tokens, [b, l, hkv, d].
  Tensor k;
  Tensor v;
  /// [b, hkv, capacity, d].
  std::optional<Tensor> past_key{};
  std::optional<Tensor> past_value{};

  [[nodiscard]] int64_t batch() const { return q.shape[0]; }
  [[nodiscard]] int64_t queries() const { return q.shape[1]; }
  [[nodiscard]] int64_t heads() const { return q.shape[2]; }
  [[nodiscard]] int64_t new_keys() const { return k.shape[1]; }
  [[nodiscard]] int64_t past_capacity() const { return past_key ? past_key->shape[2] : 0; }

  /// Checks that they fit together.
  void check() const;
  /// With a [b, s, hidden] output, a present with room for `capacity` tokens and `keys` scores.
  [[nodiscard]] Outputs layouts(int64_t capacity, int64_t keys) const;
  /// Checks the outputs against their layouts, and that only a present shares memory, with its
  /// past.
  void check(const Outputs& outputs, const Outputs& layouts) const;
};

bool is_same_memory(const Tensor& a, const Tensor& b);

/// Copies and scratch memory on a node's device.
class Workbench {
 public:
  Workbench(Device device, const Context& context);

  /// Uninitialized, and released with the workbench.
  Tensor scratch(DType dtype, std::initializer_list<int64_t> shape);
  /// The output if it is given, else scratch memory in its layout.
  Tensor output_or_scratch(const std::optional<Tensor>& output,
                           const std::optional<Tensor>& layout);

  /// `out = a + b`, of which either may be absent or broadcast. `out` has four axes.
  void sum(const Tensor& out, const std::optional<Tensor>& a,
           const std::optional<Tensor>& b = {}) const;
  /// `out = a`, and `term` more where an int32 mask is not positive or, if it has one axis, from
  /// each sequence's length on.
  void pad(const Tensor& out, const std::optional<Tensor>& a, const Tensor& mask, float term) const;
  /// Fills `present` with `past`, unless it is that, and writes `fresh + bias` from token `first`.
  /// `fresh` is [b, l, hkv, d] and `bias` [hkv, d].
  void extend(const Tensor& present, const std::optional<Tensor>& past, int64_t first,
              const Tensor& fresh, const std::optional<Tensor>& bias = {}) const;

  /// A copy of the host's [b, s, heads, d] with an RMS norm of each row. `name` is the weight's.
  Tensor normalized(const Tensor& x, std::string_view name, const Tensor& weight, double epsilon);

 private:
  [[nodiscard]] SumProblem sum_into(const Tensor& out, const std::optional<Tensor>& a) const;

  Device device_;
  const Backend& backend_;
  const Context& context_;
  std::vector<Buffer> buffers_;
};

using cpu::write_scores;

}  // namespace foveal::onnx
