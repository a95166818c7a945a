// What the routes owe beyond the conformance suite.
#include <fmt/format.h>

#include "conformance/suite.hpp"
#include "core/argument.hpp"
#include "core/sum_problem.hpp"
#include "core/validate.hpp"
#include "shader/gpu.hpp"
#include "shader/launch.hpp"

namespace foveal::verify {
namespace {

Device modelled() { return {model::Gpu::instance().module().kind, 0}; }

std::string route_named(std::string_view kind) {
  return fmt::format("{}.{}", name(modelled().kind), kind);
}

/// The design to beat takes 8 queries of one head through 64 keys a step, with seven barriers. It
/// is charged for the steps that see a key, and for their keys and values alone.
model::Counts baseline_counts(const Case& c) {
  int64_t steps = 0;
  for (int last = 8; last <= c.queries; last += 8) steps += ceil_div(c.keys - c.queries + last, 64);
  steps *= c.heads;
  return {steps * 64 * (c.d + c.dv) * 2, steps * 7};
}

void expect_a_quarter_of_the_baseline(int queries, int keys, int splits) {
  const Case lfm2_chunk{
      .queries = queries, .keys = keys, .heads = 16, .kv_heads = 8, .causal = true, .lse = false};
  const double pairs = lfm2_chunk.heads * queries * (keys - (queries - 1) / 2.0);
  const model::Counts baseline = baseline_counts(lfm2_chunk);
  const auto print = [&](std::string_view who, model::Counts counts) {
    fmt::print("{}: {:.2f} bytes and {:.5f} barriers a pair\n", who,
               static_cast<double>(counts.device_bytes) / pairs,
               static_cast<double>(counts.barriers) / pairs);
  };
  print("baseline", baseline);

  const Sample sample(lfm2_chunk);
  const Placement placed(sample.memory, modelled());
  const Problem problem = validate(placed(sample.call));
  Plan chosen = plan(problem, route_named("prefill"), {});
  chosen.variant.splits = splits;
  model::Gpu::instance().take_counts();
  run(chosen, problem, {});
  const model::Counts counts = model::Gpu::instance().take_counts();
  print(chosen.route->name, counts);
  EXPECT_EQ(Judge(sample.call)(placed.collect(sample.call)).failure, "");
  EXPECT_LE(4 * counts.device_bytes, baseline.device_bytes);
  EXPECT_LE(4 * counts.barriers, baseline.barriers);
}

// The keys are split as on a Mac, which has more processors than the model.
TEST(Traffic, OfTheLargeLfm2Chunk) { expect_a_quarter_of_the_baseline(512, 4096, 1); }
TEST(Traffic, OfTheSmallLfm2Chunk) { expect_a_quarter_of_the_baseline(256, 2048, 2); }

/// A share of the suite's cases can miss a kernel.
TEST(Dispatches, ReachEveryAttentionKernel) {
  using enum DType;
  for (const auto& [kind, queries] : {std::pair{"decode", 1}, {"prefill", 35}}) {
    const Route& route = *find_route(route_named(kind)).second;
    for (const auto& [dtype, cache] : {std::pair{f16, f16}, {bf16, bf16}, {f32, f32}, {f32, f16}}) {
      for (const int d : {64, 128, 256, 264, 512}) {
        Case c{.queries = queries, .keys = 45, .heads = 2, .d = d, .dtype = dtype, .causal = true};
        c.k_dtype = c.v_dtype = cache;
        const Outcome outcome = try_route(route, modelled(), Sample(c), Judge::kDefaultEffort);
        EXPECT_EQ(outcome.refusal, std::nullopt) << describe(c);
        EXPECT_EQ(outcome.failure, "");
      }
    }
  }
}

void expect_right_on(std::string_view kind, const Sample& sample) {
  const Route& route = *find_route(route_named(kind)).second;
  const Outcome outcome = try_route(route, modelled(), sample, Judge::kDefaultEffort);
  EXPECT_EQ(outcome.refusal, std::nullopt) << describe(sample.spec);
  EXPECT_EQ(outcome.failure, "");
}

/// The first key is so far above the rest that each block of them is lost in an f32 sum with it.
TEST(Dispatches, KeepTheSmallTermsOfALongRow) {
  for (const auto& [dtype, keys] : {std::pair{DType::f32, 100'000}, {DType::f16, 400'000}}) {
    const Sample sample(
        {.keys = keys, .d = 8, .dtype = dtype, .scale = 1, .batch_invariant = true});
    fill(sample.call.q, [](const Index& at) { return at[3] == 0 ? 1 : 0; });
    fill(sample.call.k, [](const Index& at) { return at[1] == 0 ? 18.75 : 0; });
    fill(sample.call.v, [](const Index& at) { return at[1] == 0 ? -1 : 1; });
    expect_right_on("decode", sample);
  }
}

TEST(Dispatches, CarryRowsFromPassToPass) {
  const Case long_rows{.keys = 8300, .d = 8, .dtype = DType::f32, .batch_invariant = true};
  const auto check = [&](std::string_view kind, void (*change)(Case&)) {
    Case c = long_rows;
    change(c);
    expect_right_on(kind, Sample(c));
  };
  check("decode", [](Case& c) { c.rising = c.sinks = true, c.qkv_bias = "v"; });
  check("decode", [](Case& c) { c.window = Window{4100, 0}; });
  check("decode", [](Case& c) { c.keys = 4200, c.dv = 264; });
  check("decode", [](Case& c) { c.batch = 3, c.cache = Cache::paged, c.k_lengths = {4097, 0, 9}; });
  check("gather", [](Case& c) { c.indices = 4200, c.extra = 40; });
  check("gather", [](Case& c) { c.window = Window{4100, 0}, c.extra = 40; });
  check("prefill", [](Case& c) { c.queries = 35, c.keys = 4110, c.heads = 2, c.causal = true; });
  check("decode", [](Case& c) { c.batch = 16, c.batch_invariant = false; });
}

/// A cache with room to spare takes more passes than its keys alone.
TEST(Dispatches, LeaveBitsAloneInAnEmptyPass) {
  for (const int length : {3000, 4200}) {
    const Sample sample({.keys = 12'500,
                         .d = 8,
                         .dtype = DType::f32,
                         .cache = Cache::partial,
                         .k_lengths = {length},
                         .sinks = true,
                         .batch_invariant = true});
    const auto results_with = [&](int capacity) {
      const Placement placed(sample.memory, modelled());
      Call call = placed(sample.call);
      call.k = slice(call.k, 1, 0, capacity);
      call.v = slice(call.v, 1, 0, capacity);
      attention(call);
      return placed.collect(sample.call);
    };
    EXPECT_TRUE(results_with(length) == results_with(12'500)) << length;
  }
}

TEST(Dispatches, CoverALongGridInPieces) {
  const Sample sample({.batch = 7, .heads = 3, .lse = false});
  const Placement placed(sample.memory, modelled());
  const Problem p = validate(placed(sample.call));
  const Context context;
  shader::Launcher launcher(static_cast<const shader::Backend&>(backend_for(p.device.kind)),
                            p.device, context);
  kernels::Convert copy{};
  copy.heads = p.heads;
  copy.rows = {launcher.rows(p.q), launcher.rows(p.out, shader::Access::write), p.d, 0, 0, 0, 0};
  launcher.launch("convert_rows", copy, shader::grid_for_rows(21, p.d), 4);
  const Output out = placed.collect(*sample.call.out);
  EXPECT_EQ(std::memcmp(out.view(*sample.call.out).data, sample.call.q.data, size_t{21} * p.d * 2),
            0);
}

TEST(Dispatches, SumAsTheCpuDoes) {
  Random random(1);
  Memory memory;
  const auto numbers = [&](DType dtype, const Shape& shape, int most) {
    const Tensor t = memory.input(dtype, shape, Layout::odd);
    fill(t, [&](const Index& /*at*/) { return random.between(0, most); });
    return t;
  };
  const Tensor out = memory.output(DType::f16, {2, 3, 2, 1100}, Layout::transposed);
  const Tensor a = numbers(DType::f32, {2, 3, 2, 1100}, 99);
  const Tensor b = numbers(DType::bf16, {3, 1, 1100}, 99);
  const Tensor keeps = numbers(DType::i32, {2, 1, 1, 1100}, 1);
  const Tensor lengths = numbers(DType::i32, {2}, 1100);
  const auto sum_on = [&](Device device, int terms) {
    const Placement placed(memory, device);
    const auto view = [&](const Tensor& t) { return Argument("x", placed(t), device).view<4>(); };
    SumProblem p{
        .device = device, .shape = {2, 3, 2, 1100}, .out = view(out), .padding_term = -500};
    if ((terms & 1) != 0) p.a = view(a);
    if ((terms & 2) != 0) p.b = view(b);
    if ((terms & 4) != 0) p.keeps = view(keeps);
    if ((terms & 8) != 0) p.lengths = Argument("x", placed(lengths), device).view<1>();
    backend_for(device.kind).sum(p, {});
    return placed.collect(out).bytes;
  };
  for (int terms = 0; terms < 16; ++terms) {
    EXPECT_TRUE(sum_on(modelled(), terms) == sum_on({}, terms)) << terms;
  }
}

TEST(Planner, GivesFewRowsToDecode) {
  const auto route_for = [](const Case& c) {
    const Sample sample(c);
    Call call = sample.call;
    call.backend = name(modelled().kind);
    return explain(call).route;
  };
  EXPECT_EQ(route_for({.keys = 900, .heads = 8}), route_named("decode"));
  EXPECT_EQ(route_for({.queries = 90, .keys = 90}), route_named("prefill"));
  EXPECT_EQ(route_for({.keys = 90, .indices = 5}), route_named("gather"));
}

}  // namespace
}  // namespace foveal::verify
