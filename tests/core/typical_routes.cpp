// The route that typical calls get. Every route gives right results, so no other test would notice
// a call that falls to a slower one.
#include "core/support.hpp"
#include "cpu/isa.hpp"
#include "platform/x86.hpp"

namespace foveal::verify {
namespace {

using enum DType;

struct Typical {
  std::string_view route;
  int batch = 1;
  int queries = 1;
  int keys = 1;
  int heads = 32;
  int kv_heads = 8;
  int d = 128;
  int dv = d;
  DType dtype = bf16;
  DType cache = dtype;
  int page = 0;
  bool v_in_k = false;
  int indices = 0;
  bool batch_invariant = false;
};

/// The planner reads no array of these calls, so their addresses are made up.
std::string route_of(const Typical& t, Device device) {
  std::uintptr_t address = 0;
  const auto array = [&](DType dtype, std::initializer_list<int64_t> shape) {
    return Tensor::contiguous(reinterpret_cast<void*>(address += 1 << 20), dtype, shape, device);
  };
  const int tokens = t.page > 0 ? t.page : t.keys;
  const int outer = t.batch * t.keys / tokens;
  Call call{.q = array(t.dtype, {t.batch, t.queries, t.heads, t.d}),
            .k = array(t.cache, {outer, tokens, t.kv_heads, t.d}),
            .v = array(t.cache, {outer, tokens, t.kv_heads, t.dv}),
            .causal = true,
            .batch_invariant = t.batch_invariant};
  if (t.v_in_k) {
    call.v = call.k;
    call.v.shape[3] = t.dv;
  }
  if (t.page > 0) {
    call.page_table = array(i32, {t.batch, t.keys / t.page});
    call.kv_lengths = array(i32, {t.batch});
  }
  if (t.indices > 0) call.indices = array(i32, {t.batch, t.queries, t.indices});
  return explain(call).route;
}

void expect_routes(Device device, const std::vector<Typical>& calls) {
  for (size_t row = 0; row < calls.size(); ++row) {
    EXPECT_EQ(route_of(calls[row], device), calls[row].route) << "row " << row;
  }
}

class TypicalRoutes : public WithCacheDir {
 protected:
  void TearDown() override {
    cpu::use_isa("");
    WithCacheDir::TearDown();
  }
};

// clang-format off
TEST_F(TypicalRoutes, OnEachInstructionSet) {
  for (const cpu::Isa& isa : cpu::host_isas()) {
    SCOPED_TRACE(isa.name);
    cpu::use_isa(isa.name);
    const bool has_amx = isa.units == cpu::Units::amx;
    const std::string_view prompt = has_amx ? "cpu.amx" : "cpu.prefill";
    std::string_view bf16_prompt = prompt;
#ifdef FOVEAL_X86_UNITS
    if (isa.units == cpu::Units::bf16 && platform::is_amd()) bf16_prompt = "cpu.avx512bf16";
#else
    if (isa.units == cpu::Units::bf16) bf16_prompt = "cpu.neonbf16";
#endif
    expect_routes({}, {
        {.route = prompt, .queries = 1024, .keys = 1024, .dtype = f32},
        {.route = prompt, .queries = 1024, .keys = 1024, .dtype = f16},
        {.route = bf16_prompt, .queries = 1024, .keys = 1024},
        {.route = prompt, .batch = 4, .queries = 512, .keys = 512, .heads = 12, .kv_heads = 12, .d = 64, .dtype = f32},
        {.route = "cpu.decode", .keys = 8192, .dtype = f32},
        {.route = "cpu.decode", .keys = 8192},
        {.route = "cpu.decode", .keys = 8192, .dtype = f32, .cache = q8_0},
        {.route = "cpu.decode", .batch = 16, .keys = 1024, .heads = 8, .d = 64, .dtype = f16},
        {.route = "cpu.short", .batch = 256, .queries = 16, .keys = 16, .heads = 8, .d = 32, .dtype = f32},
        {.route = "cpu.prefill", .keys = 8192, .batch_invariant = true},
        {.route = "cpu.prefill", .queries = 1024, .keys = 1024, .batch_invariant = true}});
  }
}

TEST_F(TypicalRoutes, OnCudaWithAnH100) {
  const auto is_h100 = [](const DeviceInfo& info) {
    return info.device == Device{DeviceKind::cuda, 0} && info.name.starts_with("NVIDIA H100");
  };
  if (std::ranges::none_of(devices(), is_h100)) GTEST_SKIP() << "no H100";
  expect_routes({DeviceKind::cuda, 0}, {
      {.route = "cuda.sm90.prefill", .queries = 8192, .keys = 8192},
      {.route = "cuda.sm80.batched", .batch = 2048, .queries = 49, .keys = 49, .heads = 6, .kv_heads = 6, .d = 32},
      {.route = "cuda.sm90.prefill", .batch = 2, .queries = 1024, .keys = 8192, .page = 16},
      {.route = "cuda.sm90.prefill", .batch = 64, .keys = 4096, .page = 16, .batch_invariant = true},
      {.route = "cuda.sm90.decode", .batch = 64, .keys = 4096},
      {.route = "cuda.sm90.stream", .keys = 2048, .page = 16},
      {.route = "cuda.sm90.stream", .batch = 64, .keys = 4096, .heads = 8, .kv_heads = 1, .page = 16},
      {.route = "cuda.sm90.stream", .batch = 64, .keys = 4096, .page = 1},
      {.route = "cuda.sm90.copy", .batch = 2, .queries = 1024, .keys = 8192, .cache = fp8, .page = 16},
      {.route = "cuda.sm90.copy", .batch = 2, .queries = 1024, .keys = 8192, .page = 1},
      {.route = "cuda.sm90.fp8", .batch = 2, .queries = 1024, .keys = 65536, .cache = fp8, .page = 16},
      {.route = "cuda.sm90.wide", .batch = 64, .keys = 8192, .heads = 128, .kv_heads = 1, .d = 576, .dv = 512, .cache = fp8, .page = 64, .v_in_k = true},
      {.route = "cuda.sm90.wide", .queries = 2048, .keys = 16384, .heads = 16, .kv_heads = 2, .d = 512, .page = 16},
      {.route = "cuda.sm90.wide", .batch = 64, .keys = 8192, .heads = 128, .kv_heads = 1, .d = 576, .dv = 512, .page = 64, .v_in_k = true},
      {.route = "cuda.sm90.wide", .batch = 64, .keys = 8192, .heads = 128, .kv_heads = 1, .d = 576, .dv = 512, .v_in_k = true, .indices = 2048},
      {.route = "cuda.sm90.stream", .batch = 64, .keys = 8192, .cache = fp8, .page = 16},
      {.route = "cuda.sm90.copy", .batch = 2, .queries = 1024, .keys = 8192, .heads = 16, .kv_heads = 2, .d = 256, .cache = fp8, .page = 16}});
}
// clang-format on

}  // namespace
}  // namespace foveal::verify
