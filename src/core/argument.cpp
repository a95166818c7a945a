#include "core/argument.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <vector>

#include "core/fail.hpp"
#include "core/footprint.hpp"
#include "foveal/cache.hpp"

namespace foveal {
namespace {

constexpr double kMaxReach = 0x1p56;

std::string describe(std::span<const int64_t> shape) {
  std::vector<std::string> sizes;
  for (const int64_t size : shape) {
    sizes.push_back(size == Argument::kAny ? "any" : std::to_string(size));
  }
  return fmt::format("[{}]", fmt::join(sizes, ", "));
}

void check_geometry(std::string_view name, const Tensor& t) {
  if (t.rank < 0 || t.rank > Tensor::kMaxRank) {
    bad_value("{} has {} axes, expected 0 to {}", name, t.rank, Tensor::kMaxRank);
  }
  double elements = 1;
  double reach = 0;
  for (int axis = 0; axis < t.rank; ++axis) {
    if (t.shape[axis] < 0 || t.shape[axis] > kMaxCount) {
      bad_value("{} has shape {}, expected sizes from 0 to {}", name, t.sizes(), kMaxCount);
    }
    const auto size = static_cast<double>(std::max<int64_t>(t.shape[axis], 1));
    elements *= size;
    reach += size * std::abs(static_cast<double>(t.strides[axis]));
  }
  if (elements > kMaxReach || reach > kMaxReach) {
    bad_value("{} has shape {} and strides {}, expected it to span at most 2^56 elements", name,
              t.sizes(), std::span(t.strides.data(), t.rank));
  }
}

void check_memory(std::string_view name, const Tensor& t) {
  if (t.data == nullptr && t.elements() != 0) {
    bad_value("{} has a null data pointer, expected memory for shape {}", name, t.sizes());
  }
  if (is_packed(t.dtype) && (t.rank == 0 || t.shape[t.rank - 1] % block_channels(t.dtype) != 0 ||
                             t.strides[t.rank - 1] != 1)) {
    bad_value("{} is {} with shape {}, expected a contiguous last axis of whole blocks of {}", name,
              foveal::name(t.dtype), t.sizes(), block_channels(t.dtype));
  }
  if (t.dtype == DType::fp8_ds_mla && t.sizes().back() != kDsMlaChannels) {
    bad_value("{} is fp8_ds_mla with head size {}, expected {}", name, t.sizes().back(),
              kDsMlaChannels);
  }
  if (t.device.kind == DeviceKind::cpu) return;
  if ((t.dtype == DType::fp8_ds_mla || t.dtype == DType::i64) &&
      t.device.kind != DeviceKind::cuda) {
    fail(ErrorKind::unsupported, "{} has dtype {}, which only the cpu and cuda back ends take",
         name, foveal::name(t.dtype));
  }
  const int alignment = alignment_of(t.dtype);
  auto offsets = reinterpret_cast<std::uintptr_t>(t.data);
  for (int axis = 0; axis < t.rank - 1; ++axis) offsets |= t.strides[axis] * stride_bytes(t.dtype);
  if (offsets % alignment != 0) {
    bad_value("{} has misaligned {} elements, expected multiples of {} bytes in device memory",
              name, foveal::name(t.dtype), alignment);
  }
}

/// Swizzled scales count rows through the whole batch, so a slice of each sequence's tokens would
/// be read with the scales of other rows.
bool skips_tokens(const Rows& rows) {
  return rows.outer_count > 1 && rows.token_count > 1 && rows.token_stride > rows.head_stride &&
         rows.outer_stride > rows.token_count * rows.token_stride &&
         rows.outer_stride % rows.token_stride == 0;
}

/// Whether fp8 scales could be meant without an axis of channel blocks, as `[hkv]` for each head
/// or `[b, hkv]` for each sequence and head: their sizes are then some of the data's, in order.
bool may_lack_channel_axis(const Tensor& scales, const Tensor& data) {
  if (scales.rank == 0 || scales.rank >= data.rank || scales.sizes().back() == 1) return false;
  int matched = 0;
  for (int axis = 0; axis < data.rank - 1 && matched < scales.rank; ++axis) {
    if (scales.shape[matched] == data.shape[axis] || scales.shape[matched] == 1) ++matched;
  }
  return matched == scales.rank;
}

}  // namespace

Argument::Argument(std::string_view name, const Tensor& tensor, Device device,
                   std::string_view anchor)
    : name_(name), tensor_(&tensor) {
  if (tensor.device.kind == DeviceKind::cpu && tensor.device.index != 0) {
    bad_value("{} has device index {}, expected 0 on the host", name, tensor.device.index);
  }
  if (tensor.device != device) {
    bad_value("{} is on {}, expected {} like {}", name, foveal::name(tensor.device),
              foveal::name(device), anchor);
  }
  check_geometry(name, tensor);
  check_memory(name, tensor);
}

int Argument::size(int axis) const {
  if (axis < 0) axis += tensor_->rank;
  return axis < 0 ? 1 : static_cast<int>(tensor_->shape[axis]);
}

int Argument::head_size() const {
  if (size(-1) < 1 || size(-1) > kMaxHeadSize) {
    bad_value("{} has head size {}, expected 1 to {}", name_, size(-1), kMaxHeadSize);
  }
  return size(-1);
}

int64_t Argument::byte_stride(int axis_from_end) const {
  // An empty array may have null data, to which nothing can be added.
  if (size(axis_from_end) == 1 || tensor_->data == nullptr) return 0;
  return tensor_->strides[tensor_->rank + axis_from_end] * stride_bytes(tensor_->dtype);
}

const Argument& Argument::expect_dtype(std::initializer_list<DType> allowed) const {
  if (std::ranges::find(allowed, tensor_->dtype) != allowed.end()) return *this;
  std::vector<std::string_view> names;
  for (const DType dtype : allowed) {
    if (std::ranges::find(names, name(dtype)) == names.end()) names.push_back(name(dtype));
  }
  fail(ErrorKind::invalid_type, "{} has dtype {}, expected {}", name_, name(tensor_->dtype),
       fmt::join(names, " or "));
}

const Argument& Argument::expect_shape(std::span<const int64_t> shape,
                                       std::string_view axes) const {
  const auto fits = [](int64_t size, int64_t wanted) { return wanted == kAny || size == wanted; };
  if (std::ranges::equal(tensor_->sizes(), shape, fits)) return *this;
  if (std::ranges::all_of(shape, [](int64_t size) { return size == kAny; })) {
    bad_value("{} has shape {}, expected {}", name_, tensor_->sizes(), axes);
  }
  bad_value("{} has shape {}, expected {} = {}", name_, tensor_->sizes(), axes, describe(shape));
}

const Argument& Argument::expect_broadcast(std::span<const int64_t> shape,
                                           std::string_view axes) const {
  const int rank = static_cast<int>(shape.size());
  bool fits = tensor_->rank <= rank;
  for (int axis = 0; axis < rank; ++axis) {
    const int given = size(axis - rank);
    fits = fits && (given == 1 || given == shape[axis] || shape[axis] == kAny);
  }
  if (fits) return *this;
  bad_value("{} has shape {}, expected one that broadcasts to {} = {}", name_, tensor_->sizes(),
            axes, describe(shape));
}

const Argument& Argument::expect_distinct_elements() const {
  if (!may_alias_itself(*tensor_)) return *this;
  bad_value("{} has shape {} and strides {}, expected its own memory for each element", name_,
            tensor_->sizes(), std::span(tensor_->strides.data(), tensor_->rank));
}

const Argument& Argument::expect_apart_from(std::string_view other_name,
                                            const Tensor& other) const {
  if (!may_overlap(*tensor_, other)) return *this;
  bad_value("{} overlaps {} in memory, expected a separate array", name_, other_name);
}

Rows Argument::rows() const {
  Rows rows;
  rows.data = static_cast<std::byte*>(tensor_->data);
  rows.outer_stride = byte_stride(-4);
  rows.token_stride = byte_stride(-3);
  rows.head_stride = byte_stride(-2);
  rows.channel_stride = size(-1) == 1 ? stride_bytes(tensor_->dtype) : byte_stride(-1);
  rows.outer_count = size(-4);
  rows.token_count = size(-3);
  rows.dtype = tensor_->dtype;
  return rows;
}

void Argument::read_scale_bytes(std::string_view scales_name, const std::optional<Tensor>& scales,
                                Rows& cache) const {
  if (!scales) {
    bad_value("{} is {} and {} is missing, expected both", name_, name(cache.dtype), scales_name);
  }
  const bool is_swizzled = cache.dtype == DType::nvfp4 && scales->rank == 1 && tensor_->rank > 2;
  const Tensor layout =
      scales_layout(*tensor_, is_swizzled ? ScaleOrder::swizzled : ScaleOrder::plain);
  const Argument bytes(scales_name, *scales, tensor_->device, name_);
  bytes.expect_dtype({layout.dtype})
      .expect_shape(layout.sizes(), is_swizzled ? "whole swizzled tiles" : "[..., channel blocks]");
  if (is_swizzled && scales->elements() > 0 && scales->strides[0] != 1) {
    bad_value("{} has stride {}, expected 1 when swizzled", scales_name, scales->strides[0]);
  }
  if (is_swizzled && skips_tokens(cache)) {
    bad_value(
        "{} is a slice of each sequence's tokens, expected all the rows that the swizzled {} were "
        "made for: pass it whole with kv_lengths, or use plain scales",
        name_, scales_name);
  }
  cache.scales = bytes.view<4>();
  cache.channels_per_scale = block_channels(cache.dtype);
  cache.scales_per_row =
      size(-1) / cache.channels_per_scale - (cache.dtype == DType::nvfp4 ? 0 : 1);
  if (is_swizzled) cache.swizzled_columns = size(-2) * cache.scales_per_row;
}

Rows Argument::cache_rows(std::string_view scales_name, const std::optional<Tensor>& scales,
                          const std::optional<Tensor>& global_scale) const {
  Rows cache = rows();
  if (global_scale) {
    if (cache.dtype != DType::nvfp4) {
      bad_value("{} has a global scale and dtype {}, expected nvfp4", name_, name(cache.dtype));
    }
    const std::string label = fmt::format("{}'s global scale", name_);
    const Argument global(label, *global_scale, tensor_->device, name_);
    global.expect_dtype({DType::f32}).expect_broadcast(std::array<int64_t, 1>{1}, "one number");
    cache.global_scale = global.view<1>().data;
  }
  if (has_scale_bytes(cache.dtype)) {
    read_scale_bytes(scales_name, scales, cache);
    return cache;
  }
  if (!scales) return cache;
  if (cache.dtype != DType::fp8) {
    bad_value("{} is given, but {} has dtype {}, expected fp8", scales_name, name_,
              name(cache.dtype));
  }
  std::array shape = tensor_->shape;
  shape[tensor_->rank - 1] = kAny;
  const Argument factors(scales_name, *scales, tensor_->device, name_);
  factors.expect_dtype({DType::f32});
  if (may_lack_channel_axis(*scales, *tensor_)) {
    bad_value(
        "{} has shape {}, whose last axis could count channel blocks or another axis of {}'s {}: "
        "expected [heads, 1] for each head, or all {} axes",
        scales_name, scales->sizes(), name_, tensor_->sizes(), tensor_->rank);
  }
  factors.expect_broadcast(std::span(shape.data(), tensor_->rank), "[..., heads, channel blocks]");
  if (factors.size(-1) == 0 || size(-1) % factors.size(-1) != 0) {
    bad_value("{} has {} channel blocks, expected a divisor of the head size {}", scales_name,
              factors.size(-1), size(-1));
  }
  cache.channels_per_scale = size(-1) / factors.size(-1);
  cache.scales = factors.view<4>();
  return cache;
}

}  // namespace foveal
