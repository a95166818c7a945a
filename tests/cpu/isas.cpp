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

/// Enough keys for integer products, under a window so that tiles start at odd columns.
TEST_P(CpuIsas, LongQuantizedDecodes) {
  using enum DType;
  for (const DType format : {q8_0, q4_0, nvfp4}) {
    for (const int group : {1, 2, 3, 5, 6}) {
      check({.keys = 333,
             .heads = 2 * group,
             .kv_heads = 2,
             .d = group == 2 ? 96 : 64,
             .dtype = group == 2   ? f32
                      : group == 3 ? bf16
                                   : f16,
             .k_dtype = format,
             .window = Window{300 + group, 0}});
    }
  }
}

/// One key outweighs the 15 beside it by just what 16-bit weights drop, and all values are alike.
TEST_P(CpuIsas, FaintKeysBesideAStrongOneKeepTheirShare) {
  constexpr int kKeys = 128;
  constexpr int kHeads = 4;
  const std::vector<float> ones(size_t{kKeys} * kBlockChannels, 1);
  std::vector<std::byte> codes(size_t{kKeys} * kQ8BlockBytes);
  const Tensor cache = Tensor::contiguous(codes.data(), DType::q8_0, {1, kKeys, 1, kBlockChannels});
  quantize(Tensor::contiguous(ones.data(), DType::f32, cache.sizes()), {cache});
  std::vector<float> bias(kKeys, -11.1F);
  bias[0] = 0;
  const std::vector<uint16_t> q(size_t{kHeads} * kBlockChannels);
  std::vector<uint16_t> out(q.size());
  Call call{.q = Tensor::contiguous(q.data(), DType::f16, {1, 1, kHeads, kBlockChannels}),
            .k = cache,
            .v = cache,
            .out = Tensor::contiguous(out.data(), DType::f16, {1, 1, kHeads, kBlockChannels})};
  call.bias = Tensor::contiguous(bias.data(), DType::f32, {1, 1, 1, kKeys});
  call.route = "cpu.decode";
  attention(call);
  for (const uint16_t bits : out) EXPECT_NEAR(from_f16(bits), 1, 5e-4);
}

/// Where the keys are 0 in a huge channel of the query, the small channels decide alone.
TEST_P(CpuIsas, AHugeQueryChannelLeavesTheOthersTheirPrecision) {
  constexpr int kKeys = 300;
  constexpr int kChannels = 32;
  const auto wave = [](int i) { return std::sin(static_cast<float>(i * i % 1009)); };
  std::vector<float> keys(size_t{kKeys} * kChannels);
  for (int i = 0; i < std::ssize(keys); ++i) keys[i] = i % kChannels == 0 ? 0 : wave(i);
  std::vector<std::byte> codes(size_t{kKeys} * kQ4BlockBytes);
  const Tensor cache = Tensor::contiguous(codes.data(), DType::q4_0, {1, kKeys, 1, kChannels});
  quantize(Tensor::contiguous(keys.data(), DType::f32, cache.sizes()), {cache});

  const auto result_with = [&](float huge) {
    std::vector<float> q(kChannels, huge);
    for (int c = 1; c < kChannels; ++c) q[c] = wave(7 * c);
    std::vector<float> out(kChannels);
    attention({.q = Tensor::contiguous(q.data(), DType::f32, {1, 1, 1, kChannels}),
               .k = cache,
               .v = cache,
               .out = Tensor::contiguous(out.data(), DType::f32, {1, 1, 1, kChannels})});
    return out;
  };
  const std::vector<float> expected = result_with(0);
  // Just below a power of 2, a channel's top digit is at its limit.
  for (const float huge : {1.9999999F, -1.9999999F, 1e4F, 1e30F}) {
    EXPECT_THAT(result_with(huge), testing::Pointwise(testing::FloatNear(1e-7), expected)) << huge;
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
