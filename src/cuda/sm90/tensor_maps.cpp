#include <algorithm>

#include "core/fail.hpp"
#include "cuda/sm90/arguments.hpp"
#include "cuda/sm90/shapes.hpp"

namespace foveal::cuda::sm90 {
namespace {

constexpr int64_t kAlignment = 16;
constexpr int64_t kStrideLimit = int64_t{1} << 40;

}  // namespace

Refusal misfit(const char* name, const Rows& rows) {
  if (rows.outer_count == 0 || rows.token_count == 0) return std::nullopt;
  bool fits =
      rows.has_adjacent_channels() && reinterpret_cast<std::uintptr_t>(rows.data) % kAlignment == 0;
  for (const int64_t stride : {rows.outer_stride, rows.token_stride, rows.head_stride}) {
    fits = fits && stride >= 0 && stride < kStrideLimit && stride % kAlignment == 0;
  }
  if (fits) return std::nullopt;
  return fmt::format("it needs contiguous, 16-byte aligned rows and no negative stride in {}",
                     name);
}

CUtensorMap tensor_map(const Rows& rows, int heads, int channels, int box_tokens, int box_heads) {
  static const auto encode = FOVEAL_DRIVER(cuTensorMapEncodeTiled);
  const auto unsigned_of = [](int64_t n) { return static_cast<uint64_t>(n); };
  const std::array sizes{unsigned_of(channels), unsigned_of(heads), unsigned_of(rows.token_count),
                         unsigned_of(rows.outer_count)};
  const std::array strides{unsigned_of(rows.head_stride), unsigned_of(rows.token_stride),
                           unsigned_of(rows.outer_stride)};
  const std::array<uint32_t, 4> box{kPanelChannels, static_cast<uint32_t>(box_heads),
                                    static_cast<uint32_t>(box_tokens), 1};
  const std::array<uint32_t, 4> steps{1, 1, 1, 1};
  const auto promotion = channels >= 2 * kPanelChannels ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                        : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), rows.data, sizes.data(),
             strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(ErrorKind::device, "CUDA could not describe a tensor to TMA: driver error {}",
         static_cast<int>(status));
  }
  return map;
}

}  // namespace foveal::cuda::sm90
