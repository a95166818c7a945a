// What a back end owes as a whole: the planner's choice, batch invariance, merge and staging.
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "conformance/suite.hpp"
#include "core/validate.hpp"
#include "dispatch/staging.hpp"
#include "foveal/error.hpp"

namespace foveal::verify {

void Backends::check_public_calls(Device home, int count) {
  std::string unserved;
  for (int seed = 0; seed < scaled(count); ++seed) {
    const Sample sample(draw_case(500'000 + seed));
    const Placement placed(sample.memory, home);
    Call call = placed(sample.call);
    call.backend = name(device().kind);
    announce(describe(sample.spec));
    if (explain(call).route.empty()) {
      if (unserved.size() < 600) unserved += "\n" + describe(sample.spec);
      continue;
    }
    attention(call);
    expect_right(sample, placed.collect(sample.call));
  }
  EXPECT_TRUE(unserved.empty()) << "no route serves these valid calls:" << unserved;
}

namespace {

using enum DType;

TEST_P(Backends, ServeEveryValidCall) { check_public_calls(device(), 120); }

TEST_P(Backends, TakeHostArrays) {
  if (!on_gpu()) GTEST_SKIP() << "host arrays are the CPU's own";
  check_public_calls({}, 30);
}

/// Some queries of one sequence as a call of their own, with no keys after the last of them.
Call alone(const Call& batch, const Problem& p, const Sequence& s, int first, int count,
           Staging& staging) {
  const auto tokens_of = [&](const Tensor& t) {
    if (!p.q_offsets) return slice(slice(t, 0, s.index, 1), 1, first, count);
    Tensor dense = slice(t, 0, s.first_query + first, count);
    std::shift_right(dense.shape.begin(), dense.shape.end(), 1);
    std::shift_right(dense.strides.begin(), dense.strides.end(), 1);
    dense.shape[0] = 1;
    ++dense.rank;
    return dense;
  };
  Call call = batch;
  call.q = tokens_of(batch.q);
  call.out = tokens_of(*batch.out);
  call.lse = tokens_of(*batch.lse);
  call.q_offsets = call.kv_lengths = std::nullopt;
  call.max_q = std::nullopt;
  const int keys = s.keys - s.queries + first + count;
  if (p.page_table) {
    call.page_table =
        slice(slice(*batch.page_table, 0, s.index, 1), 1, 0, ceil_div(keys, p.k.token_count));
    call.kv_lengths = staging.upload(Tensor::contiguous(&keys, i32, {1}));
  } else {
    call.k = slice(slice(batch.k, 0, s.index, 1), 1, 0, keys);
    call.v = slice(slice(batch.v, 0, s.index, 1), 1, 0, keys);
  }
  return call;
}

/// Whether the rows that `part` wrote have the bits that they have in `whole`.
bool agrees(const Output& part, const Output& whole, int element_bytes) {
  const std::vector unwritten(element_bytes, kPoison);
  int written = 0;
  for (size_t at = 0; at + element_bytes <= part.bytes.size(); at += element_bytes) {
    if (std::memcmp(&part.bytes[at], unwritten.data(), element_bytes) == 0) continue;
    if (std::memcmp(&part.bytes[at], &whole.bytes[at], element_bytes) != 0) return false;
    ++written;
  }
  return written > 0;
}

Cases invariance_cases(int longest) {
  Cases cases = in_each_dtype({.batch = 3, .queries = 70, .keys = 700, .heads = 4, .kv_heads = 2});
  const Case mixed{.batch = 4,
                   .queries = 140,
                   .keys = longest,
                   .heads = 8,
                   .kv_heads = 2,
                   .d = 128,
                   .dtype = bf16,
                   .packed_q = true,
                   .q_lengths = {1, 140, 3, 1},
                   .cache = Cache::paged,
                   .k_lengths = {longest, longest / 2 + 77, 300, 1}};
  const auto add = [&](void (*change)(Case&)) { change(cases.emplace_back(mixed)); };
  add([](Case& /*c*/) {});
  add([](Case& c) { c.rising = true; });
  add([](Case& c) { c.dtype = c.k_dtype = c.v_dtype = f16, c.scale = 0.7; });
  add([](Case& c) { c.page = 1; });
  add([](Case& c) { c.window = Window{333, 0}, c.sinks = true; });
  add([](Case& c) { c.cache = Cache::partial, c.softcap = 30, c.alibi = true; });
  add([](Case& c) { c.k_dtype = c.v_dtype = fp8, c.scales = Scales::head; });
  add([](Case& c) { c.dtype = c.k_dtype = c.v_dtype = fp8; });
  add([](Case& c) { c.k_dtype = c.v_dtype = q8_0, c.d = c.dv = 64; });
  cases.push_back({.batch = 5, .queries = 12, .keys = 12, .heads = 3, .kv_heads = 3});
  for (Case& c : cases) c.causal = c.batch_invariant = true;
  return cases;
}

TEST_P(Backends, BatchInvariantBits) {
  Cases cases = invariance_cases(is_fast() ? 20'000 : 2500);
  cases.resize(scaled(static_cast<int>(cases.size())));
  for (const Case& c : cases) {
    const Sample sample(c);
    const Placement placed(sample.memory, device());
    const Call batch = placed(sample.call);
    announce(describe(c));
    if (explain(batch).route.empty()) {
      ADD_FAILURE() << "no route serves " << describe(c);
      continue;
    }
    attention(batch);
    const Results together = placed.collect(sample.call);
    expect_right(sample, together);

    const Problem p = validate(sample.call);
    const Context context;
    Staging staging(device(), context);
    std::string differing;
    for (int index = 0; index < p.batch; ++index) {
      const Sequence s = sequence_of(p, index);
      const int half = s.queries / 2;
      const std::set<std::pair<int, int>> parts{
          {0, s.queries}, {half, s.queries - half}, {0, 1}, {half, 1}, {s.queries - 1, 1}};
      for (const auto& [first, count] : parts) {
        const Call call = alone(batch, p, s, first, count, staging);
        attention(call);
        const Results apart = placed.collect(sample.call);
        if (agrees(apart.out, together.out, stride_bytes(p.out.dtype)) &&
            agrees(apart.lse, together.lse, 4))
          continue;
        if (differing.size() > 300) continue;
        differing += fmt::format("\n  sequence {}, {} queries from {}, alone on {}", index, count,
                                 first, explain(call).route);
      }
    }
    EXPECT_TRUE(differing.empty())
        << describe(c) << "\n  on " << explain(batch).route << " differs from" << differing;
  }
}

/// Random parts and the merge of them in float64. An empty row has an lse of -inf, or of +inf as
/// flash_attn gives it, and its output may hold anything.
struct MergeSample {
  explicit MergeSample(uint64_t seed) : random(seed) {
    const DType dtype = random.pick(kFloats);
    Shape rows(random.between(0, 3));
    for (int64_t& size : rows) size = random.between(1, 9);
    Shape shape = rows;
    shape.push_back(random.pick({1, 7, 64, 72, 128, 512}));
    const auto layout = [&] { return static_cast<Layout>(random.between(0, 5)); };
    const float center = random.pick({0.0F, 0.0F, 300.0F, -300.0F});
    const float empty = random.pick({0.0F, 0.3F, 0.3F, 1.0F});
    parts.resize(random.pick({1, 2, 2, 3, 8, 40}));
    for (Part& part : parts) {
      part = {
          memory.input(random.chance(0.2F) ? f32 : dtype, shape, layout(), random.between(0, 1)),
          memory.input(f32, rows, layout())};
      fill(part.lse, [&](const Index& /*at*/) {
        return random.chance(empty) ? random.pick({-kInfinity, kInfinity})
                                    : center + 2 * random.normal();
      });
      fill(part.out, [&](const Index& at) {
        return is_empty(part, at) ? random.pick({0.0F, 9.0F, kInfinity, std::nanf("")})
                                  : random.normal();
      });
    }
    merged = {memory.output(dtype, shape, layout()), memory.output(f32, rows, layout())};
  }

  static bool is_empty(const Part& part, const Index& at) {
    return std::isinf(load<float>(address_of(part.lse, at)));
  }

  /// One element of the merged output, and its row's lse.
  [[nodiscard]] std::pair<double, double> exact(const Index& at) const {
    double total = 0;
    double sum = 0;
    for (const Part& part : parts) {
      if (is_empty(part, at)) continue;
      const double weight = std::exp(double{load<float>(address_of(part.lse, at))});
      total += weight;
      sum += weight * load_number(address_of(part.out, at), part.out.dtype);
    }
    return {total == 0 ? 0 : sum / total, std::log(total)};
  }

  Random random;
  Memory memory;
  std::vector<Part> parts;
  Part merged;
};

TEST_P(Backends, Merge) {
  for (int seed = 0; seed < scaled(60); ++seed) {
    const MergeSample sample(seed);
    const Placement placed(sample.memory, device());
    std::vector<Part> parts;
    for (const Part& part : sample.parts) parts.push_back({placed(part.out), placed(part.lse)});
    merge(parts, {placed(sample.merged.out), placed(sample.merged.lse)});

    const Results results{placed.collect(sample.merged.out), placed.collect(sample.merged.lse)};
    ASSERT_FALSE(has_stray_writes(results.out, sample.merged.out)) << "seed " << seed;
    ASSERT_FALSE(has_stray_writes(results.lse, sample.merged.lse)) << "seed " << seed;
    const Tensor out = results.out.view(sample.merged.out);
    const Tensor lse = results.lse.view(sample.merged.lse);
    std::string failure;
    for_each_index(out, [&](const Index& at) {
      const auto [want, want_lse] = sample.exact(at);
      const double got = load_number(address_of(out, at), out.dtype);
      const double got_lse = load<float>(address_of(lse, at));
      const bool right =
          std::isinf(want_lse)
              ? got == 0 && got_lse == want_lse
              : std::abs(got - want) <= 2 * tolerance(out.dtype) * std::max(std::abs(want), 1.0) &&
                    std::abs(got_lse - want_lse) <= tolerance(f32) + 0x1p-22 * std::abs(want_lse);
      if (right || !failure.empty()) return;
      failure = fmt::format("[{}] is {} with lse {}, expected {} and {}", fmt::join(at, ", "), got,
                            got_lse, want, want_lse);
    });
    ASSERT_EQ(failure, "") << "seed " << seed << ", " << parts.size() << " parts, "
                           << name(out.dtype);
  }
}

TEST_P(Backends, SurviveRunningOutOfMemory) {
  try {
    allocate(backend(), size_t{1} << 55, device(), {});
    FAIL() << "allocated 32 PiB";
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), ErrorKind::out_of_memory) << error.what();
  }
  const Sample sample({.queries = 70, .keys = 200});
  const Placement placed(sample.memory, device());
  attention(placed(sample.call));
  expect_right(sample, placed.collect(sample.call));
}

}  // namespace
}  // namespace foveal::verify
