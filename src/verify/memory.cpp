#include "verify/memory.hpp"

#include <algorithm>
#include <numeric>

#include "core/encode.hpp"
#include "core/footprint.hpp"

namespace foveal::verify {
namespace {

/// The smallest step that keeps a dtype's elements aligned, in the units of its strides.
int64_t least_step(DType dtype) { return alignment_of(dtype) / stride_bytes(dtype); }

/// A tensor without memory.
Tensor lay_out(DType dtype, const Shape& shape, Layout layout) {
  Tensor t = Tensor::contiguous(nullptr, dtype, shape);
  if (t.rank == 0) return t;
  const int last = t.rank - 1;
  int64_t stride = row_bytes(dtype, shape[last]) / stride_bytes(dtype);
  if (layout == Layout::padded) stride = round_up<int64_t>(stride + 1, 16 / stride_bytes(dtype));
  if (layout == Layout::odd) stride += least_step(dtype);
  if (layout == Layout::spread && !is_packed(dtype)) {
    t.strides[last] = 2;
    stride *= 2;
  }
  std::vector<int> inner_first(last);
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  if (layout == Layout::transposed && last >= 2) std::swap(inner_first[0], inner_first[1]);
  for (const int axis : inner_first) {
    t.strides[axis] = stride;
    stride *= shape[axis] + (layout == Layout::padded ? 1 : 0);
  }
  if (layout == Layout::reversed && last >= 2) t.strides[last - 2] *= -1;
  if (layout == Layout::broadcast && last == 3) t.strides[0] = 0;
  return t;
}

}  // namespace

Buffer allocate_exactly(size_t bytes, Device device, const Context& context) {
  if (device.kind != DeviceKind::cpu) {
    return allocate(backend_for(device.kind), bytes, device, context);
  }
  // The CPU back end would hand out a larger block that it has kept.
  constexpr std::align_val_t kAlignment{kWorkspaceAlignment};
  return {static_cast<std::byte*>(::operator new(bytes, kAlignment)),
          [](std::byte* memory) { ::operator delete(memory, kAlignment); }};
}

Tensor Memory::back(Tensor t, int offset, int64_t guard) {
  const auto [begin, end] = extent_of(t);
  const int64_t lead = guard + offset * least_step(t.dtype) * stride_bytes(t.dtype) - begin;
  const auto bytes = static_cast<size_t>(lead + std::max<int64_t>(end, 1) + guard);
  Block block{allocate_exactly(bytes, {}, {}), bytes};
  std::fill_n(block.data(), bytes, kPoison);
  t.data = block.data() + lead;
  blocks_.push_back(std::move(block));
  return t;
}

Tensor Memory::input(DType dtype, const Shape& shape, Layout layout, int offset) {
  return back(lay_out(dtype, shape, layout), offset, 0);
}

Tensor Memory::output(DType dtype, const Shape& shape, Layout layout, int offset) {
  if (layout == Layout::broadcast) layout = Layout::contiguous;
  return back(lay_out(dtype, shape, layout), offset, kGuardBytes);
}

Tensor Memory::integers(std::span<const int> values, Layout layout) {
  const Tensor t = input(DType::i32, {std::ssize(values)}, layout);
  fill(t, [&](const Index& at) { return values[at[0]]; });
  return t;
}

size_t Memory::block_of(const Tensor& t) const {
  const auto holds = [&](const Block& block) { return block.holds(t.data); };
  return std::ranges::find_if(blocks_, holds) - blocks_.begin();
}

std::byte* address_of(const Tensor& t, const Index& index) {
  int64_t offset = 0;
  for (int axis = 0; axis < t.rank; ++axis) offset += index[axis] * t.strides[axis];
  return static_cast<std::byte*>(t.data) + offset * stride_bytes(t.dtype);
}

void for_each_index(const Tensor& t, const std::function<void(const Index&)>& visit) {
  Index index{};
  for (int64_t left = t.elements(); left > 0; --left) {
    visit(index);
    for (int axis = t.rank - 1; axis >= 0; --axis) {
      if (++index[axis] < t.shape[axis]) break;
      index[axis] = 0;
    }
  }
}

void fill(const Tensor& t, const std::function<double(const Index&)>& value) {
  for_each_index(t, [&](const Index& index) {
    std::byte* to = address_of(t, index);
    if (t.dtype == DType::i32) {
      store(to, static_cast<int32_t>(value(index)));
    } else if (t.dtype == DType::boolean) {
      store(to, static_cast<uint8_t>(value(index)));
    } else if (t.dtype == DType::fp8) {
      store(to, to_fp8(static_cast<float>(value(index))));
    } else {
      store_number(to, t.dtype, static_cast<float>(value(index)));
    }
  });
}

void fill(const Tensor& t, double value) {
  fill(t, [value](const Index& /*at*/) { return value; });
}

Tensor slice(Tensor t, int axis, int64_t first, int64_t count) {
  Index index{};
  index[axis] = first;
  if (t.elements() > 0) t.data = address_of(t, index);
  t.shape[axis] = count;
  return t;
}

}  // namespace foveal::verify
