// One dispatch of a kernel, with its parameters by name and its arrays by address.
#pragma once

#include "core/problem.hpp"
#include "webgpu/driver.hpp"
#include "webgpu/shader.hpp"

namespace foveal::webgpu {

struct Gpu;

/// The indices `lo <= i < hi` of an axis.
struct Range {
  int lo = 0;
  int hi = 0;

  [[nodiscard]] int size() const { return hi - lo; }
};

inline constexpr Range kOnly{0, 1};

/// The part of an array that a dispatch may touch.
struct Region {
  Region() = default;

  template <int Rank>
  Region(const View<Rank>& view, const std::array<Range, size_t{Rank}>& ranges)
      : data(view.data),
        dtype(view.dtype),
        present(view.present),
        is_empty(view.data == nullptr),
        end(stride_bytes(view.dtype)) {
    for (int axis = 0; axis < Rank; ++axis) extend(axis, view.strides[axis], ranges[axis]);
  }

  /// Whole rows, by outer index, token and head.
  Region(const Rows& rows, int channels, const std::array<Range, 3>& ranges);

  static Region of_bytes(std::byte* data, int64_t bytes);

  [[nodiscard]] int64_t bytes() const { return present && !is_empty ? end - begin : 0; }

  std::byte* data = nullptr;
  std::array<int64_t, 4> strides{};
  DType dtype = DType::f32;
  bool present = false;
  bool is_empty = false;
  /// Whether it gets the first of the side bindings, whatever its size.
  bool leads = false;
  /// Byte offsets from `data`.
  int64_t begin = 0;
  int64_t end = 0;

 private:
  void extend(int axis, int64_t stride, Range range);
};

/// Any of the three side bindings. Where those do not suffice, the smallest arrays are copied into
/// one of them.
inline constexpr Binding kSide = kSide1;

class Launch {
 public:
  Launch(Kernel kernel, int64_t workgroups);

  /// Each adds a member to the kernel's `Params`. A kernel always gets the same ones in one order.
  void set(std::string_view name, int32_t value);
  void set(std::string_view name, uint32_t value);
  void set(std::string_view name, bool value) { set(name, value ? 1U : 0U); }
  void set(std::string_view name, float value);
  void set(std::string_view name, Range range);
  void set(std::string_view name, std::array<uint32_t, 2> pair);
  void set(std::string_view name, const Region& region, Binding binding = kSide);
  /// A `Store`, with its scales on the side unless they are written.
  void set(std::string_view name, const Rows& rows, int channels,
           const std::array<Range, 3>& ranges, Binding binding, Binding of_scales = kSide);

  /// By how many bytes the arrays are too large for their bindings, in all.
  [[nodiscard]] int64_t excess(const Facts& facts) const;

  /// Runs up to `kMostDispatches` in order, as one submission.
  static void submit(Gpu& gpu, std::span<const Launch> launches);

  /// Whether its output is the device's fault word.
  bool reports_fault = false;

 private:
  struct Member {
    std::string_view name;
    std::string_view type;
  };
  struct Operand {
    Region region;
    Binding binding;
    /// Where its `Array` starts in the parameters.
    size_t word;
  };
  class Binder;

  void add(std::string_view name, std::string_view type, size_t alignment,
           std::initializer_list<uint32_t> words);
  void add_array(const Region& region, Binding binding);
  /// The one that leads, and then the largest first.
  [[nodiscard]] std::vector<const Operand*> side_operands() const;
  [[nodiscard]] Handle pipeline(Gpu& gpu) const;

  Kernel kernel_;
  int64_t workgroups_;
  std::vector<Member> members_;
  std::vector<uint32_t> words_;
  std::vector<Operand> operands_;
};

/// What one binding can hold of an array, wherever that starts.
int64_t bindable_bytes(const Facts& facts);

}  // namespace foveal::webgpu
