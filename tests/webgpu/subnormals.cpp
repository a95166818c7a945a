// WGSL lets `unpack2x16float` flush f16 subnormals. The adapters at hand keep them, so the kernels
// here are compiled with a function of that name that does not.
#include "foveal/cache.hpp"
#include "webgpu/support.hpp"

namespace foveal::verify {
namespace {

using enum DType;

constexpr std::string_view kFlushingUnpack = R"(
fn unpack2x16float(word: u32) -> vec2f {
  let bits = vec2(word & 0xFFFFu, word >> 16u);
  let normal = ((bits & vec2(0x7FFFu)) << vec2(13u)) + vec2(112u << 23u);
  let magnitude = select(normal, vec2u(), (bits & vec2(0x7C00u)) == vec2u());
  return bitcast<vec2f>(magnitude | ((bits & vec2(0x8000u)) << vec2(16u)));
}
)";

/// The result for one key, whose value and its scales are all of the byte `code`.
float value_read(Device device, const std::string& route, DType format, int code) {
  Memory memory;
  const Shape shape{1, 1, 1, 32};
  Call call{.q = memory.input(f16, shape), .out = memory.output(f16, shape), .route = route};
  fill(call.q, 0);
  call.k = call.q;
  call.v = memory.input(format, shape);
  std::memset(call.v.data, code, row_bytes(format, 32));
  if (format == nvfp4) {
    call.v_scales = memory.input(scales_layout(call.v).dtype, {1, 1, 1, 2});
    std::memset(call.v_scales->data, code, 2);
  }
  const Placement placed(memory, device);
  attention(placed(call));
  const Output out = placed.collect(*call.out);
  return load_number(address_of(out.view(*call.out), {}), f16);
}

TEST_F(WebGpuEdited, SmallestCodesAndScalesAreReadWhereSubnormalsAreFlushed) {
  edit = [](std::string source) { return source.append(kFlushingUnpack); };
  const Device device = open();
  for (const char* route : {"webgpu.flash", "webgpu.decode"}) {
    SCOPED_TRACE(route);
    ASSERT_EQ(value_read(device, route, f16, 1), 0) << "the kernel does not flush";
    EXPECT_EQ(value_read(device, route, fp8, 1), 0x1p-9F);
    EXPECT_EQ(value_read(device, route, nvfp4, 1), 0x1p-10F);
    EXPECT_EQ(value_read(device, route, q8_0, 1), 0x101p-24F);
  }
}

}  // namespace
}  // namespace foveal::verify
