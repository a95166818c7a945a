// What the routes on subgroup matrices have to get right beyond the conformance suite.
#include "core/support.hpp"
#include "webgpu/support.hpp"

namespace foveal::verify {
namespace {

using enum DType;

constexpr const char* kMatrix = "webgpu.matrix";

TEST_F(WebGpu, MatricesNeedTheirFeatures) {
  EXPECT_THAT(
      error_from([&] { fault_on(open({subgroups()}), Case{}, kMatrix); }, ErrorKind::unsupported),
      HasSubstr("needs subgroup matrices"));
  const Device without_f16 = open({subgroups(), webgpu::kSubgroupMatrices});
  EXPECT_FALSE(webgpu::facts_of(without_f16).f16_matrices);
}

/// Scales each channel of q up and that of k down by `spread` to a power from -1 to 1, and V by
/// `size`. The scores stay ordinary.
std::string fault_with_sizes(Device device, DType dtype, float spread, float size) {
  const Sample sample({.queries = 20, .keys = 70, .dtype = dtype});
  Random random(1);
  const auto factor = [&](const Index& at) { return std::pow(spread, at[3] % 3 - 1); };
  fill(sample.call.q, [&](const Index& at) { return random.normal() * factor(at); });
  fill(sample.call.k, [&](const Index& at) { return random.normal() / factor(at); });
  fill(sample.call.v, [&](const Index& /*at*/) { return random.normal() * size; });
  return fault_on(device, sample, kMatrix);
}

TEST_F(WebGpu, MatricesOfF16TakeNumbersOfAnySize) {
  const Device device = open(for_matrices());
  if (!webgpu::facts_of(device).f16_matrices) GTEST_SKIP() << "needs subgroup matrices of f16";
  for (const DType dtype : {f32, bf16}) {
    for (const float spread : {1.0F, 30.0F, 1e3F, 1e5F, 1e12F}) {
      for (const float size : {1e-25F, 1e25F}) {
        EXPECT_EQ(fault_with_sizes(device, dtype, spread, size), "")
            << name(dtype) << " " << spread << " " << size;
      }
    }
  }
}

/// Matrices of 8 by 8 floats, of which each lane has a row. A right factor is a place in `room`.
constexpr std::string_view kModel = R"(
alias Left = Octet;
alias Sum = Octet;
struct Right { at: u32, row_stride: u32, column_stride: u32 }

fn load_left(at: u32, stride: u32) -> Left {
  return Octet(floats(at + me % 8u * stride), floats(at + me % 8u * stride + 1u));
}
fn load_right(at: u32, stride: u32) -> Right { return Right(4u * at, 4u * stride, 1u); }
fn load_right_transposed(at: u32, stride: u32) -> Right { return Right(4u * at, 1u, 4u * stride); }
fn store_sum(sum: Sum, at: u32, stride: u32) {
  room[at + me % 8u * stride] = bitcast<vec4u>(sum[0]);
  room[at + me % 8u * stride + 1u] = bitcast<vec4u>(sum[1]);
}
fn multiply_add(a: Left, b: Right, sum: Sum) -> Sum {
  var result = sum;
  for (var n = 0u; n < 64u; n++) {
    let at = b.at + n / 8u * b.row_stride + n % 8u * b.column_stride;
    result[n / 4u % 2u][n % 4u] += a[n / 32u][n / 8u % 4u] * floats(at / 4u)[at % 4u];
  }
  return result;
}
)";

/// Only Apple's GPUs have matrices of f32. Here the compiler checks the kernels with the real ones,
/// and they run with a model in their place.
TEST_F(WebGpuEdited, MatricesOfF32OnAModel) {
  if (!webgpu::facts_of(open(for_matrices())).f16_matrices) GTEST_SKIP() << "needs matrices";
  edit = [this](std::string source) {
    const size_t first = source.find("alias Left");
    if (first == std::string::npos) return source;
    WGPUShaderSourceWGSL text{{nullptr, WGPUSType_ShaderSourceWGSL}, webgpu::view_of(source)};
    const WGPUShaderModuleDescriptor real{&text.chain, {}};
    webgpu::wgpu().ShaderModuleRelease(original(handle_.get(), &real));
    return source.replace(first, source.find("const PARTS") - first, kModel);
  };
  const Device device = adopt_as([](webgpu::Facts& facts) {
    facts.f16_matrices = {};
    facts.f32_matrices = {8, 8, 8};
  });
  const Case prompt{.queries = 40, .keys = 70, .causal = true};
  EXPECT_EQ(fault_on(device, prompt, kMatrix), "");
  const Case wide{.queries = 20, .keys = 50, .d = 136, .dtype = f32};
  EXPECT_EQ(fault_on(device, wide, "webgpu.materialized.matrix"), "");
}

}  // namespace
}  // namespace foveal::verify
