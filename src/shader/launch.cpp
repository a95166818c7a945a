#include "shader/launch.hpp"

#include "core/fail.hpp"
#include "shader/kernels/layout.h"

namespace foveal::shader {
namespace {

constexpr bool agree(auto in_kernels, auto in_core) {
  return static_cast<int>(in_kernels) == static_cast<int>(in_core);
}
static_assert(agree(kernels::Format::bf16, DType::bf16) &&
              agree(kernels::Format::fp8, DType::fp8) &&
              agree(kernels::Format::fp8_bf16, DType::fp8_bf16));
static_assert(agree(kernels::Fault::extra_indices, FaultKind::extra_indices) &&
              agree(kernels::Fault::unusable_scale, FaultKind::unusable_scale) &&
              kernels::kFaultBits == kFaultKindBits);

/// A lane writes up to eight channels at once.
int partial_row_bytes(int dv) { return round_up(dv, 8) * 4; }

}  // namespace

kernels::Address Launcher::address(std::byte* at, Access access) {
  if (at != nullptr) uses_.push_back({at, access == Access::write});
  return backend_->for_kernels(at);
}

kernels::Rows Launcher::rows(const Rows& rows, Access access) {
  return {{address(rows.data, access),
           {rows.outer_stride, rows.token_stride, rows.head_stride, rows.channel_stride},
           static_cast<kernels::Format>(rows.dtype)},
          array(rows.scales, access),
          address(rows.global_scale, Access::read),
          rows.outer_count,
          rows.token_count,
          rows.channels_per_scale,
          rows.scales_per_row,
          rows.swizzled_columns};
}

kernels::Partials Launcher::partials(std::byte* workspace, int64_t rows, int splits, int dv) {
  kernels::Address outputs = address(workspace, Access::write);
  return {outputs + rows * splits * partial_row_bytes(dv), outputs, rows, partial_row_bytes(dv)};
}

size_t partials_bytes(int64_t rows, int splits, int dv) {
  return rows * splits * (partial_row_bytes(dv) + 2 * sizeof(float));
}

Grid grid_for_rows(int64_t rows, int channels) {
  if (rows > kMaxCount) {
    fail(ErrorKind::unsupported, "the call has {} rows, expected at most {}", rows, kMaxCount);
  }
  return {static_cast<int>(rows), std::min(round_up(channels, 64), kernels::kMostThreads),
          round_up(channels * 4, 16)};
}

}  // namespace foveal::shader
