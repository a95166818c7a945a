#include <cmath>

#include "cache/support.hpp"

namespace foveal::verify {
namespace {

using enum DType;
using testing::ElementsAreArray;

const Shape kShape{2, 5, 3, 96};

/// The e4m3 code nearest to `x`, the even one of two, found by trying them all.
int nearest_fp8(float x) {
  int best = 0;
  for (int code = 1; code < 0x7F; ++code) {
    const double gain = std::abs(std::abs(double{x}) - from_fp8(best)) -
                        std::abs(std::abs(double{x}) - from_fp8(code));
    if (gain > 0 || (gain == 0 && code % 2 == 0)) best = code;
  }
  return best | (std::signbit(x) ? 0x80 : 0);
}

TEST_P(Caches, Fp8RoundsToTheNearestEvenCodeAndSaturates) {
  std::vector<float> values{449, 464, 500, 1e9F, 1e-9F, 0x1p-10F};
  for (int code = 0; code < 0x7E; ++code) {
    const float tie = (from_fp8(code) + from_fp8(code + 1)) / 2;
    values.insert(values.end(),
                  {from_fp8(code), -tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 1e9F)});
  }
  std::vector<int> expected(values.size());
  std::ranges::transform(values, expected.begin(), nearest_fp8);
  values.insert(values.end(), {-kInfinity, NAN});
  expected.insert(expected.end(), {0xFE, 0x7F});

  const Tensor x = memory_.input(f32, {std::ssize(values)});
  fill(x, [&](const Index& i) { return values[i[0]]; });
  const Tensor out = memory_.output(fp8, {std::ssize(values)});
  quantize_there(x, {.data = out, .may_saturate = true});
  EXPECT_THAT(row_at(out, {}), ElementsAreArray(expected));
}

TEST_P(Caches, BlocksHaveTheLayoutAndRoundingOfGgml) {
  const auto block_of = [&](DType format, const std::map<int64_t, float>& values) {
    const Tensor x = memory_.input(f32, {32});
    fill(x, [&](const Index& i) { return values.contains(i[0]) ? values.at(i[0]) : 0; });
    const Tensor out = memory_.output(format, {32});
    quantize_there(x, {out});
    return row_at(out, {});
  };
  // The scale is 2, and halves round away from zero.
  std::vector<uint8_t> q8{0x00, 0x40, 0x81, 1, 3, 0xFD, 0};
  q8.resize(kQ8BlockBytes);
  EXPECT_EQ(block_of(q8_0, {{0, -254}, {1, 1}, {2, 5}, {3, -5}, {4, std::nextafter(1.0F, 0.0F)}}),
            q8);

  // The first of two extremes sets the scale, -2. The other is cut off at code 15.
  std::vector<uint8_t> q4{0x00, 0xC0, 0x80, 0x8F, 0x68, 0x99};
  q4.resize(kQ4BlockBytes, 0x88);
  EXPECT_EQ(block_of(q4_0, {{0, 16}, {1, -16}, {2, 1}, {18, 4}, {3, -1}, {19, -2}}), q4);

  EXPECT_EQ(block_of(q8_0, {}), std::vector<uint8_t>(kQ8BlockBytes));
}

TEST_P(Caches, BlocksEqualThoseOfTheHostEncoder) {
  for (const DType format : {q8_0, q4_0}) {
    for (const DType dtype : kFloats) {
      const Tensor x =
          random_input(dtype, kShape, dtype == f16 ? Layout::spread : Layout::transposed);
      const Tensor out = memory_.output(format, kShape);
      const Tensor expected = memory_.output(format, kShape);
      quantize(x, {expected});
      quantize_there(x, {out});
      for_each_index(x, [&](const Index& i) {
        ASSERT_NEAR(number_at({out}, i), number_at({x}, i), format == q8_0 ? 0.025 : 0.7);
        if (i[3] == 0) {
          ASSERT_EQ(row_at(out, i), row_at(expected, i));
        }
      });
    }
  }
}

TEST_P(Caches, FittedScalesMapTheLargestElementThatTheyCoverTo448) {
  for (const Shape& shape : {Shape{}, {3, 1}, {2, 1, 1, 1}, {6}, {2, 5, 3, 1}, {2, 5, 3, 6}}) {
    const Tensor x = random_input(bf16, kShape, Layout::padded, 30);
    const foveal::Cache out{memory_.output(fp8, kShape), memory_.output(f32, shape)};
    quantize_there(x, out);
    const auto scale_of = [&](Index index) {
      Index own{};
      index[3] = shape.empty() ? 0 : index[3] * shape.back() / kShape[3];
      for (size_t axis = 0; axis < shape.size(); ++axis) {
        own[axis] = index[4 - shape.size() + axis] % shape[axis];
      }
      return address_of(*out.scales, own);
    };
    std::map<std::byte*, float> largest;
    for_each_index(x, [&](const Index& i) {
      const float value = number_at({x}, i);
      largest[scale_of(i)] = std::max(largest[scale_of(i)], std::abs(value));
      ASSERT_EQ(load<uint8_t>(address_of(out.data, i)), to_fp8(value / load<float>(scale_of(i))));
    });
    EXPECT_EQ(std::ssize(largest), out.scales->elements());
    for (const auto& [scale, magnitude] : largest) EXPECT_EQ(load<float>(scale), magnitude / 448);
  }
}

TEST_P(Caches, KeptScalesAreOnlyRead) {
  const Tensor x = random_input(f32, kShape, {}, 100);
  const foveal::Cache out{memory_.output(fp8, kShape), memory_.output(f32, {3, 1})};
  fill(*out.scales, 0.25);
  quantize_there(x, out, Scaling::keep);
  for_each_index(x, [&](const Index& i) {
    ASSERT_EQ(number_at(out, i), 0.25F * from_fp8(to_fp8(4 * number_at({x}, i))));
  });
}

TEST_P(Caches, ANaNShowsAndSpoilsNoMoreThanItsBlock) {
  for (const DType format : {fp8, q8_0, q4_0}) {
    const Tensor x = random_input(f32, kShape);
    store(address_of(x, {1, 2, 0, 40}), NAN);
    foveal::Cache out{memory_.output(format, kShape)};
    if (format == fp8) out.scales = memory_.output(f32, {});
    quantize_there(x, out);
    int nans = 0;
    for_each_index(x, [&](const Index& i) { nans += is_nan(number_at(out, i)) ? 1 : 0; });
    EXPECT_TRUE(is_nan(number_at(out, {1, 2, 0, 40}))) << name(format);
    EXPECT_EQ(nans, format == fp8 ? 1 : kBlockChannels) << name(format);
  }
}

TEST_P(Caches, ScalesOfZerosOrOfNothingAre1) {
  for (const int64_t tokens : {0, 4}) {
    const Tensor x = random_input(f16, {1, tokens, 2, 8}, {}, 0);
    const foveal::Cache out{memory_.output(fp8, {1, tokens, 2, 8}), memory_.output(f32, {2, 1})};
    quantize_there(x, out);
    for (const int head : {0, 1}) EXPECT_EQ(load<float>(address_of(*out.scales, {head})), 1);
  }
}

TEST_P(Caches, DequantizeRoundsEachStoredNumberOnce) {
  for (const DType format : {fp8, q8_0, q4_0}) {
    foveal::Cache stored{memory_.output(format, kShape)};
    if (format == fp8) stored.scales = memory_.output(f32, {5, 1, 4});
    quantize(random_input(f32, kShape), stored);
    for (const DType dtype : kFloats) {
      const Tensor out =
          memory_.output(dtype, kShape, dtype == bf16 ? Layout::spread : Layout::odd);
      const Placement placed(memory_, device());
      dequantize(on_device(placed, stored), placed(out));
      const Output output = placed.collect(out);
      EXPECT_FALSE(has_stray_writes(output, out));
      for_each_index(out, [&](const Index& i) {
        std::byte rounded[4];
        store_number(rounded, dtype, number_at(stored, i));
        ASSERT_EQ(number_at({output.view(out)}, i), load_number(rounded, dtype));
      });
    }
  }
}

TEST(Quantize, RefusesValuesThatNoFittedScaleCovers) {
  Memory memory;
  const Tensor x = memory.input(f32, {4, 64});
  for (const auto& [format, value] :
       {std::pair{fp8, 500.0}, {fp8, 1e-3}, {q8_0, 1e7}, {q4_0, 1e6}}) {
    fill(x, value);
    EXPECT_THROW(quantize(x, {memory.output(format, {4, 64})}), RangeError) << name(format);
  }
}

TEST(Quantize, RefusesBadInput) {
  Memory memory;
  const Tensor x = memory.input(f32, {4, 64});
  const Tensor blocks = memory.output(q8_0, {4, 64});
  const Tensor bytes = memory.output(fp8, {4, 64});
  const auto error = [](const Tensor& from, const foveal::Cache& to, ErrorKind kind = {}) {
    return error_from([&] { quantize(from, to); }, kind);
  };
  EXPECT_THAT(error(x, {memory.output(f16, {4, 64})}, ErrorKind::invalid_type),
              HasSubstr("out has dtype f16"));
  EXPECT_THAT(error(slice(x, 0, 0, 3), {blocks}), HasSubstr("the shape of x"));
  EXPECT_THAT(error(slice(x, 1, 0, 40), {slice(blocks, 1, 0, 40)}), HasSubstr("blocks of 32"));
  EXPECT_THAT(error(x, {blocks, memory.output(f32, {})}), HasSubstr("expected fp8"));
  EXPECT_THAT(error(x, {bytes, memory.output(f32, {4, 5})}), HasSubstr("divisor"));
  EXPECT_THAT(error(x, {bytes, slice(x, 1, 0, 1)}), HasSubstr("scales overlaps x"));
  EXPECT_THAT(error(x, {Tensor::contiguous(x.data, fp8, {4, 64})}), HasSubstr("out overlaps x"));
  EXPECT_THAT(error(memory.input(f32, {2048}), {memory.output(fp8, {2048})}),
              HasSubstr("1 to 1024"));
  EXPECT_THAT(error_from([&] { dequantize({x}, x); }, ErrorKind::invalid_type),
              HasSubstr("x has dtype f32"));
}

}  // namespace
}  // namespace foveal::verify
