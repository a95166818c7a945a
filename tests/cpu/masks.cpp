// Keys that the CPU's kernels skip, and the layouts and ranges that have paths of their own.
#include <limits>

#include "conformance/spoil.hpp"
#include "conformance/suite.hpp"
#include "core/support.hpp"
#include "core/validate.hpp"
#include "cpu/backend.hpp"
#include "cpu/isa.hpp"
#include "cpu/thread_pool.hpp"
#include "cpu/workspace.hpp"

namespace foveal::verify {
namespace {

using enum DType;

constexpr float kLowest = std::numeric_limits<float>::lowest();

class CpuMasks : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { cpu::use_isa(GetParam()); }
  void TearDown() override { cpu::use_isa(""); }

  static void check(const Sample& sample) {
    for (const Route& route : cpu::backend().routes()) {
      if (route.unavailable({})) continue;
      EXPECT_EQ(try_route(route, {}, sample).failure, "") << route.name;
    }
  }
};

/// Blocks of 10 queries by 50 keys, of which a fifth are shown. Query 3 sees none.
bool shows(int64_t query, int64_t key) { return query != 3 && (query / 10 + key / 50) % 5 == 0; }

/// Fills the sample's mask or bias, whose axes are "qk".
void draw_blocks(const Sample& sample, float hidden) {
  if (sample.call.mask) {
    return fill(*sample.call.mask, [](const Index& at) { return shows(at[0], at[1]); });
  }
  fill(*sample.call.bias, [&](const Index& at) {
    if (!shows(at[0], at[1])) return hidden;
    return at[1] % 97 == 0 ? 1.5F : 0.0F;
  });
}

Results results_of(const Sample& sample) {
  const Placement placed(sample.memory, {});
  attention(placed(sample.call));
  return placed.collect(sample.call);
}

/// The same call with a gap after each entry of its mask or bias, which is then never mapped.
Results results_without_skipping(Sample& sample) {
  Tensor& term = sample.call.mask ? *sample.call.mask : *sample.call.bias;
  const Tensor dense = term;
  term = sample.memory.input(dense.dtype, {dense.shape[0], dense.shape[1]}, Layout::spread);
  for_each_index(dense, [&](const Index& at) {
    memcpy(address_of(term, at), address_of(dense, at), stride_bytes(dense.dtype));
  });
  Results results = results_of(sample);
  term = dense;
  return results;
}

/// What the pass over a sample's mask or bias finds.
struct Mapped {
  explicit Mapped(const Sample& sample) : problem(validate(sample.call)) {
    memory.resize(cpu::Workspace(problem, {}, 1, nullptr).bytes);
    maps = cpu::Workspace(problem, {}, 1, memory.data()).job.maps;
    cpu::fill_maps(problem, maps, cpu::pool_of({}), 1);
  }

  Problem problem;
  std::vector<std::byte> memory;
  cpu::MaskMaps maps;
};

const Case kBiased{.queries = 40, .keys = 333, .heads = 2, .d = 32, .dtype = f32, .bias = "qk"};

TEST_P(CpuMasks, CellsAreSortedIntoHiddenFullAndPartial) {
  const Sample sample(kBiased);
  draw_blocks(sample, -kInfinity);
  const Mapped mapped(sample);
  // Query 10 sees the keys from 200 to 249, and query 0 those below 50 and from 250 to 299.
  EXPECT_EQ(mapped.maps.bias.row(0, 1, 10)->shown, 0b11000000);
  EXPECT_EQ(mapped.maps.bias.row(0, 1, 0)->shown, 0b1110000011);
  EXPECT_EQ(mapped.maps.bias.row(0, 1, 0)->full, 0b0100000000);
  EXPECT_EQ(mapped.maps.bias.row(0, 1, 3)->shown, 0);
}

TEST_P(CpuMasks, SkippingKeepsTheBitsOfInvariantCalls) {
  for (const float hidden : {0.0F, -kInfinity, kLowest, -1e4F}) {
    for (const bool causal : {false, true}) {
      Case c = kBiased;
      c.keys = causal ? 2300 : 333;
      c.causal = causal;
      c.batch_invariant = true;
      if (hidden == 0) std::swap(c.mask, c.bias);
      Sample sample(c);
      draw_blocks(sample, hidden);
      EXPECT_EQ(Mapped(sample).maps.skips_faint, hidden == kLowest || hidden == -1e4F);
      const Results skipping = results_of(sample);
      EXPECT_TRUE(skipping == results_without_skipping(sample)) << hidden << " " << describe(c);
    }
  }
}

TEST_P(CpuMasks, PaddingOfTheLowestValue) {
  const std::pair<DType, float> lowest[] = {
      {f32, kLowest}, {bf16, from_bf16(0xFF7F)}, {f16, -65504}};
  for (const auto& [dtype, hidden] : lowest) {
    Case c = kBiased;
    c.dtype = c.k_dtype = c.v_dtype = dtype;
    c.narrow_options = true;
    // A window leaves some rows only padding, and these must not skip it.
    if (dtype != f16) c.window = Window{70, 20};
    const Sample sample(c);
    draw_blocks(sample, hidden);
    if (dtype == f16) fill(slice(*sample.call.bias, 0, 3, 1), 0);
    EXPECT_TRUE(Mapped(sample).maps.skips_faint);
    check(sample);
  }
}

TEST_P(CpuMasks, FinitePaddingStillCountsWhereItWouldChangeTheResult) {
  const std::function<void(const Call&)> edits[] = {
      [](const Call& call) { fill(slice(call.v, 1, 332, 1), NAN); },
      [](const Call& call) { fill(slice(call.k, 1, 332, 1), NAN); },
      [](const Call& call) { fill(slice(call.k, 1, 332, 1), 1e6); }};
  for (const auto& edit : edits) {
    Case c = kBiased;
    c.batch_invariant = true;
    Sample sample(c);
    fill(*sample.call.bias, [](const Index& at) { return at[1] < 40 ? 0 : -65504; });
    const Results plain = results_of(sample);
    edit(sample.call);
    const Results edited = results_of(sample);
    EXPECT_FALSE(edited == plain);
    EXPECT_TRUE(edited == results_without_skipping(sample));
  }
}

TEST_P(CpuMasks, NansInHiddenKeysReachNoRow) {
  for (Case c : in_each_dtype(kBiased)) {
    if (c.dtype != f32) std::swap(c.mask, c.bias);
    Sample sample(c);
    draw_blocks(sample, -kInfinity);
    spoil_hidden(sample);
    check(sample);
  }
}

TEST_P(CpuMasks, ScatteredRanges) {
  for (const int keys : {900, 9000}) {
    const Case c{.queries = 50,
                 .keys = keys,
                 .heads = keys / 900,
                 .d = 32,
                 .dtype = bf16,
                 .ranges = Ranges::random};
    Sample sample(c);
    fill(*sample.call.key_ranges,
         [&](const Index& at) { return at[1] * 7919 % keys + at[2] * (at[1] % 45); });
    spoil_hidden(sample);
    check(sample);
  }
}

TEST_P(CpuMasks, QueriesThatListTheSameExtraKeysShareThem) {
  for (const int entries : {4, 140}) {
    const Sample sample({.queries = entries == 4 ? 70 : 7,
                         .keys = 90,
                         .heads = 4,
                         .kv_heads = 2,
                         .d = 32,
                         .window = Window{20, 0},
                         .extra = entries});
    const Segment& extra = *sample.call.extra;
    fill(extra.k.data, [](const Index& at) { return (at[1] + at[2] + at[3]) % 3 - 1; });
    fill(extra.v.data, [](const Index& at) { return (at[1] * 3 + at[2] + at[3]) % 5; });
    // Runs of queries differ in their last entry alone.
    fill(extra.indices, [&](const Index& at) {
      const bool is_last = at[2] == entries - 1;
      return is_last && at[1] % 33 < 3 ? -1 : at[2] % extra.k.data.shape[1];
    });
    check(sample);
  }
}

/// A copy of [b, s, h, d] that is stored as [b, h, d, s].
Tensor with_tokens_last(const Tensor& from, Memory& memory) {
  const auto [b, s, h, d] = from.shape;
  Tensor to = memory.input(from.dtype, {b, h, d, s});
  to.shape = from.shape;
  to.strides = {h * d * s, 1, d * s, s};
  for_each_index(from, [&](const Index& at) {
    memcpy(address_of(to, at), address_of(from, at), stride_bytes(from.dtype));
  });
  return to;
}

TEST_P(CpuMasks, CachesWhoseLastAxisIsTheToken) {
  int turn = 0;
  for (const int queries : {1, 30}) {
    for (const int d : {64, 21}) {
      for (const int keys : {101, 533}) {
        Sample sample({.queries = queries,
                       .keys = keys,
                       .heads = 4,
                       .kv_heads = 2,
                       .d = d,
                       .dtype = kFloats[turn % 3],
                       .window = Window{keys - 40, 0},
                       .mask = turn % 4 == 1 ? "qk" : ""});
        spoil_hidden(sample);
        if (++turn != 4) sample.call.k = with_tokens_last(sample.call.k, sample.memory);
        if (turn != 3) sample.call.v = with_tokens_last(sample.call.v, sample.memory);
        check(sample);
      }
    }
  }
}

std::vector<std::string> best_and_least_isa() {
  const std::vector<cpu::Isa> isas = cpu::host_isas();
  std::vector<std::string> names{std::string(isas.front().name)};
  if (isas.size() > 1) names.emplace_back(isas.back().name);
  return names;
}

INSTANTIATE_TEST_SUITE_P(, CpuMasks, testing::ValuesIn(best_and_least_isa()),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace foveal::verify
