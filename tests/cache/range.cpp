// A token that a format cannot hold is refused on the host, and reported by every device.
#include "cache/support.hpp"

namespace foveal::verify {
namespace {

using enum DType;

constexpr int kD = 128;

/// A format, its shared scale or 0 for none, and the limits of docs/guide/caches.md under that
/// scale.
struct Limits {
  DType format;
  float scale;
  float least;
  float most;
};

constexpr std::array kLimits{Limits{fp8, 0, 1.0F / 16, 464},     Limits{fp8, 4, 0.25F, 1856},
                             Limits{nvfp4, 50, 9.4e-4F, 62.7F},  Limits{q8_0, 0, 1.2e-4F, 8.3e6F},
                             Limits{q4_0, 0, 1.9e-6F, 5.2e5F},   Limits{f16, 0, 6.1e-5F, 65519},
                             Limits{fp8_bf16, 0, 7.6e-6F, 3e38F}};

foveal::Cache cache_with(Memory& memory, const Limits& limits, const Shape& shape) {
  foveal::Cache cache = empty_cache(memory, limits.format, shape);
  if (limits.format != fp8) return cache;
  cache.scales.reset();
  if (limits.scale == 0) return cache;
  cache.scales = memory.output(f32, {shape[2], 1});
  fill(*cache.scales, limits.scale);
  return cache;
}

/// Two sequences of two ordinary tokens. The last token has one number in each of its two heads.
Tensor tokens_with(Memory& memory, float first_head, float second_head) {
  const Tensor x = memory.input(f32, {2, 2, 2, kD});
  fill(x, [&](const Index& at) -> double {
    if (at[0] == 0 || at[1] == 0) return 1;
    return at[3] != 45 ? 0 : at[2] == 0 ? first_head : -second_head;
  });
  return x;
}

TEST_P(Caches, AppendComplainsOfATokenOutsideTheRange) {
  for (const Limits& limits : kLimits) {
    for (const bool is_value : {false, true}) {
      SCOPED_TRACE(std::string(name(limits.format)) + (is_value ? " values" : " keys"));
      const auto complaint = [&](float first_head, float second_head, bool may_saturate = false) {
        Memory memory;
        Append call{.k_cache = cache_with(memory, limits, {2, 3, 2, kD}),
                    .v_cache = cache_with(memory, limits, {2, 3, 2, kD}),
                    .k = tokens_with(memory, 1, 1),
                    .v = tokens_with(memory, 1, 1),
                    .kv_lengths = memory.integers(std::array{0, 1})};
        (is_value ? *call.v : call.k) = tokens_with(memory, first_head, second_head);
        (is_value ? *call.v_cache : call.k_cache).may_saturate = may_saturate;
        return complaint_of([&] { append_there(Placement(memory, device()), call); });
      };
      const auto names_it = HasSubstr(is_value ? "v_cache" : "k_cache");
      const float faint = limits.least * 0.9F;
      EXPECT_EQ(complaint(limits.least * 1.1F, limits.most * 0.98F), "");
      EXPECT_EQ(complaint(0, 0), "");
      EXPECT_EQ(complaint(1, kInfinity), "");
      EXPECT_THAT(complaint(faint, faint), names_it);
      const bool judges_each_head = limits.format == fp8 || limits.format == nvfp4;
      EXPECT_EQ(complaint(faint, 1).empty(), !judges_each_head);
      if (limits.format == fp8_bf16) continue;
      EXPECT_THAT(complaint(1, limits.most * 1.02F), names_it);
      EXPECT_EQ(complaint(faint, limits.most * 2, /*may_saturate=*/true), "");
    }
  }
}

TEST_P(Caches, AppendComplainsOfAnF16KeyThatOverflowsAsItIsTurned) {
  const auto complaint = [&](double size) {
    Memory memory;
    const Tensor angles = memory.input(f32, {1, 8});
    const Append call{.k_cache = {memory.output(f16, {1, 1, 1, 16})},
                      .k = memory.input(f16, {1, 1, 1, 16}),
                      .kv_lengths = memory.integers(std::array{0}),
                      .rotary = Rotary{angles, angles}};
    fill(angles, 0.75);
    fill(call.k, size);
    return complaint_of([&] { append_there(Placement(memory, device()), call); });
  };
  EXPECT_THAT(complaint(60000), HasSubstr("k_cache"));
  EXPECT_EQ(complaint(40000), "");
  EXPECT_EQ(complaint(1e-6), "");
}

TEST_P(Caches, QuantizeComplainsOfWhatItsFormatWouldOverflow) {
  for (const Limits& limits : {kLimits[0], kLimits[3], kLimits[4]}) {
    SCOPED_TRACE(name(limits.format));
    const auto complaint = [&](float size, bool may_saturate = false) {
      foveal::Cache out = cache_with(memory_, limits, {2, 2, 2, kD});
      out.may_saturate = may_saturate;
      return complaint_of([&] { quantize_there(tokens_with(memory_, size, size), out); });
    };
    EXPECT_THAT(complaint(limits.most * 1.02F), HasSubstr(on_gpu() ? "token 3" : "x has a token"));
    EXPECT_EQ(complaint(limits.most * 0.98F), "");
    EXPECT_EQ(complaint(limits.most * 2, /*may_saturate=*/true), "");
    EXPECT_EQ(complaint(limits.least / 2).empty(), is_blocked(limits.format));
  }
}

TEST_P(Caches, QuantizeComplainsOfAWhollyFaintTensor) {
  for (const Limits& limits : {kLimits[3], kLimits[4], kLimits[6]}) {
    SCOPED_TRACE(name(limits.format));
    // The first token is zeros, and one number of a later one stands out.
    const auto complaint = [&](float most, float one, bool may_saturate = false) {
      const Tensor x = memory_.input(f32, {2, 3, 2, kD});
      fill(x, [&](const Index& at) { return at[0] == 0 && at[1] == 0 ? 0 : most; });
      store(address_of(x, {1, 1, 1, 45}), one);
      foveal::Cache out = cache_with(memory_, limits, {2, 3, 2, kD});
      out.may_saturate = may_saturate;
      return complaint_of([&] { quantize_there(x, out); });
    };
    const auto names_the_remedy = HasSubstr("use bf16");
    EXPECT_THAT(complaint(1e-8F, 1e-8F), names_the_remedy);
    EXPECT_THAT(complaint(0, -limits.least * 0.9F), names_the_remedy);
    EXPECT_THAT(complaint(1e-8F, kInfinity), names_the_remedy);
    EXPECT_EQ(complaint(1e-8F, -limits.least * 1.1F), "");
    EXPECT_EQ(complaint(1, 1e-8F), "");
    EXPECT_EQ(complaint(0, 0), "");
    EXPECT_EQ(complaint(1e-8F, 1e-8F, /*may_saturate=*/true), "");
  }
}

TEST_P(Caches, QuantizeFitsATensorOfAnySizeOrComplains) {
  for (const DType format : {fp8, nvfp4}) {
    for (const float size : {1.2e-38F, 1e-33F, 3e-27F, 4e-27F, 1e-10F, 1e30F, 3e38F}) {
      SCOPED_TRACE(testing::Message() << name(format) << " at " << size);
      const Tensor x = memory_.input(f32, {1, 2, 2, kD});
      fill(x, size);
      foveal::Cache out = empty_cache(memory_, format, {1, 2, 2, kD});
      const std::string complaint = complaint_of([&] {
        const Placement placed(memory_, device());
        quantize(placed(x), on_device(placed, out));
        bring_back(placed, out);
        if (out.global_scale) bring_back(placed, {*out.global_scale});
      });
      if (format == nvfp4 && size < 3.2e-27F) {
        EXPECT_THAT(complaint, HasSubstr("use bf16"));
      } else {
        EXPECT_EQ(complaint, "");
        const double divisor =
            out.global_scale ? load<float>(address_of(*out.global_scale, {})) : 1;
        EXPECT_NEAR(number_at(out, {0, 1, 1, 5}) / divisor / size, 1, 0.03);
      }
    }
  }
}

}  // namespace
}  // namespace foveal::verify
