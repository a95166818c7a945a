// The encoders against the conversions in NVIDIA's headers, which also run on the host.
#include <cuda_fp4.h>
#include <cuda_fp8.h>
#include <gtest/gtest.h>

#include "core/encode.hpp"

namespace foveal {
namespace {

/// Every bf16, which includes every code, tie, infinity and sign, and the f32 on either side of it.
template <class Visit>
void for_each_edge(Visit visit) {
  for (uint32_t high = 0; high < 1U << 16; ++high) {
    for (const uint32_t step : {0U, 1U, ~0U, 0x8000U}) visit(same_bits<float>((high << 16) + step));
  }
}

TEST(Encoders, Fp8EqualsNvidias) {
  for_each_edge([](float x) {
    ASSERT_EQ(to_fp8(x), __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E4M3)) << x;
  });
}

TEST(Encoders, Fp4EqualsNvidias) {
  for_each_edge([](float x) {
    ASSERT_EQ(to_fp4(x), __nv_cvt_float_to_fp4(x, __NV_E2M1, cudaRoundNearest)) << x;
  });
  for (uint8_t code = 0; code < 16; ++code) {
    EXPECT_EQ(to_f16(from_fp4(code)), __nv_cvt_fp4_to_halfraw(code, __NV_E2M1).x);
  }
}

}  // namespace
}  // namespace foveal
