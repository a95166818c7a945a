// What DeepSeek V4 asks of a call: a second segment, caches with scale bytes, and an output that is
// inversely rotated and quantized.
#include <fmt/format.h>

#include <algorithm>

#include "conformance/spoil.hpp"
#include "conformance/suite.hpp"
#include "core/argument.hpp"
#include "core/footprint.hpp"
#include "core/validate.hpp"

namespace foveal::verify {
namespace {

using enum DType;

Case with_extra(Case c, Random& random) {
  c.extra = random.pick({0, 1, 31, 64, 65, 200});
  c.bias = c.qkv_bias = {};
  c.alibi = false;
  c.queries = std::min(c.queries, 40);
  for (int& length : c.q_lengths) length = std::min(length, c.queries);
  return c;
}

/// A layer of that model, over the batch and the visibility of a random case.
Case v4_case(int seed) {
  Random random(seed);
  Case c = with_extra(draw_case(seed), random);
  if (random.chance(0.25F)) c.extra.reset();
  c.kv_heads = 1;
  c.heads = random.pick({3, 16, 64, 128});
  c.queries = std::min(c.queries, 5);
  for (int& length : c.q_lengths) length = std::min(length, c.queries);
  c.d = c.dv = 512;
  c.dtype = bf16;
  c.k_dtype = c.v_dtype = random.pick({bf16, fp8_bf16});
  c.sharing = random.pick({Sharing::v_in_k, Sharing::v_in_k, Sharing::separate});
  c.mask = {};
  c.rising = false;
  if (random.chance(0.5F)) c.indices = random.pick({1, 64, 128, 130});
  if (random.chance(0.6F)) c.rotary = random.pick({32, 32, 5, 256});
  return c;
}

TEST_P(Routes, ExtraSegment) {
  Cases cases;
  for (int seed = 70000; seed < 70080; ++seed) {
    Random random(seed);
    cases.push_back(with_extra(draw_case(seed), random));
  }
  cases.push_back({.keys = 5000, .heads = 4, .dtype = bf16, .extra = 5000});
  check(cases);
}

TEST_P(Routes, CachesWithScaleBytes) {
  Cases cases;
  for (int seed = 71000; seed < 71050; ++seed) {
    Random random(seed);
    Case& c = cases.emplace_back(draw_case(seed));
    c.k_dtype = random.pick({nvfp4, nvfp4, fp8_bf16});
    c.v_dtype = random.pick({c.k_dtype, c.k_dtype, float_dtype(c.dtype), nvfp4});
    c.d = c.dv = c.k_dtype == nvfp4 ? random.pick({16, 48, 128}) : random.pick({128, 192});
    if (c.k_dtype != c.v_dtype) c.sharing = Sharing::separate;
    c.scales = random.pick({Scales::none, Scales::tensor});
    c.rising = false;
  }
  check(cases);
}

TEST_P(Routes, OutRotary) {
  Cases cases;
  for (int seed = 72000; seed < 72040; ++seed) {
    Case& c = cases.emplace_back(draw_case(seed));
    c.rotary = Random(seed).between(0, c.dv / 2);
  }
  check(cases);
}

TEST_P(Routes, DeepSeekV4Layers) {
  Cases cases;
  for (int seed = 73000; seed < 73050; ++seed) cases.push_back(v4_case(seed));
  check(cases);
}

TEST_P(Routes, PackedQueriesThatListKeys) {
  Cases cases;
  Random random(75000);
  for (const int batch : {1, 33, 1100}) {
    Case& c = cases.emplace_back(Case{.batch = batch,
                                      .queries = 2,
                                      .keys = 70,
                                      .heads = 2,
                                      .dtype = bf16,
                                      .packed_q = true,
                                      .padding = 3,
                                      .cache = Cache::paged,
                                      .causal = true,
                                      .indices = 66,
                                      .sinks = true});
    for (int i = 0; i < batch; ++i) {
      c.q_lengths.push_back(random.between(0, c.queries));
      c.k_lengths.push_back(random.between(0, c.keys));
    }
  }
  // A list of several chunks.
  cases.push_back({.keys = 6000,
                   .heads = 4,
                   .dtype = bf16,
                   .packed_q = true,
                   .indices = 5000,
                   .batch_invariant = true});
  check(cases);
}

/// Half the distance between the codes around `x`.
double half_step(DType format, double x) {
  const int exponent = std::ilogb(std::max(x, format == fp8 ? 0x1p-6 : 1.0));
  return std::ldexp(1, exponent - (format == fp8 ? 4 : 2));
}

/// Each value has to be the code nearest to one within the contract's tolerance, and each block's
/// largest has to be at the top of the format's range.
std::string quantization_fault(const Rows& out, Slot slot, int head,
                               const std::vector<double>& want, double tolerance) {
  double squares = 0;
  for (const double x : want) squares += x * x;
  const double slack = 16 * tolerance * std::sqrt(squares / static_cast<double>(want.size()));
  const int width = out.channels_per_scale;
  for (int block = 0; block * width < std::ssize(want); ++block) {
    const double scale = out.dtype == fp8 ? load<float>(out.scale_at(slot, head, block))
                                          : out.factor(slot, head, block);
    double largest = 0;
    for (int c = block * width; c < (block + 1) * width; ++c) {
      largest = std::max(largest, std::abs(want[c]));
      const double got = out.number(slot, head, c);
      const double bound = scale == 0
                               ? 6 * 0x1p-10 / out.divisor()
                               : scale * half_step(out.dtype, (std::abs(want[c]) + slack) / scale);
      // A subnormal scale can leave the largest values out of range.
      const bool is_coarse = out.dtype == nvfp4 && scale * out.divisor() < 0x1p-6;
      if (std::abs(got - want[c]) <= (squares == 0 ? 0 : (is_coarse ? 4 : 1) * bound + slack))
        continue;
      return fmt::format("channel {} is {}, expected {}", c, got, want[c]);
    }
    const double top = out.dtype == fp8 ? kLargestFp8 : kLargestFp4;
    const double rounding =
        out.dtype == fp8 ? 0 : top * half_step(fp8, scale * out.divisor()) / out.divisor();
    if (largest > 0 && !(std::abs(scale * top - largest) <= rounding + slack)) {
      return fmt::format("block {} has scale {}, expected {}", block, scale, largest / top);
    }
  }
  return "";
}

std::string quantization_fault(const Problem& p, const Rows& out) {
  const int step = 1 + p.heads / 5;
  const double bound = std::max({tolerance(p.q.dtype), tolerance(p.k.dtype), 1e-5});
  for (int index = 0; index < p.batch; ++index) {
    const Sequence s = sequence_of(p, index);
    for (int row = 0; row < s.queries * p.heads; row += step) {
      const int query = row / p.heads;
      const int head = row % p.heads;
      const std::string fault = quantization_fault(out, query_slot(p, s, query), head,
                                                   attend_exactly(p, s, query, head).out, bound);
      if (!fault.empty())
        return fmt::format("sequence {} query {} head {}: {}", index, query, head, fault);
    }
  }
  for (int token = first_padding_token(p); token < p.q.token_count; ++token) {
    if (!quantization_fault(out, {0, token}, p.heads - 1, std::vector<double>(p.dv), 0).empty()) {
      return "a padding row is not 0";
    }
  }
  return "";
}

TEST_P(Routes, QuantizedOutput) {
  for (int seed = 74000; seed < 74000 + scaled(24); ++seed) {
    Case c = v4_case(seed);
    c.keys = std::min(c.keys, 150);
    for (int& length : c.k_lengths) length = std::min(length, c.keys);
    if (seed % 2 == 0) {
      c.d = c.dv = std::array{seed % 3 == 0 ? 128 : 48, 128, 256}.at(seed / 6 % 3);
      c.k_dtype = c.v_dtype = c.dtype;
      c.extra = c.indices = c.rotary = std::nullopt;
      if (c.dv == 256) c.rotary = 32;
    }
    const bool is_swizzled = seed % 3 == 1;
    if (is_swizzled) c.out_layout = Layout::contiguous;
    Sample sample(c);

    ask_for_quantized_output(sample, seed % 3 == 0 ? fp8 : nvfp4,
                             is_swizzled ? ScaleOrder::swizzled : ScaleOrder::plain);
    if (!accepts(sample)) continue;
    const Call& host = sample.call;
    const Placement placed(sample.memory, device());
    const Problem problem = validate(placed(host));
    for (const Variant variant : variants_of(route(), problem, depth())) {
      SCOPED_TRACE(fmt::format("{}, {} splits", describe(c), variant.splits));
      run({&backend(), &route(), variant}, problem, {});
      const Output codes = placed.collect(*host.out);
      const Output scales = placed.collect(*host.out_scales);
      EXPECT_FALSE(has_stray_writes(codes, unblocked(*host.out)));
      EXPECT_FALSE(has_stray_writes(scales, *host.out_scales));
      const Tensor data = codes.view(*host.out);
      const Tensor factors = scales.view(*host.out_scales);
      if (is_swizzled) {
        const std::span bytes(static_cast<std::byte*>(factors.data), factors.elements());
        EXPECT_EQ(std::ranges::count(bytes, kPoison), 0) << "unwritten scales or padding";
      }
      const Rows out =
          Argument("out", data, {}).cache_rows("scales", factors, host.out_global_scale);
      ASSERT_EQ(quantization_fault(validate(host), out), "");
    }
  }
}

}  // namespace
}  // namespace foveal::verify
