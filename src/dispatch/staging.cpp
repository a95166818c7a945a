#include "dispatch/staging.hpp"

#include <algorithm>

#include "core/footprint.hpp"
#include "core/operands.hpp"

namespace foveal {

Staging::Staging(Device device, const Context& context)
    : device_(device), backend_(&backend_for(device.kind)), context_(&context) {}

std::byte* Staging::reserve(int64_t bytes) {
  const auto size = static_cast<size_t>(std::max<int64_t>(bytes, 1));
  return buffers_.emplace_back(allocate(*backend_, size, device_, *context_)).get();
}

Tensor Staging::upload(const Tensor& host) {
  const auto [begin, end] = extent_of(host);
  std::byte* memory = reserve(end - begin);
  if (end > begin) {
    backend_->copy(memory, static_cast<std::byte*>(host.data) + begin, end - begin, device_,
                   *context_);
  }
  Tensor copy = host;
  copy.data = memory - begin;
  copy.device = device_;
  return copy;
}

Tensor Staging::make_room(const Tensor& host) {
  return Tensor::contiguous(reserve(unblocked(host).elements() * stride_bytes(host.dtype)),
                            host.dtype, host.sizes(), device_);
}

void Staging::download(const Tensor& staged, const Tensor& host) const {
  if (is_packed(host.dtype)) return download(unblocked(staged), unblocked(host));
  const int64_t element_bytes = stride_bytes(host.dtype);
  std::vector<std::byte> packed(host.elements() * element_bytes);
  if (packed.empty()) return;
  backend_->copy(packed.data(), staged.data, packed.size(), device_, *context_);
  // Whole rows at a time where their elements are adjacent.
  const int last = host.rank - 1;
  const int64_t run = last >= 0 && host.strides[last] == 1 ? host.shape[last] : 1;
  for (int64_t first = 0; first < host.elements(); first += run) {
    int64_t offset = 0;
    for (int axis = 0; axis < host.rank; ++axis) {
      offset += first / staged.strides[axis] % host.shape[axis] * host.strides[axis];
    }
    std::memcpy(static_cast<std::byte*>(host.data) + offset * element_bytes,
                &packed[first * element_bytes], run * element_bytes);
  }
}

Call Staging::stage(const Call& host) {
  Call staged = host;
  for_each_input(staged, [&](std::string_view /*name*/, Tensor& input) { input = upload(input); });
  for_each_output(staged, [&](Tensor& output) { output = make_room(output); });
  return staged;
}

}  // namespace foveal
