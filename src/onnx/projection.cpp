// The matrix product at the start of com.microsoft.Attention.
#include <algorithm>
#include <memory>

#include "core/fail.hpp"
#include "cpu/isa.hpp"
#include "cpu/thread_pool.hpp"
#include "cpu/workspace.hpp"
#include "foveal/onnx_host.hpp"
#include "onnx/operands.hpp"

namespace foveal::onnx {
namespace {

constexpr double kSecondsPerProduct = 0.02e-9;
/// With fewer rows the time is that of reading the weights.
constexpr int64_t kLeastRows = 8;
/// A task's rows stay in the level 2 cache while it goes through its strips.
constexpr int64_t kTaskRows = 96;
constexpr int64_t kTaskColumns = 192;

}  // namespace

Projection::Projection(const Tensor& weights)
    : depth_(weights.shape[0]),
      columns_(weights.shape[1]),
      strip_(cpu::current_isa().lanes == cpu::kMaxLanes ? 4 * cpu::kMaxLanes : cpu::kMaxLanes) {
  const View<2> view = Argument("weights", weights, {})
                           .expect_dtype({DType::f32, DType::f16})
                           .expect_shape({kAny, kAny}, "[input's hidden, columns]")
                           .view<2>();
  const size_t count = round_up(columns_, strip_) * depth_;
  memory_.resize(count + cpu::kMaxLanes);
  void* first = memory_.data();
  size_t room = memory_.size() * sizeof(float);
  strips_ = static_cast<float*>(std::align(cpu::kCacheLine, count * sizeof(float), first, room));
  for (int64_t left = 0; left < columns_; left += strip_) {
    for (int64_t row = 0; row < depth_; ++row) {
      float* to = strips_ + left * depth_ + row * strip_;
      for (int64_t c = 0; c < std::min(strip_, columns_ - left); ++c) {
        to[c] = view.number(row, left + c);
      }
    }
  }
}

Tensor Projection::layout(const Tensor& input) const {
  Argument("input", input, {})
      .expect_dtype({DType::f32})
      .expect_shape({kAny, kAny, depth_}, "[b, s, the rows of weights]");
  // Rows that lie a power of two apart would share few sets of the caches.
  const int64_t width = round_up(columns_, strip_) | cpu::kMaxLanes;
  return Tensor::contiguous(nullptr, DType::f32, {input.shape[0], input.shape[1], width});
}

void Projection::apply(const Tensor& input, const Tensor& out, const Context& context) const {
  const Tensor wanted = layout(input);
  const Tensor row_major = Tensor::contiguous(nullptr, input.dtype, input.sizes());
  if (input.strides != row_major.strides || out.shape != wanted.shape ||
      out.strides != wanted.strides || out.dtype != wanted.dtype) {
    bad_value("a projection's arrays are strided or unequal, expected them as its layout says");
  }
  const int64_t rows = input.shape[0] * input.shape[1];
  const cpu::Matrix tokens{static_cast<float*>(input.data), depth_};
  const cpu::Matrix products{static_cast<float*>(out.data), out.shape[2]};
  const auto multiply = cpu::current_isa().kernels->multiply;
  const int64_t across = ceil_div(columns_, kTaskColumns);
  ThreadPool& pool = cpu::pool_of(context);
  const auto work =
      static_cast<double>(std::max(rows, kLeastRows)) * static_cast<double>(depth_ * columns_);
  const int workers = cpu::threads_worth(kSecondsPerProduct * work, pool.size());
  cpu::parallel_for(pool, workers, ceil_div(rows, kTaskRows) * across, 1, [&](int, int64_t task) {
    const int64_t top = task / across * kTaskRows;
    const int64_t first = task % across * kTaskColumns;
    for (int64_t left = first; left < std::min(first + kTaskColumns, columns_); left += strip_) {
      multiply(tokens.from(top), {strips_ + left * depth_, strip_},
               products.from(top, static_cast<int>(left)),
               static_cast<int>(std::min(kTaskRows, rows - top)), static_cast<int>(strip_),
               static_cast<int>(depth_));
    }
  });
}

}  // namespace foveal::onnx
