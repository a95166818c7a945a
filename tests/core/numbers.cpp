// The scalar number formats, which the reference reads through, against their definitions.
#include "core/support.hpp"

namespace foveal::verify {
namespace {

double by_definition(int code, int mantissa_bits, int bias) {
  const int exponent = code >> mantissa_bits;
  const int mantissa = code % (1 << mantissa_bits) + (exponent == 0 ? 0 : 1 << mantissa_bits);
  return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
}

void expect_format(float (*widen)(uint16_t), uint16_t (*narrow)(float), int mantissa_bits, int bias,
                   uint16_t infinity) {
  for (uint16_t code = 0; code < infinity; ++code) {
    const double value = by_definition(code, mantissa_bits, bias);
    ASSERT_EQ(widen(code), value);
    ASSERT_EQ(widen(code | 0x8000), -value);
    ASSERT_EQ(narrow(-widen(code)), code | 0x8000);
    const auto tie = static_cast<float>((value + by_definition(code + 1, mantissa_bits, bias)) / 2);
    ASSERT_EQ(narrow(std::nextafter(tie, 0.0F)), code);
    ASSERT_EQ(narrow(tie), code + code % 2);
    ASSERT_EQ(narrow(std::nextafter(tie, kInfinity)), code + 1);
  }
  EXPECT_EQ(widen(narrow(-kInfinity)), -kInfinity);
  for (const uint32_t nan : {0x7F800001U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
    EXPECT_TRUE(std::isnan(widen(narrow(same_bits<float>(nan)))));
  }
}

TEST(Numbers, F16) { expect_format(from_f16, to_f16, 10, 15, 0x7C00); }

TEST(Numbers, Bf16) { expect_format(from_bf16, to_bf16, 7, 127, 0x7F80); }

TEST(Numbers, Fp8) {
  for (uint8_t code = 0; code < 0x7F; ++code) {
    ASSERT_EQ(from_fp8(code), by_definition(code, 3, 7));
    ASSERT_EQ(from_fp8(code | 0x80), -by_definition(code, 3, 7));
  }
  EXPECT_TRUE(std::isnan(from_fp8(0x7F)) && std::isnan(from_fp8(0xFF)));
}

}  // namespace
}  // namespace foveal::verify
