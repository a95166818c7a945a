// Python arrays as tensors. What differs between frameworks is in foveal/_frameworks.py.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string_view>
#include <vector>

#include "foveal/foveal.hpp"
#include "gil.hpp"

namespace foveal::python {

namespace nb = nanobind;

/// The channels that a row of a quantized format is a multiple of.
std::int64_t block_channels(DType format);

struct Framework;
struct Memory;

/// An argument, with the dtypes to suggest when it has one that Foveal does not know. Where those
/// are "int32", "int32 or int64", "bool" or "f32 or q's dtype", it may also be a list, other
/// integers or f64.
struct Parameter {
  std::string_view name;
  const char* dtypes = "f32, f16 or bf16";
};

struct Result {
  nb::object array;
  Tensor tensor;
};

/// [b, s, h, d] as [b, h, s, d], or back.
inline Tensor swap_heads(Tensor x) {
  std::swap(x.shape[1], x.shape[2]);
  std::swap(x.strides[1], x.strides[2]);
  return x;
}

/// Whether it is a `foveal.Quantized`.
bool is_quantized(nb::handle array);
nb::handle quantized_type();

/// The arrays of one call, kept alive until it ends. The first that is read decides the stream,
/// the allocator and the kind of the results.
class Arrays {
 public:
  enum class Access { read, write };
  /// Of `screened` ones the caller has seen that they are not negated views, and it tends to their
  /// gradients.
  enum class Tensors { any, screened };

  explicit Arrays(Tensors tensors = Tensors::any) : tensors_(tensors) {}

  Tensor view(const Parameter& parameter, nb::handle array, Access access = Access::read);
  /// None is nothing.
  std::optional<Tensor> view_given(const Parameter& parameter, nb::handle array) {
    return array.is_none() ? std::nullopt : std::optional(view(parameter, array));
  }
  /// Also takes a `foveal.Quantized`.
  Cache view_cache(std::string_view name, nb::handle array, Access access = Access::read);

  /// Makes the results NumPy arrays, whatever the first array is.
  void return_numpy();
  /// An uninitialized result. Block formats are arrays of bytes.
  Result allocate(DType dtype, std::span<const std::int64_t> shape);
  /// One with an array's dtype, shape and order of axes. Only PyTorch has it.
  Result allocate_like(nb::handle array);
  /// Memory for the work that this call queues. It needs no GIL.
  Tensor scratch(DType dtype, std::span<const std::int64_t> shape);
  /// Runs `work(context)` without the GIL.
  template <class Work>
  void run(const Work& work) {
    Context context = this->context();
    try {
      const WithoutGil unlocked;
      work(context);
    } catch (const nb::python_error&) {
      // An interrupted call has written some of its results.
      mark_written();
      throw;
    }
    mark_written();
  }
  /// What keeps the memory of the viewed arrays alive.
  [[nodiscard]] const std::vector<nb::object>& kept() const { return kept_; }
  /// What to return for a result whose work has been queued.
  nb::object finish(const Result& result);

 private:
  Memory open(std::string_view name, nb::handle array, Access access);
  Memory open_exported(std::string_view name, const Framework& framework, nb::handle array);
  Memory open_admitted(std::string_view name, const Framework& framework, nb::handle array);
  nb::object empty(DType dtype, std::span<const std::int64_t> shape);
  [[nodiscard]] bool on_host() const { return device_.kind == DeviceKind::cpu; }
  Context context();
  void mark_written() const;

  InCall call_;
  Tensors tensors_;
  nb::handle first_;
  /// Set once the first array is known to be a plain one.
  std::optional<Tensor> first_layout_;
  const Framework* framework_ = nullptr;
  Device device_;
  void* stream_ = nullptr;
  std::vector<nb::object> kept_;
  /// Of the Metal buffers that `kept_` keeps alive, and of scratch memory.
  std::vector<std::shared_ptr<std::byte>> loans_;
  /// Those of `kept_` that the call writes, if their framework wants to know.
  std::vector<nb::handle> written_;
};

/// The quantized dtype that `format` names.
DType format_named(nb::handle format);
/// f32, f16 or bf16, by Foveal's name or NumPy's.
DType float_dtype_named(nb::handle dtype);

}  // namespace foveal::python
