// The conformance suite runs on the best instruction set. These tests cover the host's others.
#include <fmt/format.h>

#include <cstdlib>

#include "conformance/suite.hpp"
#include "core/support.hpp"
#include "cpu/backend.hpp"
#include "cpu/isa.hpp"

namespace foveal::verify {
namespace {

class CpuIsas : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { cpu::use_isa(GetParam()); }
  void TearDown() override { cpu::use_isa(""); }

  /// On each route that accepts the case, of which there is at least one.
  static void check(const Case& c) {
    const Sample sample(c);
    int accepted = 0;
    for (const Route& route : cpu::backend().routes()) {
      if (route.unavailable({})) continue;
      const Outcome outcome = try_route(route, {}, sample, Judge::kDefaultEffort / 8);
      EXPECT_EQ(outcome.failure, "") << route.name;
      accepted += outcome.refusal ? 0 : 1;
    }
    EXPECT_GT(accepted, 0) << describe(c);
  }
};

TEST_P(CpuIsas, NamesItselfInTheDeviceList) {
  EXPECT_EQ(devices().front().name, fmt::format("CPU ({})", GetParam()));
}

TEST_P(CpuIsas, RandomCalls) {
  for (int seed = 0; seed < scaled(40); ++seed) check(draw_case(70000 + seed));
}

TEST_P(CpuIsas, EachCacheFormatWithEachNumberOfRows) {
  using enum DType;
  for (const DType format : {f32, f16, bf16, fp8, q8_0, q4_0}) {
    for (int group = 1; group <= 5; ++group) {
      check({.keys = 43,
             .heads = 2 * group,
             .kv_heads = 2,
             .dtype = group % 2 == 0 || !is_float(format) ? f32 : format,
             .k_dtype = format,
             .scales = format == fp8 ? static_cast<Scales>(group - 1) : Scales::none});
    }
  }
}

/// The kernels convert with vectors, and must agree with the scalar definitions on every code.
TEST_P(CpuIsas, ReadsEveryCodeOfTheNarrowFormats) {
  constexpr int kChannels = 256;
  for (const DType format : {DType::f16, DType::bf16, DType::fp8}) {
    const int bytes = stride_bytes(format);
    const int rows = (1 << 8 * bytes) / kChannels;
    std::vector<std::byte> codes(size_t{1} * rows * kChannels * bytes);
    for (int code = 0; code < rows * kChannels; ++code) memcpy(&codes[code * bytes], &code, bytes);
    std::vector<float> wide(size_t{1} * rows * kChannels);
    const Tensor from = Tensor::contiguous(codes.data(), format, {1, 1, rows, kChannels});
    const Tensor to = Tensor::contiguous(wide.data(), DType::f32, from.sizes());
    const int length = 0;
    if (format == DType::fp8) {
      dequantize({from}, to);
    } else {
      append(
          {.k_cache = {to}, .k = from, .kv_lengths = Tensor::contiguous(&length, DType::i32, {1})});
    }
    for (int code = 0; code < rows * kChannels; ++code) {
      const float expected = load_number(&codes[code * bytes], format);
      ASSERT_TRUE(is_nan(expected) ? is_nan(wide[code]) : wide[code] == expected)
          << name(format) << " code " << code << " reads as " << wide[code];
    }
  }
}

std::vector<std::string> isa_names() {
  std::vector<std::string> names;
  for (const cpu::Isa& isa : cpu::host_isas()) names.emplace_back(isa.name);
  return names;
}

INSTANTIATE_TEST_SUITE_P(, CpuIsas, testing::ValuesIn(isa_names()),
                         [](const auto& info) { return info.param; });

TEST(CpuIsaSetting, ChoosesASetOrListsThoseOfTheHost) {
  const Child child([] {
    const std::string last = isa_names().back();
    setenv("FOVEAL_CPU_ISA", "sve9", 1);
    cpu::use_isa("");
    if (!testing::Value(error_from([] { cpu::current_isa(); }), HasSubstr(last))) return false;
    setenv("FOVEAL_CPU_ISA", last.c_str(), 1);
    return cpu::current_isa().name == last;
  });
  EXPECT_TRUE(child.succeeds());
}

}  // namespace
}  // namespace foveal::verify
