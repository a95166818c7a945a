// quantize, dequantize and append write the same bytes on every back end and in every layout as
// they do for row-major arrays on the CPU. tests/cache holds those to their definitions.
#include <algorithm>

#include "conformance/suite.hpp"
#include "foveal/cache.hpp"

namespace foveal::verify {
namespace {

using enum DType;
using Bytes = std::vector<std::byte>;

/// The arrays of one call. The seed alone decides their shapes and values, whatever the layouts.
class Arrays {
 public:
  Arrays(int seed, bool strided) : random(seed), layouts_(~seed), strided_(strided) {}

  Tensor input(DType dtype, const Shape& shape) { return memory.input(dtype, shape, layout()); }
  Tensor output(DType dtype, const Shape& shape) {
    return outputs_.emplace_back(memory.output(dtype, shape, layout()));
  }
  Tensor numbers(const Shape& shape, float size) {
    const Tensor t = input(random.pick(kFloats), shape);
    fill(t, [&](const Index& /*at*/) { return random.chance(0.05F) ? 0 : size * random.normal(); });
    return t;
  }
  /// In fp8 with no scales, or ones for the tensor, each head, each row or each half row.
  foveal::Cache cache(DType dtype, const Shape& shape) {
    foveal::Cache cache{.data = output(dtype, shape), .may_saturate = true};
    if (has_scale_bytes(dtype)) {
      const Tensor scales = scales_layout(cache.data);
      cache.scales = output(scales.dtype, {scales.sizes().begin(), scales.sizes().end()});
      if (dtype == nvfp4) cache.global_scale = output(f32, {});
      if (cache.global_scale) fill(*cache.global_scale, 50);
    }
    const int kind = random.between(0, 4);
    if (dtype != fp8 || kind == 0) return cache;
    Shape factors = shape;
    factors.back() = kind == 4 ? 2 : 1;
    if (kind <= 2) factors.erase(factors.begin(), factors.end() - (kind == 1 ? 0 : 2));
    cache.scales = output(f32, factors);
    fill(*cache.scales, [&](const Index& /*at*/) { return random.uniform(0.002F, 0.02F); });
    return cache;
  }

  /// The elements of each output in row-major order. Expects nothing else to be written.
  [[nodiscard]] std::vector<Bytes> written(const Placement& placed) const {
    std::vector<Bytes> all;
    for (Tensor t : outputs_) {
      if (is_packed(t.dtype)) {
        t.shape[t.rank - 1] = row_bytes(t.dtype, t.shape[t.rank - 1]);
        t.dtype = boolean;
      }
      const Output output = placed.collect(t);
      EXPECT_FALSE(has_stray_writes(output, t)) << "around output " << all.size();
      const Tensor copy = output.view(t);
      Bytes& bytes = all.emplace_back();
      for_each_index(copy, [&](const Index& at) {
        std::copy_n(address_of(copy, at), stride_bytes(t.dtype), std::back_inserter(bytes));
      });
    }
    return all;
  }

  Random random;
  Memory memory;

 private:
  Layout layout() { return static_cast<Layout>(strided_ ? layouts_.between(0, 5) : 0); }

  Random layouts_;
  bool strided_;
  std::vector<Tensor> outputs_;
};

int draw_width(Random& random, DType dtype) {
  if (has_scale_bytes(dtype))
    return dtype == nvfp4 ? random.pick({16, 80}) : random.pick({128, 512});
  return is_blocked(dtype) ? random.pick({32, 96, 128}) : random.pick({2, 38, 64, 128});
}

std::optional<Tensor> on(const Placement& placed, const std::optional<Tensor>& t) {
  return t ? std::optional(placed(*t)) : t;
}

foveal::Cache on(const Placement& placed, const foveal::Cache& c) {
  return {placed(c.data), on(placed, c.scales), on(placed, c.global_scale), c.may_saturate};
}

std::vector<Bytes> round_trip(Arrays arrays, Device device) {
  Random& random = arrays.random;
  const DType dtype = random.pick({fp8, fp8, q8_0, q4_0, nvfp4, fp8_bf16});
  Shape shape{random.between(1, 3), random.between(1, 30), random.between(1, 3),
              draw_width(random, dtype)};
  shape.erase(shape.begin(), shape.begin() + random.between(0, 2));
  const Tensor x = arrays.numbers(shape, random.pick({1.0F, 1.0F, 1e-6F, 3000.0F}));
  const foveal::Cache codes = arrays.cache(dtype, shape);
  const Tensor back = arrays.output(random.pick(kFloats), shape);
  const Placement placed(arrays.memory, device);
  quantize(placed(x), on(placed, codes), random.pick({Scaling::fit, Scaling::keep}));
  dequantize(on(placed, codes), placed(back));
  return arrays.written(placed);
}

constexpr int kBatch = 3;
constexpr int kCapacity = 48;
constexpr int kMostNewKeys = 9;

/// Returns the axes of the caches before their heads.
Shape draw_places(Arrays& arrays, Append& call) {
  Random& random = arrays.random;
  call.kv_lengths = arrays.input(i32, {kBatch});
  fill(*call.kv_lengths, [&](const Index&) { return random.between(0, kCapacity - kMostNewKeys); });
  if (random.chance(0.4F)) return {kBatch, kCapacity};
  const int page = random.pick({1, 3, 16});
  const int entries = kCapacity / page;
  call.page_table = arrays.input(i32, {kBatch, entries});
  fill(*call.page_table, [&](const Index& at) { return (entries - 1 - at[1]) * kBatch + at[0]; });
  return {kBatch * entries, page};
}

/// Returns the axes of the new keys before their heads.
Shape draw_tokens(Arrays& arrays, Append& call) {
  Random& random = arrays.random;
  if (random.chance(0.5F)) return {kBatch, random.between(1, kMostNewKeys)};
  std::array<int, kBatch + 1> offsets{};
  for (int i = 0; i < kBatch; ++i) offsets[i + 1] = offsets[i] + random.pick({0, 1, kMostNewKeys});
  call.q_offsets = arrays.memory.integers(offsets);
  return {offsets.back() + random.between(0, 2)};
}

std::vector<Bytes> appended(Arrays arrays, Device device) {
  Random& random = arrays.random;
  Append call;
  const Shape slots = draw_places(arrays, call);
  const Shape tokens = draw_tokens(arrays, call);
  const int heads = random.between(1, 3);
  const auto draw_operand = [&](foveal::Cache& cache, Tensor& rows) {
    const DType dtype = random.pick({f32, f16, bf16, fp8, fp8, q8_0, q4_0, nvfp4, fp8_bf16});
    const int width = draw_width(random, dtype);
    cache = arrays.cache(dtype, {slots[0], slots[1], heads, width});
    Shape shape = tokens;
    shape.insert(shape.end(), {heads, width});
    rows = arrays.numbers(shape, 1);
  };
  draw_operand(call.k_cache, call.k);
  if (random.chance(0.8F)) draw_operand(call.v_cache.emplace(), call.v.emplace());
  if (random.chance(0.6F)) {
    const Shape table{kCapacity, call.k.sizes().back() / random.pick({2, 2, 4})};
    call.rotary = {arrays.numbers(table, 0.7F), arrays.numbers(table, 0.7F), random.chance(0.5F)};
  }

  const Placement placed(arrays.memory, device);
  Append placed_call{on(placed, call.k_cache),
                     {},
                     placed(call.k),
                     on(placed, call.v),
                     on(placed, call.kv_lengths),
                     on(placed, call.page_table),
                     on(placed, call.q_offsets)};
  if (call.v_cache) placed_call.v_cache = on(placed, *call.v_cache);
  if (const auto& rotary = call.rotary) {
    placed_call.rotary = {placed(rotary->cos), placed(rotary->sin), rotary->interleaved};
  }
  append(placed_call);
  return arrays.written(placed);
}

void expect_same(const std::vector<Bytes>& got, const std::vector<Bytes>& wanted) {
  for (size_t output = 0; output < got.size(); ++output) {
    const auto differing = std::ranges::mismatch(got[output], wanted[output]).in1;
    EXPECT_TRUE(differing == got[output].end())
        << "output " << output << " of " << got.size() << " differs from byte "
        << differing - got[output].begin() << " of " << got[output].size();
  }
}

TEST_P(Backends, QuantizeAndDequantize) {
  for (int seed = 0; seed < scaled(80) && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    announce("quantize, seed " + std::to_string(seed));
    expect_same(round_trip({seed, true}, device()), round_trip({seed, false}, {}));
  }
}

TEST_P(Backends, Append) {
  for (int seed = 0; seed < scaled(60) && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    announce("append, seed " + std::to_string(seed));
    expect_same(appended({seed, true}, device()), appended({seed, false}, {}));
  }
}

}  // namespace
}  // namespace foveal::verify
