// A value in an index array that the host would have refused becomes an error on a device too: the
// next call raises it, or `check` does. Legal padding raises nothing.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include "conformance/spoil.hpp"
#include "conformance/sweep.hpp"
#include "foveal/cache.hpp"

namespace foveal::verify {
namespace {

using enum DType;
using testing::HasSubstr;

void set(const Tensor& t, const Index& at, int value) { store(address_of(t, at), value); }

/// `faulty` queues a call whose `argument` is wrong, and `wait` waits for it without raising.
void expect_raised_once(Device device, std::string_view argument,
                        const std::function<void()>& faulty, const std::function<void()>& wait) {
  if (device.kind == DeviceKind::cpu) {
    EXPECT_THAT(message_thrown_by(faulty), HasSubstr(std::string(argument)));
    return;
  }
  ASSERT_EQ(message_thrown_by(faulty), "");
  EXPECT_THAT(reported_fault(), HasSubstr(std::string(argument))) << "from check()";
  EXPECT_EQ(reported_fault(), "") << "from a second check()";
  ASSERT_EQ(message_thrown_by(faulty), "");
  wait();
  EXPECT_THAT(message_thrown_by(faulty), HasSubstr(std::string(argument))) << "from the next call";
  EXPECT_EQ(reported_fault(), "") << "from check() after the next call";
}

/// A way to make a valid case wrong in sequence 1.
struct Mistake {
  std::string_view argument;
  void (*prepare)(Case&);
  void (*commit)(const Case&, const Call&);
};

void pack(Case& c) {
  c.packed_q = c.max_q = true;
  c.cache = Cache::packed;
}

/// Leaves sequence 0 one token short, so that sequence 1 can take one more than the mask has.
void pack_under_mask(Case& c) {
  pack(c);
  c.queries = std::max(c.queries, 2);
  c.q_lengths = {c.queries - 1, c.queries, 1};
  c.k_lengths = {c.keys - 1, c.keys, 1};
  c.mask = "qk";
}

constexpr auto kMistakes = std::to_array<Mistake>({
    {"q_offsets", pack, [](const Case&, const Call& call) { set(*call.q_offsets, {2}, 0); }},
    {"q_offsets", pack,
     [](const Case& c, const Call& call) { set(*call.q_offsets, {3}, 3 * c.queries + 1); }},
    {"kv_offsets", pack, [](const Case&, const Call& call) { set(*call.kv_offsets, {2}, -5); }},
    {"q_offsets", pack_under_mask,
     [](const Case& c, const Call& call) { set(*call.q_offsets, {1}, c.queries - 2); }},
    {"kv_offsets", pack_under_mask,
     [](const Case& c, const Call& call) { set(*call.kv_offsets, {1}, c.keys - 2); }},
    {"kv_lengths", [](Case& c) { c.cache = Cache::partial; },
     [](const Case& c, const Call& call) { set(*call.kv_lengths, {1}, c.keys + 1); }},
    {"kv_lengths", [](Case& c) { c.cache = Cache::paged; },
     [](const Case&, const Call& call) { set(*call.kv_lengths, {1}, -1); }},
    {"page_table", [](Case& c) { c.cache = Cache::paged; },
     [](const Case& c, const Call& call) {
       set(*call.page_table, {1, (c.keys - 1) / c.page}, -1);
     }},
    {"page_table", [](Case& c) { c.cache = Cache::paged, c.page = 64; },
     [](const Case&, const Call& call) {
       set(*call.page_table, {1, 0}, static_cast<int>(call.k.shape[0]));
     }},
    {"indices", [](Case& c) { c.indices = 40; },
     [](const Case& c, const Call& call) {
       set(*call.indices, {1, c.queries - 1, 39}, c.keys);
     }},
    {"extra", [](Case& c) { c.extra = 9; },
     [](const Case&, const Call& call) {
       set(call.extra->indices, {1, 0, 4}, -2);
     }},
});

/// Between them they suit every route.
const Cases kShapes{{.batch = 3, .queries = 1, .keys = 600, .heads = 4, .kv_heads = 2, .d = 128},
                    {.batch = 3, .queries = 70, .keys = 130, .heads = 2},
                    {.batch = 3, .queries = 8, .keys = 16, .heads = 2, .kv_heads = 2, .d = 16},
                    {.batch = 3, .queries = 8, .keys = 16, .heads = 2, .kv_heads = 2, .dtype = f32},
                    {.batch = 3, .queries = 70, .keys = 130, .d = 128, .dtype = fp8},
                    {.batch = 3, .queries = 2, .keys = 130, .heads = 16, .d = 512, .dtype = bf16}};

TEST_P(Routes, FaultInAnIndexArrayIsRaisedOnce) {
  for (const Mistake& mistake : kMistakes) {
    int shapes_left = is_fast() ? 3 : 1;
    for (Case c : kShapes) {
      mistake.prepare(c);
      const Sample sample(c);
      if (!accepts(sample)) continue;
      SCOPED_TRACE(std::string(mistake.argument) + " in " + describe(c));
      mistake.commit(c, sample.call);
      const Placement placed(sample.memory, device());
      expect_raised_once(
          device(), mistake.argument, [&] { attention(forced(placed, sample)); },
          [&] { std::ignore = placed.collect(sample.call); });
      if (--shapes_left == 0) break;
    }
  }
}

/// Samples have garbage in the page table past the length and before the window, and -1 in their
/// indices. The fixture fails on any report.
TEST_P(Routes, FaultIsNotRaisedForPadding) {
  Cases cases;
  for (Case c : kShapes) {
    c.packed_q = c.causal = true;
    c.q_lengths = {c.queries, 0, 1};
    c.padding = 3;
    c.cache = Cache::paged;
    c.k_lengths = {c.keys - 1, 5, 0};
    cases.push_back(c);
    cases.emplace_back(c).window = Window{9, 0};
    cases.emplace_back(c).indices = 20;
    cases.emplace_back(c).extra = 5;
  }
  check(cases, [](Sample& s) {
    const int used = s.spec.queries + 1;
    if (s.call.indices) fill(slice(*s.call.indices, 0, used, 3), 1 << 30);
    if (s.call.extra) fill(slice(s.call.extra->indices, 0, used, 3), -7);
    // No query follows the pages of a sequence that has none.
    fill(slice(*s.call.page_table, 0, 1, 1), -1);
  });
}

/// Three packed sequences add 4, 4 and 0 tokens to pages of 4. The second ends exactly at the
/// capacity and at the rotary table's end. The entries that no new token needs are garbage.
struct AppendSample {
  explicit AppendSample(int positions = 8)
      : cache(memory.output(f16, {4, 4, 1, 16})),
        keys(memory.input(f16, {9, 1, 16})),
        angles(memory.input(f32, {positions, 8})),
        lengths(memory.integers(std::array{1, 4, 8})),
        offsets(memory.integers(std::array{0, 4, 8, 8})),
        table(memory.input(i32, {3, 2})) {
    fill(keys, 1);
    fill(angles, 0.5);
    fill(table, [](const Index& at) { return std::array{0, 1, -1, 2, 99, -9}[at[0] * 2 + at[1]]; });
  }

  [[nodiscard]] Append on(const Placement& placed) const {
    Append call;
    call.k_cache = {placed(cache)};
    call.k = placed(keys);
    call.kv_lengths = placed(lengths);
    call.page_table = placed(table);
    call.q_offsets = placed(offsets);
    call.rotary = {placed(angles), placed(angles), false};
    return call;
  }

  Memory memory;
  Tensor cache;
  Tensor keys;
  Tensor angles;
  Tensor lengths;
  Tensor offsets;
  Tensor table;
};

TEST_P(Backends, FaultInAppendIsRaisedOnce) {
  const auto expect_fault = [](std::string_view argument, int positions, const auto& commit) {
    SCOPED_TRACE(argument);
    const AppendSample sample(positions);
    commit(sample);
    const Placement placed(sample.memory, device());
    expect_raised_once(
        device(), argument, [&] { append(sample.on(placed)); },
        [&] { std::ignore = placed.collect(sample.cache); });
  };
  expect_fault("q_offsets", 8, [](const AppendSample& s) { set(s.offsets, {3}, 7); });
  expect_fault("kv_lengths", 20, [](const AppendSample& s) { set(s.lengths, {1}, 6); });
  expect_fault("kv_lengths", 8, [](const AppendSample& s) { set(s.lengths, {1}, -1); });
  expect_fault("page_table", 8, [](const AppendSample& s) { set(s.table, {1, 1}, 4); });
  expect_fault("page_table", 8, [](const AppendSample& s) { set(s.table, {0, 1}, 0); });
  expect_fault("rotary", 7, [](const AppendSample& /*s*/) {});
}

constexpr std::array kUnusableScales{0.0F, kInfinity, std::numeric_limits<float>::quiet_NaN()};

/// Two pages of ones, to be written under scales of 1 that may saturate: in fp8, one for each page,
/// head and half row.
struct ScaledSample {
  explicit ScaledSample(DType format)
      : keys(memory.input(f32, {2, 3, 2, 32})),
        codes(memory.output(format, {2, 3, 2, 32})),
        given(memory.input(f32, format == fp8 ? Shape{2, 1, 2, 2} : Shape{})),
        block_scales(memory.output(fp8, {2, 3, 2, 2})),
        lengths(memory.integers(std::array{0, 0})) {
    fill(keys, 1);
    fill(given, 1);
  }

  void set_last_scale(float scale) const {
    store(address_of(given, codes.dtype == fp8 ? Index{1, 0, 1, 1} : Index{}), scale);
  }

  [[nodiscard]] foveal::Cache on(const Placement& placed) const {
    if (codes.dtype == fp8) return {placed(codes), placed(given), {}, /*may_saturate=*/true};
    return {placed(codes), placed(block_scales), placed(given), /*may_saturate=*/true};
  }

  Memory memory;
  Tensor keys;
  Tensor codes;
  Tensor given;
  Tensor block_scales;
  Tensor lengths;
};

TEST_P(Backends, FaultInAGivenScaleIsRaisedOnce) {
  for (const DType format : {fp8, nvfp4}) {
    for (const float scale : kUnusableScales) {
      SCOPED_TRACE(fmt::format("{} under {}", name(format), scale));
      const ScaledSample sample(format);
      sample.set_last_scale(scale);
      const Placement placed(sample.memory, device());
      const auto wait = [&] { std::ignore = placed.collect(sample.lengths); };
      const Tensor keys = placed(sample.keys);
      expect_raised_once(
          device(), "a scale of 0", [&] { quantize(keys, sample.on(placed), Scaling::keep); },
          wait);
      const Append call{
          .k_cache = sample.on(placed), .k = keys, .kv_lengths = placed(sample.lengths)};
      expect_raised_once(
          device(), "a scale of 0", [&] { append(call); }, wait);
    }
  }
}

TEST_P(Backends, FaultIsNotRaisedForZerosUnderAScaleOfZero) {
  const ScaledSample sample(fp8);
  sample.set_last_scale(0);
  fill(slice(sample.keys, 0, 1, 1), 0);
  const Placement placed(sample.memory, device());
  quantize(placed(sample.keys), sample.on(placed), Scaling::keep);
  EXPECT_EQ(reported_fault(), "");
  const Output codes = placed.collect(sample.codes);
  EXPECT_EQ(load<uint8_t>(address_of(codes.view(sample.codes), {1, 2, 1, 31})), 0);
}

TEST_P(Routes, FaultInTheScaleOfAResultIsRaisedOnce) {
  for (const float scale : kUnusableScales) {
    for (const Case& c : {kShapes.front(), kShapes.back()}) {
      Sample sample(c);
      ask_for_quantized_output(sample, nvfp4, ScaleOrder::plain);
      fill(*sample.call.out_global_scale, scale);
      if (!accepts(sample)) continue;
      const Placement placed(sample.memory, device());
      expect_raised_once(
          device(), "a scale of 0", [&] { attention(forced(placed, sample)); },
          [&] { std::ignore = placed.collect(*sample.call.out_scales); });
      break;
    }
  }
}

TEST_P(Backends, FaultIsNotRaisedForAnAppendThatJustFits) {
  const AppendSample sample;
  const Placement placed(sample.memory, device());
  append(sample.on(placed));
  EXPECT_EQ(reported_fault(), "");
}

}  // namespace
}  // namespace foveal::verify
