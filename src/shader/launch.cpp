#include "shader/launch.hpp"

#include "core/fail.hpp"
#include "shader/kernels/layout.h"

namespace foveal::shader {
namespace {

constexpr bool agree(kernels::Format format, DType dtype) {
  return static_cast<int>(format) == static_cast<int>(dtype);
}
static_assert(agree(kernels::Format::bf16, DType::bf16) &&
              agree(kernels::Format::fp8, DType::fp8) &&
              agree(kernels::Format::fp8_bf16, DType::fp8_bf16));

/// A lane writes up to eight channels at once.
int part_row_bytes(int dv) { return round_up(dv, 8) * 4; }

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

kernels::Parts Launcher::parts(std::byte* workspace, int64_t rows, int splits, int dv) {
  kernels::Address values = address(workspace, Access::write);
  return {values + rows * splits * part_row_bytes(dv), values, rows, part_row_bytes(dv)};
}

size_t parts_bytes(int64_t rows, int splits, int dv) {
  return rows * splits * (part_row_bytes(dv) + 2 * sizeof(float));
}

Grid grid_for_rows(int64_t rows, int channels) {
  if (rows > kMaxCount) {
    fail(ErrorKind::unsupported, "the call has {} rows, expected at most {}", rows, kMaxCount);
  }
  return {static_cast<int>(rows), std::min(round_up(channels, 64), kernels::kMostThreads),
          round_up(channels * 4, 16)};
}

}  // namespace foveal::shader
