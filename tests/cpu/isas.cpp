// The conformance suite runs on the best instruction set. These tests cover the host's others.
#include <fmt/format.h>

#include <cstdlib>
#include <numeric>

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

/// Under a window, so that tiles start at odd columns.
TEST_P(CpuIsas, Fp8DecodesUnderEachKindOfScale) {
  using enum Scales;
  int group = 0;
  for (const DType dtype : {DType::f16, DType::bf16}) {
    for (const Scales scales : {none, tensor, head, token, block}) {
      for (const int d : {96, 128}) {
        group = group % 7 + 1;
        if (scales == block && d == 96) continue;
        check({.keys = 333,
               .heads = 2 * group,
               .kv_heads = 2,
               .d = d,
               .dtype = dtype,
               .k_dtype = DType::fp8,
               .scales = scales,
               .window = Window{300 + group, 0}});
      }
    }
  }
}

/// Decodes one query of zeros, which gives the mean of the values that `mask` shows.
std::vector<float> mean_of_fp8(std::span<const uint8_t> codes, std::span<const float> scales,
                               std::span<const uint8_t> mask, DType dtype) {
  const int64_t keys = std::ssize(mask);
  const int64_t channels = std::ssize(codes) / keys;
  const std::vector<std::byte> zeros(channels * sizeof(float));
  std::vector<std::byte> out = zeros;
  const Tensor cache = Tensor::contiguous(codes.data(), DType::fp8, {1, keys, 1, channels});
  Call call{.q = Tensor::contiguous(zeros.data(), dtype, {1, 1, 1, channels}),
            .k = Tensor::contiguous(zeros.data(), DType::fp8, cache.sizes()),
            .v = cache,
            .out = Tensor::contiguous(out.data(), dtype, {1, 1, 1, channels})};
  call.k.strides[1] = 0;
  call.v_scales = Tensor::contiguous(scales.data(), DType::f32, {1, std::ssize(scales), 1, 1});
  call.mask = Tensor::contiguous(mask.data(), DType::boolean, {1, 1, 1, keys});
  call.route = "cpu.decode";
  attention(call);
  std::vector<float> numbers(channels);
  for (int64_t c = 0; c < channels; ++c)
    numbers[c] = load_number(&out[c * stride_bytes(dtype)], dtype);
  return numbers;
}

/// The second scale lies midway between two bf16 numbers.
TEST_P(CpuIsas, ASingleFp8ValueIsRoundedOnlyOnce) {
  std::vector<uint8_t> codes(256);
  std::iota(codes.begin(), codes.end(), 0);
  const uint8_t shown[] = {1};
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    for (const float scale : {0.75F, 1 + 0x1p-8F}) {
      std::vector<float> expected;
      for (const uint8_t code : codes) {
        std::byte rounded[sizeof(float)];
        store_number(rounded, dtype, from_fp8(code) * scale);
        expected.push_back(load_number(rounded, dtype));
      }
      EXPECT_THAT(mean_of_fp8(codes, {&scale, 1}, shown, dtype),
                  testing::Pointwise(testing::NanSensitiveFloatEq(), expected))
          << name(dtype) << " times " << scale;
    }
  }
}

TEST_P(CpuIsas, AHiddenFp8TokenLeavesTheBits) {
  constexpr int kKeys = 21;
  constexpr int kChannels = 64;
  constexpr int kHidden = 10;
  std::vector<uint8_t> mask(kKeys, 1);
  mask[kHidden] = 0;
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    for (const int scale_count : {1, kKeys}) {
      std::vector<uint8_t> codes(size_t{kKeys} * kChannels);
      for (int i = 0; i < std::ssize(codes); ++i) codes[i] = i * i % 127 + i % 3 / 2 * 128;
      std::vector<float> scales(scale_count);
      for (int i = 0; i < scale_count; ++i) scales[i] = 3 / static_cast<float>(i + 4);
      const std::vector<float> expected = mean_of_fp8(codes, scales, mask, dtype);
      std::fill_n(codes.begin() + ptrdiff_t{kHidden} * kChannels, kChannels, 0xFF);
      for (const float garbage : {NAN, 3e38F}) {
        if (scale_count > 1) scales[kHidden] = garbage;
        EXPECT_EQ(mean_of_fp8(codes, scales, mask, dtype), expected) << name(dtype);
      }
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
