// A tensor with the name that errors call it by: checks on it, and the views that routes read.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>

#include "core/problem.hpp"

namespace foveal {

class Argument {
 public:
  /// Stands for any size in an expected shape.
  static constexpr int64_t kAny = -1;

  /// Checks that the tensor is well formed and on `device`, which is where `anchor` is.
  Argument(std::string_view name, const Tensor& tensor, Device device,
           std::string_view anchor = "q");

  [[nodiscard]] const Tensor& tensor() const { return *tensor_; }
  /// Negative axes count from the end. An axis that broadcasting would add has size 1.
  [[nodiscard]] int size(int axis) const;
  /// The last axis, which must be within the limit on head sizes.
  [[nodiscard]] int head_size() const;

  const Argument& expect_dtype(std::initializer_list<DType> allowed) const;
  /// `axes` names the expected axes, as in "[b, sq, h, d]".
  const Argument& expect_shape(std::span<const int64_t> shape, std::string_view axes) const;
  const Argument& expect_shape(std::initializer_list<int64_t> shape, std::string_view axes) const {
    return expect_shape(std::span(shape.begin(), shape.size()), axes);
  }
  const Argument& expect_broadcast(std::span<const int64_t> shape, std::string_view axes) const;
  /// For outputs.
  const Argument& expect_distinct_elements() const;
  const Argument& expect_apart_from(std::string_view other_name, const Tensor& other) const;

  /// Axes are aligned at the end, as in broadcasting.
  template <int Rank>
  [[nodiscard]] View<Rank> view() const {
    View<Rank> view;
    view.data = static_cast<std::byte*>(tensor_->data);
    view.dtype = tensor_->dtype;
    view.present = true;
    for (int axis = 0; axis < Rank; ++axis) view.strides[axis] = byte_stride(axis - Rank);
    return view;
  }
  [[nodiscard]] Rows rows() const;
  /// The rows of a key or value tensor, with the scales of a quantized one.
  [[nodiscard]] Rows cache_rows(std::string_view scales_name, const std::optional<Tensor>& scales,
                                const std::optional<Tensor>& global_scale = {}) const;

 private:
  void read_scale_bytes(std::string_view scales_name, const std::optional<Tensor>& scales,
                        Rows& cache) const;
  [[nodiscard]] int64_t byte_stride(int axis_from_end) const;

  std::string_view name_;
  const Tensor* tensor_;
};

}  // namespace foveal
