// Bad input is refused with its name, what was given and what is expected, and nothing is written.
#include "core/operands.hpp"
#include "core/support.hpp"

namespace foveal::verify {
namespace {

using enum DType;

struct Mistake {
  std::function<void(Call&)> make;
  std::string message;
};

void expect_refused(const Case& c, const std::vector<Mistake>& mistakes,
                    ErrorKind kind = ErrorKind::invalid_value) {
  for (const auto& [make, message] : mistakes) {
    const Sample sample(c);
    Call call = sample.call;
    make(call);
    EXPECT_THAT(error_from([&] { attention(call); }, kind), HasSubstr(message));
    for (const Tensor& output : {*sample.call.out, *sample.call.lse}) {
      const Block& block = sample.memory.blocks()[sample.memory.block_of(output)];
      EXPECT_THAT(std::vector(block.data(), block.data() + block.bytes), testing::Each(kPoison))
          << message;
    }
  }
}

void set(const std::optional<Tensor>& t, const Index& at, int32_t value) {
  store(address_of(*t, at), value);
}

const Case kDense{.batch = 2,
                  .queries = 3,
                  .keys = 5,
                  .heads = 4,
                  .kv_heads = 2,
                  .d = 8,
                  .cache = Cache::partial,
                  .q_starts = true,
                  .ranges = Ranges::random,
                  .indices = 2,
                  .mask = "bhqk",
                  .bias = "qk",
                  .alibi = true,
                  .sinks = true};
const Case kPacked{
    .batch = 2, .queries = 3, .keys = 5, .d = 8, .packed_q = true, .cache = Cache::packed};
const Case kPaged{.batch = 2, .keys = 8, .d = 8, .cache = Cache::paged, .page = 4};

TEST(Validation, Shapes) {
  expect_refused(
      kDense,
      {{[](Call& c) { c.q.rank = 3; }, "q has shape [2, 3, 4], expected [b, sq, h, d]"},
       {[](Call& c) { c.q.rank = 5; }, "q has 5 axes, expected 0 to 4"},
       {[](Call& c) { c.q.shape[1] = -3; }, "q has shape [2, -3, 4, 8], expected sizes from 0"},
       {[](Call& c) { c.q.shape[3] = 1025; }, "q has head size 1025, expected 1 to 1024"},
       {[](Call& c) { c.v.shape[3] = 0; }, "v has head size 0"},
       {[](Call& c) { c.q.shape[2] = 3; }, "q has 3 heads, expected a positive multiple of k's 2"},
       {[](Call& c) { c.k.shape[3] = 4; },
        "k has shape [2, 5, 2, 4], expected [b, sk, hkv, d] = [2, any, any, 8]"},
       {[](Call& c) { c.v.shape[1] = 4; }, "v has shape [2, 4, 2, 8], expected k's shape"},
       {[](Call& c) { c.out->shape[1] = 2; }, "out has shape [2, 2, 4, 8], expected q's shape"},
       {[](Call& c) { c.lse->rank = 2; }, "lse has shape [2, 3], expected q's shape without"},
       {[](Call& c) { c.mask->shape[1] = 2; },
        "mask has shape [2, 2, 3, 5], expected one that broadcasts"},
       {[](Call& c) { c.bias->shape[1] = 4; },
        "bias has shape [3, 4], expected one that broadcasts"},
       {[](Call& c) { c.alibi->shape[0] = 2; }, "alibi has shape [2], expected [h] = [4]"},
       {[](Call& c) { c.sinks->rank = 0; }, "sinks has shape [], expected [h] = [4]"},
       {[](Call& c) { c.key_ranges->shape[2] = 1; }, "key_ranges has shape [2, 3, 1]"},
       {[](Call& c) { c.kv_lengths->shape[0] = 1; },
        "kv_lengths has shape [1], expected [b] = [2]"},
       {[](Call& c) { c.k.strides[0] = INT64_MIN; }, "expected it to span at most 2^56 elements"}});
  expect_refused(kPacked, {{[](Call& c) { c.q_offsets->shape[0] = 0; }, "q_offsets is empty"},
                           {[](Call& c) { c.kv_offsets->shape[0] = 2; },
                            "kv_offsets has shape [2], expected [b + 1] = [3]"}});
}

TEST(Validation, EveryArrayHasItsDtypeDeviceAndMemoryChecked) {
  const Case scaled{.k_dtype = fp8, .scales = Scales::head};
  for (const Case& c : {kDense, kPacked, kPaged, scaled}) {
    const Sample sample(c);
    for_each_input(sample.call, [&](std::string_view label, const Tensor& /*input*/) {
      const auto mistake = [&](void (*change)(Tensor&), const char* message) {
        const auto make = [=](Call& call) {
          for_each_input(call, [&](std::string_view other, Tensor& t) {
            if (other == label) change(t);
          });
        };
        return Mistake{make, std::string(label) + message};
      };
      expect_refused(c, {mistake([](Tensor& t) { t.dtype = f64; }, " has dtype f64, expected ")},
                     ErrorKind::invalid_type);
      expect_refused(c, {mistake([](Tensor& t) { t.data = nullptr; }, " has a null data pointer"),
                         mistake([](Tensor& t) { t.device.index = 1; }, " has device index 1"),
                         mistake(
                             [](Tensor& t) {
                               t.device = {DeviceKind::cuda, 1};
                             },
                             label == "q" ? "" : " is on cuda:1, expected cpu like ")});
    });
  }
}

TEST(Validation, Dtypes) {
  expect_refused(
      kDense,
      {{[](Call& c) { c.k.dtype = f32; }, "k has dtype f32, expected f16 or fp8 or q8_0 or q4_0"},
       {[](Call& c) { c.v.dtype = bf16; }, "v has dtype bf16"},
       {[](Call& c) { c.bias->dtype = bf16; }, "bias has dtype bf16, expected f32 or f16"},
       {[](Call& c) { c.mask->dtype = f16; }, "mask has dtype f16, expected bool"},
       {[](Call& c) { c.out->dtype = bf16; }, "out has dtype bf16, expected f16"},
       {[](Call& c) { c.lse->dtype = f16; }, "lse has dtype f16, expected f32"}},
      ErrorKind::invalid_type);
}

TEST(Validation, Fp8Queries) {
  const Case fp8_prompt{.heads = 4, .dtype = fp8, .scales = Scales::head, .bias = "k"};
  EXPECT_EQ(result_layout(Sample(fp8_prompt).call).dtype, bf16);
  expect_refused(
      fp8_prompt,
      {{[](Call& c) { c.out->dtype = f16; }, "out has dtype f16, expected bf16"},
       {[](Call& c) { c.k.dtype = f16; }, "k has dtype f16, expected bf16 or fp8"},
       {[](Call& c) { c.bias->dtype = fp8; }, "bias has dtype fp8, expected f32 or bf16"},
       {[](Call& c) { c.q_scales->dtype = f16; }, "q_scales has dtype f16, expected f32"},
       {[](Call& c) { c.q.dtype = q8_0; }, "q has dtype q8_0, expected f32 or f16 or bf16 or fp8"}},
      ErrorKind::invalid_type);
  expect_refused(fp8_prompt,
                 {{[](Call& c) { c.q_scales->shape[0] = 3; }, "q_scales has shape [3, 1]"},
                  {[](Call& c) { c.q.dtype = bf16; }, "q_scales is given, but q has dtype bf16"},
                  {[](Call& c) { c.q_scales->data = c.out->data; }, "out overlaps q_scales"}});
}

TEST(Validation, Options) {
  expect_refused(
      kDense,
      {{[](Call& c) { c.out.reset(); }, "out is missing"},
       {[](Call& c) { c.scale = 1e300; }, "scale is 1e+300, expected a finite f32"},
       {[](Call& c) { c.scale = std::nan(""); }, "scale is nan"},
       {[](Call& c) { c.softcap = 0; }, "softcap is 0, expected a finite f32 above 0"},
       {[](Call& c) { c.softcap = -2; }, "softcap is -2"},
       {[](Call& c) {
          c.window = Window{-1, 0};
        },
        "window is (-1, 0)"},
       {[](Call& c) { c.max_q = 2; }, "max_q is 2, expected at least 3"},
       {[](Call& c) { c.k_scales = c.sinks; }, "k_scales is given, but k has dtype f16"},
       {[](Call& c) { c.k.dtype = q8_0; },
        "k is q8_0 with shape [2, 5, 2, 8], expected a contiguous"},
       {[](Call& c) { c.backend = "gpu"; }, "backend is 'gpu', expected cpu, cuda"},
       {[](Call& c) { c.route = "fast"; }, "route is 'fast', expected one in this build: cpu."},
       {[](Call& c) { c.route = "cpu.decode", c.backend = "cuda"; },
        "expected one of backend 'cuda'"}});
  expect_refused(
      kPaged,
      {{[](Call& c) { c.kv_lengths.reset(); }, "page_table is given without kv_lengths"},
       {[](Call& c) { c.kv_offsets = c.kv_lengths; }, "page_table and kv_offsets are both given"},
       {[](Call& c) { c.k.shape[1] = 0; }, "k has page size 0"}});
  expect_refused({.k_dtype = fp8, .scales = Scales::block},
                 {{[](Call& c) { c.v_scales->shape[3] = 3; },
                   "v_scales has 3 channel blocks, expected a divisor"}});
  EXPECT_THAT(error_from([] { Window::of(0); }), HasSubstr("window is 0, expected at least 1"));
}

TEST(Validation, ValuesOfIndexArraysOnTheHost) {
  expect_refused(
      kDense, {{[](Call& c) { set(c.kv_lengths, {1}, 6); }, "kv_lengths[1] is 6, expected 0 to 5"},
               {[](Call& c) { set(c.kv_lengths, {0}, -1); }, "kv_lengths[0] is -1"},
               {[](Call& c) {
                  set(c.indices, {1, 2, 0}, 5);
                },
                "indices lists key 5 for query 2 of sequence 1"},
               {[](Call& c) { set(c.indices, {}, -2); }, "indices lists key -2"}});
  expect_refused(
      kPacked,
      {{[](Call& c) { set(c.q_offsets, {0}, 1); }, "q_offsets[0] is 1, expected 0"},
       {[](Call& c) { set(c.q_offsets, {2}, 2); }, "q_offsets[2] is 2, expected 3 to 6"},
       {[](Call& c) { set(c.kv_offsets, {0}, -1); }, "kv_offsets[0] is -1"},
       {[](Call& c) { set(c.kv_offsets, {2}, 11); }, "kv_offsets[2] is 11, expected 5 to 10"}});
  expect_refused(kPaged, {{[](Call& c) {
                             set(c.page_table, {1, 1}, 6);
                           },
                           "page_table[1, 1] is 6, expected a page from 0 to 5"},
                          {[](Call& c) {
                             set(c.page_table, {0, 0}, -1);
                           },
                           "page_table[0, 0] is -1"},
                          {[](Call& c) { set(c.kv_lengths, {0}, 9); },
                           "kv_lengths[0] is 9, expected 0 to 8"}});
}

TEST(Validation, OutputsThatOverlap) {
  expect_refused(
      kDense,
      {{[](Call& c) { c.out = c.q; }, "out overlaps q in memory"},
       {[](Call& c) {
          c.out->data = address_of(c.v, {1, 4, 1, 7});
        },
        "out overlaps "},
       {[](Call& c) { c.kv_lengths->data = c.out->data; }, "out overlaps kv_lengths"},
       {[](Call& c) { c.sinks->data = c.lse->data; }, "lse overlaps sinks"},
       {[](Call& c) { c.lse->data = c.out->data; }, "lse overlaps out"},
       {[](Call& c) { c.out->strides[0] = 0; }, "expected its own memory for each element"}});
}

TEST(Validation, AnOutputMayShareABufferWithTheInputs) {
  Memory memory;
  const Tensor all = memory.input(f32, {2, 3, 4, 8});
  fill(all, 2);
  const auto head = [&](int index) { return slice(all, 2, index, 1); };
  fill(head(1), 0);
  attention({.q = head(0), .k = head(2), .v = head(3), .out = head(1)});
  EXPECT_FLOAT_EQ(load<float>(address_of(all, {1, 2, 1, 7})), 2);
}

TEST(Validation, ALowMaxQIsOnlyAHint) {
  Sample sample(kPacked);
  sample.call.max_q = 1;
  EXPECT_EQ(faults_of(sample), "");
}

TEST(Validation, ABiasMayHaveTheCapacityOfAPagedCall) {
  Sample sample({.queries = 2, .keys = 8, .cache = Cache::paged, .k_lengths = {0}, .page = 4});
  sample.call.max_q = 5;
  sample.call.bias = sample.memory.input(f32, {5, 8});
  EXPECT_EQ(faults_of(sample), "");
  sample.call.k.shape[0] = sample.call.v.shape[0] = 0;
  EXPECT_EQ(faults_of(sample), "");
}

TEST(Validation, Merge) {
  Memory memory;
  const auto part = [&] { return Part{memory.input(f16, {3, 8}), memory.input(f32, {3})}; };
  const auto error = [&](void (*change)(std::vector<Part>&, Part&)) {
    std::vector parts{part(), part()};
    Part merged = part();
    change(parts, merged);
    return error_from([&] { merge(parts, merged); });
  };
  EXPECT_THAT(error([](auto& parts, auto&) { parts.clear(); }), HasSubstr("outs is empty"));
  EXPECT_THAT(error([](auto& parts, auto&) { parts[1].out.shape[1] = 4; }),
              HasSubstr("outs[1] has shape [3, 4], expected the shape of outs[0]"));
  EXPECT_THAT(error([](auto& parts, auto&) { parts[1].lse.rank = 0; }),
              HasSubstr("lses[1] has shape []"));
  EXPECT_THAT(error([](auto& parts, auto& merged) { merged.out = parts[1].out; }),
              HasSubstr("out overlaps outs[1]"));
}

}  // namespace
}  // namespace foveal::verify
