// What each `Variant::tile` stands for. Users' tuning entries hold these numbers, so a table may
// grow at its end and never be reordered.
#include <fmt/ranges.h>

#include "core/support.hpp"
#include "core/validate.hpp"
#include "cpu/rules.hpp"
#include "cuda/sm100/shapes.hpp"
#include "cuda/sm80/layout.hpp"
#include "cuda/sm90/shapes.hpp"
#include "decomposed/blocking.hpp"
#include "webgpu/shapes.hpp"

namespace foveal::verify {
namespace {

using testing::StartsWith;

/// Each row's `fields`, as "1/2/3 4/5/6 ".
template <class Table, class Fields>
std::string rows_of(const Table& table, Fields fields) {
  std::string text;
  for (const auto& row : table) text += fmt::format("{} ", fmt::join(fields(row), "/"));
  return text;
}

TEST(VariantNumbers, OfHopper) {
  const auto fields = [](const cuda::sm90::Shape& s) {
    return std::array{s.d, s.dv, s.slabs, s.block_keys, s.key_stages, static_cast<int>(s.fp8)};
  };
  EXPECT_THAT(
      rows_of(cuda::sm90::kShapes, fields),
      StartsWith(
          "64/64/3/128/4/0 64/64/4/64/6/0 64/64/4/64/3/0 80/80/3/96/2/0 96/96/3/80/3/0 "
          "128/128/3/64/4/0 128/128/2/176/2/0 128/128/3/64/2/0 192/128/2/128/2/0 192/192/2/96/2/0 "
          "256/256/2/64/2/0 256/256/2/48/2/0 64/64/1/128/6/0 128/128/1/128/3/0 256/256/1/64/3/0 "
          "128/128/3/64/4/1 128/128/3/128/3/2 128/128/2/128/4/2 "));
}

TEST(VariantNumbers, OfBlackwell) {
  const auto fields = [](const cuda::sm100::Shape& s) {
    return std::array{s.rows, s.slabs, s.d, s.dv};
  };
  EXPECT_THAT(rows_of(cuda::sm100::kShapes, fields),
              StartsWith("128/2/192/128 128/1/256/256 64/1/576/512 "));
}

TEST(VariantNumbers, OfThePortableKernels) {
  using namespace cuda::sm80;
  const auto fields = [](const cuda::sm80::Shape& s) {
    return std::array{s.element_bytes(),
                      s.dv,
                      s.block_keys,
                      s.warps,
                      s.fragments,
                      static_cast<int>(s.format),
                      int{s.keeps_split_queries}};
  };
  EXPECT_THAT(
      rows_of(kShapes, fields),
      StartsWith(
          "2/64/32/0/1/0/0 2/128/32/0/1/0/0 2/256/16/0/1/0/0 4/32/16/0/1/0/0 4/64/32/0/1/0/0 "
          "4/128/32/0/1/0/0 4/256/16/0/1/0/0 4/64/8/0/1/0/0 2/64/64/4/2/0/0 2/128/64/4/2/0/0 "
          "2/64/64/4/1/0/0 2/128/64/4/1/0/0 2/256/32/4/1/0/0 2/128/32/4/2/3/0 4/64/32/4/2/0/0 "
          "4/64/32/4/2/0/1 2/64/32/1/1/3/0 2/128/32/1/1/3/0 2/256/16/1/1/3/0 2/128/32/1/1/4/0 "
          "2/128/32/1/1/5/0 2/128/32/1/1/6/0 4/32/16/1/1/0/0 "));
  EXPECT_EQ((WorkerConfig{.shape = 12, .warps = 4}.number()), 124);
  EXPECT_THAT(WorkerConfig::numbered(124), testing::FieldsAre(12, 4));
}

TEST(VariantNumbers, OfWebGpu) {
  const auto block = [](const webgpu::BlockShape& s) {
    return std::array{s.threads, s.rows, s.keys, s.width(), s.chunk};
  };
  EXPECT_THAT(
      rows_of(webgpu::kFlashShapes, block),
      StartsWith("128/64/64/64/8 128/64/64/64/4 64/32/32/64/4 128/64/64/128/8 128/64/64/128/4 "
                 "64/32/32/128/4 256/64/64/256/8 128/32/64/256/4 128/64/32/128/4 "));
  const auto matrix = [](const webgpu::MatrixTile& t) {
    return std::array{t.vectors, t.rows, t.keys, t.channels};
  };
  EXPECT_THAT(rows_of(webgpu::kMatrixTiles, matrix),
              StartsWith("1/64/64/64 1/64/32/64 1/128/64/128 1/64/32/128 1/32/32/128 1/32/32/256 "
                         "2/64/64/64 2/64/32/64 2/32/32/64 2/64/32/128 2/32/32/128 "));
  EXPECT_THAT(
      rows_of(webgpu::kShortShapes, block),
      StartsWith("32/16/16/32/4 64/32/32/32/4 32/16/16/64/4 64/32/32/64/4 64/32/32/128/4 "));
  const auto decode = [](const webgpu::DecodeShape& s) {
    const auto [rows, keys, threads_of_a_key, batch] = s;
    return std::array{rows, keys, threads_of_a_key};
  };
  EXPECT_THAT(rows_of(webgpu::kDecodeShapes, decode), StartsWith("4/64/8 4/64/4 8/64/8 8/64/4 "));
  EXPECT_THAT(rows_of(webgpu::kNarrowRows, [](int rows) { return std::array{rows}; }),
              StartsWith("32 8 1 "));
}

TEST(VariantNumbers, OfTheDecomposedRoutes) {
  EXPECT_THAT(decomposed::Blocking::of({257, 8}), testing::FieldsAre(128, 8, true));
  EXPECT_EQ((decomposed::Blocking{128, 8, false}.variant()), (Variant{256, 8}));
}

TEST(VariantNumbers, OfTheCpuHalveTheRowsOfATask) {
  const Problem p = validate(Sample({.queries = 1152, .keys = 8, .d = 8}).call);
  for (int tile = 0; tile < cpu::Prefill::kTiles; ++tile) {
    EXPECT_EQ(cpu::Prefill::schedule(p, tile).rows(), 576 >> tile);
    EXPECT_EQ(cpu::Short::schedule(p, tile).rows(), 384 >> tile);
  }
}

}  // namespace
}  // namespace foveal::verify
