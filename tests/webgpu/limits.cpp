// Work beyond a device's limits is split. The limits here are small, so that the work can be.
#include "core/support.hpp"
#include "core/validate.hpp"
#include "webgpu/pass.hpp"
#include "webgpu/support.hpp"

namespace foveal::verify {
namespace {

using enum DType;

class WebGpuLimits : public WebGpu {
 protected:
  Device small_device() {
    WGPULimits limits = WGPU_LIMITS_INIT;
    limits.maxStorageBufferBindingSize = 96 << 10;
    limits.maxComputeWorkgroupsPerDimension = 70;
    static const Device device = [&] {
      open(for_matrices(), limits);
      // Dawn raises a limit below WebGPU's default to that.
      return adopt_as([&](webgpu::Facts& facts) {
        facts.binding_bytes = limits.maxStorageBufferBindingSize;
        facts.workgroups_per_dimension = limits.maxComputeWorkgroupsPerDimension;
      });
    }();
    return device;
  }
};

/// Each has a bias, so that one kernel of a route serves them all.
Cases oversized_cases(int d) {
  const int many = 64 / d;
  const Case base{.heads = 4, .kv_heads = 2, .d = d, .bias = "k", .sinks = true};
  Cases cases;
  const auto add = [&](int batch, int queries, int keys) -> Case& {
    Case& c = cases.emplace_back(base);
    c.batch = batch, c.queries = queries, c.keys = keys, c.seed = cases.size();
    return c;
  };
  add(80 * many, 9, 20);
  add(1, 300 * many, 30).causal = true;
  add(2, 3, 700 * many).kv_layout = Layout::reversed;
  add(1, 150, 300).bias = "hqk";
  for (const Cache cache : {Cache::packed, Cache::paged}) {
    Case& c = add(3, 200, 500 * many);
    c.packed_q = c.causal = true;
    c.q_lengths = {1, 200, 30};
    c.padding = 250;
    c.cache = cache;
    c.k_lengths = {500 * many, 210, 40};
  }
  return cases;
}

TEST_F(WebGpuLimits, EveryRouteSplitsWhatNoBindingHolds) {
  const Device device = small_device();
  for (const Route& route : backend_for(device.kind).routes()) {
    if (route.unavailable(device)) continue;
    int accepted = 0;
    for (const Case& c : oversized_cases(route.name == "webgpu.narrow" ? 16 : 64)) {
      const Outcome outcome = try_route(route, device, Sample(c), Judge::kDefaultEffort / 8);
      accepted += outcome.refusal ? 0 : 1;
      EXPECT_EQ(outcome.failure, "") << route.name;
    }
    EXPECT_GT(accepted, 0) << route.name;
  }
}

/// The cuts fall within its blocks.
TEST_F(WebGpuLimits, ABlockMaskIsSplitWithTheWork) {
  for (Case c : oversized_cases(64)) {
    c.block_mask = MaskedBlocks{.queries = 7, .keys = 36, .heads = 2, .differs_by_sequence = true};
    EXPECT_EQ(fault_on(small_device(), c, "webgpu.flash"), "");
  }
}

TEST_F(WebGpuLimits, BatchInvarianceOverSeveralBindingsIsRefused) {
  const Sample sample({.keys = 2000, .batch_invariant = true});
  const Placement placed(sample.memory, small_device());
  EXPECT_THAT(error_from([&] { attention(placed(sample.call)); }, ErrorKind::unsupported),
              HasSubstr("within one binding"));
}

TEST_F(WebGpuLimits, AFaultIsFoundInListsThatNoBindingHolds) {
  for (const int query : {0, 299}) {
    const Sample sample({.batch = 2, .queries = 300, .keys = 120, .d = 8, .indices = 100});
    store(address_of(*sample.call.indices, {1, query, 99}), 120);
    const Placement placed(sample.memory, small_device());
    attention(placed(sample.call));
    EXPECT_THAT(error_from(foveal::check, ErrorKind::invalid_value), HasSubstr("for sequence 1"));
  }
}

/// With many rows the device is full without splitting the keys, as one split stands for here.
TEST_F(WebGpu, NoSumIsSoLongThatItDropsSmallProbabilities) {
  const Sample sample({.keys = 1 << 16, .d = 8, .scale = 1});
  fill(sample.call.q, 1);
  fill(sample.call.k, 0);
  // The others have probabilities just under 2^-24, and together 0.3% of the row.
  fill(slice(slice(sample.call.k, 1, 0, 1), 3, 0, 1), 17);
  fill(sample.call.v, 1);
  const Placement placed(sample.memory, {DeviceKind::webgpu, 0});
  const Problem p = validate(placed(sample.call));
  Plan chosen = plan(p, "webgpu.flash", {});
  chosen.variant.splits = 1;
  run(chosen, p, {});
  EXPECT_EQ(Judge(sample.call)(placed.collect(sample.call)).failure, "");
}

TEST(WebGpuGrid, PackedTilesFollowTheTokens) {
  const Sample sample({.batch = 100, .queries = 64, .keys = 1, .d = 8, .packed_q = true});
  Problem p = validate(sample.call);
  // As on a device, where any sequence could have all the tokens.
  p.max_queries = p.q.token_count;
  const webgpu::Pass pass{p, webgpu::whole_of(p), {.tile_rows = 64}};
  EXPECT_EQ(pass.tiles(), p.q.token_count / 64 + p.batch);
}

/// The bytes that `write` leaves in an output, on a device.
template <class Write>
Output written(const Memory& memory, Device device, const Tensor& output, const Write& write) {
  const Placement placed(memory, device);
  write(placed);
  return placed.collect(output);
}

TEST_F(WebGpuLimits, AppendQuantizeAndMergeSplitToo) {
  Memory memory;
  Random random(1);
  const Tensor x = memory.input(f32, {2, 600, 2, 64});
  fill(x, [&](const Index& /*at*/) { return random.normal(); });
  const Tensor cache = memory.output(q8_0, {150, 16, 2, 64});
  const Tensor table = memory.input(i32, {2, 40});
  fill(table, [](const Index& at) { return (at[0] * 40 + at[1]) * 7 % 150; });
  const Tensor lengths = memory.integers(std::array{3, 30});
  const Tensor codes = memory.output(fp8, {2, 600, 2, 64});
  const Tensor scales = memory.output(f32, {2, 1});
  const Tensor lse = memory.input(f32, {2, 600, 2});
  fill(lse, 0);
  const Part merged{memory.output(f32, {2, 600, 2, 64}), memory.output(f32, {2, 600, 2})};

  const auto expect_as_on_cpu = [&](const Tensor& output, const auto& write) {
    EXPECT_TRUE(written(memory, small_device(), output, write) ==
                written(memory, {}, output, write))
        << name(output.dtype);
  };
  expect_as_on_cpu(cache, [&](const Placement& at) {
    append(
        {.k_cache = {at(cache)}, .k = at(x), .kv_lengths = at(lengths), .page_table = at(table)});
  });
  expect_as_on_cpu(codes, [&](const Placement& at) { quantize(at(x), {at(codes), at(scales)}); });
  // Two equal parts give their own values back, exactly.
  expect_as_on_cpu(merged.out, [&](const Placement& at) {
    const Part part{at(x), at(lse)};
    merge(std::array{part, part}, {at(merged.out), at(merged.lse)});
  });
}

}  // namespace
}  // namespace foveal::verify
