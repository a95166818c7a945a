// Options and scores at the ends of their ranges.
#include <algorithm>

#include "conformance/sweep.hpp"

namespace foveal::verify {
namespace {

using enum DType;

TEST_P(Routes, SoftcapOfAnySize) {
  using Limits = std::numeric_limits<float>;
  Sweep sweep(111);
  const auto add = [&](double softcap, std::optional<double> scale) {
    for (const auto& [queries, keys] : {std::pair{40, 200}, {1, 300}, {8, 8}}) {
      sweep.add({.queries = queries, .keys = keys, .heads = 2, .scale = scale, .softcap = softcap});
    }
  };
  for (const double softcap :
       {double{Limits::max()}, 1e38, 1e36, 1e28, 1e12, 1e4, 1e-4, 1e-20, double{Limits::min()}}) {
    add(softcap, {});
  }
  for (const double softcap : {1e38, 1e20, 1.0}) add(softcap, 1e-25);
  for (const double softcap : {5.0, 1e-30}) add(softcap, 1e30);
  // A dot product of zero meets a slope that may have overflowed.
  check(sweep.cases, [](Sample& s) { fill(slice(s.call.k, 1, 3, 1), 0); });
}

/// A tiny scale undoes huge inputs, so the scores are ordinary.
TEST_P(Routes, SoftcapWithHugeDotProducts) {
  Cases cases;
  for (const double softcap : {2.0, 1e10, 1e20, 1e38}) {
    for (const int queries : {1, 40}) {
      cases.push_back({.queries = queries,
                       .keys = 200,
                       .dtype = queries == 1 ? f32 : bf16,
                       .scale = 0x1p-73,
                       .softcap = softcap});
    }
  }
  check(cases, [](Sample& s) {
    Random random(1);
    for (const Tensor& t : {s.call.q, s.call.k}) {
      fill(t, [&](const Index& /*at*/) { return 0x1p35 * random.normal(); });
    }
  });
}

/// One key is `nats` above the rest and has a zero value, so the result is made of weights that f16
/// and fp8 cannot hold. Large values bring it to a size of about 1.
void make_one_key_dominant(Sample& s, int dominant, float nats) {
  const Call& call = s.call;
  Random random(s.spec.seed);
  // The second channel makes the rows differ, so that their rounding errors do.
  fill(call.q, 0);
  fill(slice(call.q, 3, 0, 2), [&](const Index& at) { return at[3] == 0 ? 1 : random.normal(); });
  fill(slice(call.k, 3, 0, 2), [&](const Index& /*at*/) { return random.normal() / 3; });
  fill(slice(slice(call.k, 1, dominant, 1), 3, 0, 1), nats);
  const float size = clamp(8 * std::exp(nats) / static_cast<float>(s.spec.keys), 8.0F, 50'000.0F);
  fill(slice(call.v, 3, 0, 2), call.v_scales ? 448 : size);
  fill(slice(call.v, 1, dominant, 1), 0);
  if (call.q_scales) fill(*call.q_scales, 1);
  if (call.k_scales) fill(*call.k_scales, 1);
  if (call.v_scales) fill(*call.v_scales, size / 448);
}

TEST_P(Routes, SmallWeightsBesideADominantKey) {
  constexpr int kLong = 131'072;
  const int keys = is_fast() ? kLong : 2048;
  Cases cases;
  for (const int queries : {1, 70}) {
    const Case c{.queries = queries, .keys = keys, .scale = 1};
    cases.push_back(c);
    for (const DType dtype : {f16, fp8}) {
      Case& quantized = cases.emplace_back(c);
      quantized.dtype = dtype;
      quantized.k_dtype = quantized.v_dtype = fp8;
      quantized.scales = Scales::tensor;
    }
  }
  cases.push_back({.keys = keys / 8, .heads = 16, .d = 512, .scale = 1});
  // The seed says where the dominant key is, and by how much.
  const std::array<std::pair<double, float>, 5> leads{
      {{0, 18}, {0, 10}, {0, 24}, {0.5, 14}, {1, 20}}};
  const auto edit = [&](Sample& s) {
    const auto [place, nats] = leads[s.spec.seed];
    make_one_key_dominant(s, static_cast<int>(place * (s.spec.keys - 1)), nats);
  };
  Cases all;
  for (uint64_t lead = 0; lead < leads.size(); ++lead) {
    for (const Case& c : cases) all.emplace_back(c).seed = lead;
  }
  check(all, edit);
  if (!on_gpu()) check_all({{.keys = scaled(kLong), .d = 16, .scale = 1}}, edit);
}

/// Scores spread over 4 to 40 nats, so that a lazy row max moves rarely, often or in every block.
TEST_P(Routes, PeakedScores) {
  Cases cases;
  for (const double spread : {4, 12, 40}) {
    for (const int queries : {1, 70}) {
      for (const DType dtype : {f16, bf16}) {
        cases.push_back({.queries = queries,
                         .keys = is_fast() ? 3000 : 300,
                         .heads = 4,
                         .dtype = dtype,
                         .causal = true,
                         .scale = spread / 8});
      }
    }
  }
  check(cases);
}

/// A lazy row max lets P grow far beyond 1, which must not overflow the sum of huge values.
TEST_P(Routes, HugeValuesUnderRisingScores) {
  Cases cases;
  for (const int queries : {1, 70}) {
    for (const int keys : {300, 3000}) {
      cases.push_back(
          {.queries = queries, .keys = keys, .dtype = bf16, .causal = true, .scale = 1});
    }
  }
  check_all(cases, [](Sample& s) {
    Random random(1);
    fill(s.call.q, [](const Index& at) { return at[3] == 0 ? 1 : 0; });
    // Under a causal mask only the later rows of a tile see the keys that score high.
    const auto is_late = [&](const Index& at) { return at[1] >= s.spec.keys - 58; };
    fill(slice(s.call.k, 3, 0, 1), [&](const Index& at) { return is_late(at) ? 30 : 0; });
    fill(s.call.v,
         [&](const Index& at) { return (is_late(at) ? 1e28 : 1) * (1 + random.normal()); });
  });
}

/// On a device `max_q` is all that the host knows of the lengths. It may steer only the speed.
TEST_P(Routes, MaxQThatIsTooLow) {
  Sweep sweep(112);
  const int longest = is_fast() ? 900 : 200;
  for (const int max_q : {128, 16, 1, 0}) {
    for (const Cache cache : {Cache::dense, Cache::packed, Cache::paged}) {
      Case c{.batch = 3,
             .queries = longest,
             .keys = longest,
             .heads = 4,
             .kv_heads = 2,
             .packed_q = true,
             .q_lengths = {longest, 100, 24},
             .padding = max_q % 3,
             .low_max_q = max_q,
             .cache = cache};
      if (cache != Cache::dense) c.k_lengths = {longest, 150, 24};
      sweep.add(c);
      // The same for the routes that take only few keys, listed keys, fp8 or wide heads.
      c.queries = 40;
      c.q_lengths = {3, 40, 17};
      c.low_max_q = std::min(max_q, 4);
      if (max_q == 16) c.indices = 30;
      if (max_q == 1) c.d = c.dv = 512;
      if (max_q == 0) {
        c.keys = 16;
        if (cache != Cache::dense) c.k_lengths = {16, 9, 12};
      }
      Case& added = sweep.add(c);
      if (max_q == 128) added.dtype = added.k_dtype = added.v_dtype = fp8;
    }
  }
  check(sweep.cases);
}

}  // namespace
}  // namespace foveal::verify
