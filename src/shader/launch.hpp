// From the core's problems to the kernels' arguments, and on to the device.
#pragma once

#include <algorithm>

#include "shader/backend.hpp"

namespace foveal::shader {

enum class Access { read, write };

/// The most threadgroups in one dispatch. HIP counts a grid's threads in 32 bits.
inline constexpr int kMostGroups = 1 << 22;

/// Translates arrays, and then launches kernels that may touch those.
class Launcher {
 public:
  Launcher(const Backend& backend, Device device, const Context& context)
      : backend_(&backend), device_(device), context_(&context) {}

  kernels::Address address(std::byte* at, Access access);
  kernels::Rows rows(const Rows& rows, Access access = Access::read);
  kernels::Partials partials(std::byte* workspace, int64_t rows, int splits, int dv);
  kernels::Address fault_word() {
    return address(backend_->fault_word(device_, *context_), Access::write);
  }

  template <int Rank>
  kernels::Array array(const View<Rank>& view, Access access = Access::read) {
    kernels::Array packed{address(view.data, access), {}, static_cast<kernels::Format>(view.dtype)};
    std::ranges::copy(view.strides, packed.strides);
    return packed;
  }

  /// Dispatches the grid `most_groups` at a time.
  template <class Arguments>
  void launch(const std::string& kernel, Arguments arguments, Grid grid,
              int most_groups = kMostGroups) const {
    static_assert(sizeof(Arguments) <= 4096, "neither Metal nor HIP passes more by value");
    Dispatch dispatch{kernel, std::as_bytes(std::span(&arguments, 1)), grid, {}, uses_};
    if constexpr (requires { arguments.features; }) dispatch.features = arguments.features;
    for (int& first = arguments.first_group; first < grid.groups; first += most_groups) {
      dispatch.grid.groups = std::min(most_groups, grid.groups - first);
      backend_->dispatch(dispatch, device_, *context_);
    }
  }

 private:
  const Backend* backend_;
  Device device_;
  const Context* context_;
  std::vector<Use> uses_;
};

/// The workspace that `Launcher::partials` lays out.
size_t partials_bytes(int64_t rows, int splits, int dv);

/// A threadgroup for each row. Throws if there are more than `kMaxCount`.
Grid grid_for_rows(int64_t rows, int channels);

}  // namespace foveal::shader
