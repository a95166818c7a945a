#include <deque>
#include <thread>

#include "c/translate.hpp"
#include "conformance/suite.hpp"
#include "core/support.hpp"

namespace foveal::verify {
namespace {

using enum DType;

/// Keeps what a C struct points to.
class Pointers {
 public:
  const foveal_tensor* operator()(const std::optional<Tensor>& tensor) {
    return tensor ? &tensors_.emplace_back(c::to_c(*tensor)) : nullptr;
  }

  /// The result points into the call.
  foveal_call operator()(Call&&) = delete;
  foveal_call operator()(const Call& call) {
    Pointers& to = *this;
    const auto address = [](const auto& optional) { return optional ? &*optional : nullptr; };
    const auto* q_starts = std::get_if<Tensor>(&call.q_start);
    const auto* seed_words = std::get_if<Tensor>(&call.dropout_seed);
    if (call.window) window_ = {call.window->before, call.window->after};
    if (call.out_format) out_format_ = static_cast<foveal_dtype>(*call.out_format);
    if (call.extra) {
      const auto& [k, v, indices] = *call.extra;
      segment_ = {sizeof(segment_), to(k.data),   to(v.data),         to(indices),
                  to(k.scales),     to(v.scales), to(k.global_scale), to(v.global_scale)};
    }
    if (call.block_mask) {
      const auto& [queries, keys, height, width, blocks, bits] = *call.block_mask;
      block_mask_ = {sizeof(block_mask_), queries, keys, height, width, to(blocks), to(bits)};
    }
    // By position, as a compiled caller does: no field of this list may ever move.
    return {sizeof(foveal_call),
            to(call.q),
            to(call.k),
            to(call.v),
            to(call.out),
            to(call.lse),
            call.causal,
            call.batch_invariant,
            address(call.scale),
            address(call.softcap),
            std::get_if<int64_t>(&call.q_start),
            q_starts ? to(*q_starts) : nullptr,
            call.window ? &window_ : nullptr,
            to(call.key_ranges),
            to(call.mask),
            to(call.bias),
            to(call.alibi),
            to(call.sinks),
            to(call.kv_lengths),
            to(call.q_offsets),
            to(call.kv_offsets),
            to(call.page_table),
            address(call.max_q),
            to(call.indices),
            to(call.k_scales),
            to(call.v_scales),
            call.backend.c_str(),
            call.route.c_str(),
            to(call.q_scales),
            to(call.k_global_scale),
            to(call.v_global_scale),
            call.extra ? &segment_ : nullptr,
            call.out_rotary ? to(call.out_rotary->cos) : nullptr,
            call.out_rotary ? to(call.out_rotary->sin) : nullptr,
            call.out_format ? &out_format_ : nullptr,
            to(call.out_scales),
            to(call.out_global_scale),
            to(call.qkv_bias.q),
            to(call.qkv_bias.k),
            to(call.qkv_bias.v),
            call.block_mask ? &block_mask_ : nullptr,
            address(call.dropout),
            std::get_if<int64_t>(&call.dropout_seed),
            seed_words ? to(*seed_words) : nullptr,
            to(call.tree_mask)};
  }

 private:
  std::deque<foveal_tensor> tensors_;
  foveal_window window_{};
  foveal_segment segment_{};
  foveal_block_mask block_mask_{};
  foveal_dtype out_format_ = 0;
};

class CAbi : public testing::Test {
 protected:
  static std::string refusal(foveal_status status, foveal_status wanted = FOVEAL_INVALID_VALUE) {
    EXPECT_EQ(status, wanted);
    return foveal_last_error();
  }
  std::string faults() { return Judge(sample_.call)(placed_.collect(sample_.call)).failure; }
  /// A row-major array of `value`, or of poison.
  Tensor array(DType dtype, const Shape& shape, std::optional<double> value = {}) {
    const Tensor t = memory_.input(dtype, shape);
    if (value) fill(t, *value);
    return t;
  }
  static float number(const Tensor& t, const Index& at) { return load<float>(address_of(t, at)); }

  Sample sample_{{.queries = 100, .keys = 300, .heads = 4}};
  Placement placed_{sample_.memory, {}};
  Call cpp_call_ = placed_(sample_.call);
  Pointers to_;
  foveal_call call_ = to_(cpp_call_);
  Memory memory_;
};

TEST_F(CAbi, ConstantsAndLayoutsAreFixed) {
  const std::vector<std::pair<int, std::string>> dtypes{
      {FOVEAL_F32, "f32"},   {FOVEAL_F16, "f16"},   {FOVEAL_BF16, "bf16"},
      {FOVEAL_I32, "int32"}, {FOVEAL_BOOL, "bool"}, {FOVEAL_F64, "f64"},
      {FOVEAL_FP8, "fp8"},   {FOVEAL_Q8_0, "q8_0"}, {FOVEAL_Q4_0, "q4_0"}};
  for (int value = 0; value < std::ssize(dtypes); ++value) {
    EXPECT_EQ(dtypes[value], std::pair(value, std::string(name(static_cast<DType>(value)))));
  }
  for (const auto& [value, kind] : {std::pair{FOVEAL_CPU, "cpu"},
                                    {FOVEAL_CUDA, "cuda"},
                                    {FOVEAL_HIP, "hip"},
                                    {FOVEAL_WEBGPU, "webgpu"},
                                    {FOVEAL_METAL, "metal"}}) {
    EXPECT_EQ(name(static_cast<DeviceKind>(value)), kind);
  }
  if (sizeof(void*) != 8) return;
  EXPECT_EQ(sizeof(foveal_tensor), 88U);
  EXPECT_EQ(offsetof(foveal_call, route), 208U);
  EXPECT_EQ(offsetof(foveal_context, threads), 56U);
  EXPECT_EQ(offsetof(foveal_append_call, rotary_interleaved), 96U);
}

TEST_F(CAbi, GivesTheBitsOfTheCppApi) {
  for (int seed = 0; seed < scaled(200); ++seed) {
    const Sample sample(draw_case(seed));
    const Placement placed(sample.memory, {});
    const Call call = placed(sample.call);
    attention(call);
    const Results wanted = placed.collect(sample.call);
    const foveal_call c_call = to_(call);
    ASSERT_EQ(foveal_attention(&c_call, nullptr), FOVEAL_OK) << foveal_last_error();
    ASSERT_TRUE(placed.collect(sample.call) == wanted) << describe(sample.spec);
  }
}

TEST_F(CAbi, ServesAnOlderCallerAndReadsNothingPastItsStruct) {
  call_.struct_size = offsetof(foveal_call, causal);
  call_.route = "not read";
  std::vector<void*> older(call_.struct_size / sizeof(void*));
  std::memcpy(older.data(), &call_, call_.struct_size);
  for (const foveal_call* call : {&call_, reinterpret_cast<foveal_call*>(older.data())}) {
    ASSERT_EQ(foveal_attention(call, nullptr), FOVEAL_OK) << foveal_last_error();
    EXPECT_EQ(faults(), "");
  }
}

TEST_F(CAbi, ServesANewerCallerUnlessItUsesANewField) {
  struct {
    foveal_call call;
    const void* added;
  } newer{call_, nullptr};
  newer.call.struct_size = sizeof(newer);
  ASSERT_EQ(foveal_attention(&newer.call, nullptr), FOVEAL_OK);
  EXPECT_EQ(faults(), "");
  newer.added = this;
  EXPECT_THAT(refusal(foveal_attention(&newer.call, nullptr), FOVEAL_UNSUPPORTED),
              HasSubstr("newer than this library"));
}

TEST_F(CAbi, RefusesWithAStatusAndAMessage) {
  const auto with = [&](const std::function<void(foveal_call&, foveal_tensor & q)>& change) {
    foveal_call call = call_;
    foveal_tensor q = *call.q;
    call.q = &q;
    change(call, q);
    return foveal_attention(&call, nullptr);
  };
  EXPECT_THAT(refusal(foveal_attention(nullptr, nullptr)), HasSubstr("foveal_call is null"));
  EXPECT_THAT(refusal(with([](auto& call, auto&) { call.k = nullptr; })), HasSubstr("k is null"));
  for (const size_t size : {size_t{0}, size_t{13}, SIZE_MAX - 7}) {
    EXPECT_THAT(refusal(with([&](auto& call, auto&) { call.struct_size = size; })),
                HasSubstr("expected sizeof(foveal_call)"));
  }
  EXPECT_THAT(refusal(with([](auto&, auto& q) { q.dtype = 99; }), FOVEAL_INVALID_TYPE),
              HasSubstr("q has dtype unknown"));
  EXPECT_THAT(refusal(with([](auto&, auto& q) { q = foveal_contiguous(&q, 0, 7, nullptr); })),
              HasSubstr("q has 7 axes"));
  EXPECT_THAT(
      refusal(with([](auto& call, auto& q) { call.q_start = q.shape, call.q_start_array = &q; })),
      HasSubstr("both given"));
  EXPECT_THAT(refusal(with([](auto& call, auto&) { call.backend = "metal"; }), FOVEAL_UNSUPPORTED),
              HasSubstr("metal"));
  EXPECT_THAT(refusal(foveal_workspace_bytes(&call_, nullptr, nullptr)),
              HasSubstr("bytes is null"));
  std::thread([] { EXPECT_STREQ(foveal_last_error(), ""); }).join();
}

TEST_F(CAbi, UsesTheCallersThreadsAndMemory) {
  static int workers_run;
  call_.route = "cpu.prefill";
  foveal_context own{};
  own.struct_size = sizeof(own);
  own.run_workers = [](void*, int32_t workers, void (*work)(void*, int32_t), void* job) {
    for (workers_run = 0; workers_run < workers; ++workers_run) work(job, workers_run);
  };
  EXPECT_THAT(refusal(foveal_attention(&call_, &own)), HasSubstr("run_workers and threads"));
  own.threads = 3;
  own.allocate = [](void*, size_t) -> void* { return nullptr; };
  EXPECT_EQ(foveal_attention(&call_, &own), FOVEAL_OUT_OF_MEMORY);

  ASSERT_EQ(foveal_workspace_bytes(&call_, &own, &own.workspace_bytes), FOVEAL_OK);
  std::vector<std::byte> workspace(own.workspace_bytes);
  own.workspace = workspace.data();
  ASSERT_EQ(foveal_attention(&call_, &own), FOVEAL_OK) << foveal_last_error();
  EXPECT_EQ(faults(), "");
  EXPECT_THAT(workers_run, testing::AnyOf(2, 3));
}

TEST_F(CAbi, DescribesACallAndTheLibrary) {
  const char* route = nullptr;
  const char* reasons = nullptr;
  call_.batch_invariant = 1;
  ASSERT_EQ(foveal_explain(&call_, nullptr, &route, &reasons), FOVEAL_OK);
  cpp_call_.batch_invariant = true;
  EXPECT_EQ(route, explain(cpp_call_).route);
  EXPECT_THAT(reasons, HasSubstr("declined: it does not serve batch_invariant"));
  foveal_tensor layout;
  ASSERT_EQ(foveal_result_layout(&call_, &layout), FOVEAL_OK);
  EXPECT_THAT(layout.shape, testing::ElementsAre(1, 100, 4, 64));
  int32_t count = 0;
  EXPECT_TRUE(foveal_device_count(FOVEAL_CPU, &count) == FOVEAL_OK && count == 1);
  EXPECT_EQ(foveal_set_num_threads(5), FOVEAL_OK);
  EXPECT_TRUE(foveal_num_threads(&count) == FOVEAL_OK && count == 5);
  foveal_set_num_threads(0);
  EXPECT_EQ(foveal_version(), version());
}

TEST_F(CAbi, ComputesTheReference) {
  const Tensor out = array(f64, {1, 1, 1, 1});
  const Tensor x = array(f32, {1, 1, 1, 1}, 3);
  cpp_call_ = {.q = x, .k = x, .v = x, .out = out};
  const foveal_call call = to_(cpp_call_);
  ASSERT_EQ(foveal_reference(&call), FOVEAL_OK) << foveal_last_error();
  EXPECT_EQ(load<double>(address_of(out, {})), 3);
}

TEST_F(CAbi, Merges) {
  const std::array outs{*to_(array(f32, {2}, 1)), *to_(array(f32, {2}, 5))};
  const std::array lses{*to_(array(f32, {}, std::log(3))), *to_(array(f32, {}, 0))};
  const Part merged{array(f32, {2}), array(f32, {})};
  const auto with = [&](const foveal_tensor* given) {
    return foveal_merge(2, outs.data(), given, to_(merged.out), to_(merged.lse), nullptr);
  };
  ASSERT_EQ(with(lses.data()), FOVEAL_OK) << foveal_last_error();
  EXPECT_FLOAT_EQ(number(merged.out, {1}), 2);
  EXPECT_FLOAT_EQ(number(merged.lse, {}), std::log(4.0F));
  EXPECT_THAT(refusal(with(nullptr)), HasSubstr("lses is null"));
}

TEST_F(CAbi, QuantizesAndDequantizes) {
  const Tensor x = array(f32, {32}, 896);
  const Tensor codes = array(fp8, {32});
  const Tensor scale = array(f32, {}, 1);
  const Tensor back = array(f32, {32});
  for (const auto& [scaling, wanted] :
       {std::pair{FOVEAL_SCALING_KEEP, 448}, {FOVEAL_SCALING_FIT, 896}}) {
    ASSERT_EQ(foveal_quantize(to_(x), to_(codes), to_(scale), nullptr, scaling, nullptr),
              FOVEAL_OK);
    ASSERT_EQ(foveal_dequantize(to_(codes), to_(scale), nullptr, to_(back), nullptr), FOVEAL_OK);
    EXPECT_EQ(number(back, {31}), wanted);
  }
  EXPECT_THAT(refusal(foveal_quantize(to_(x), to_(codes), nullptr, nullptr, 2, nullptr)),
              HasSubstr("scaling is 2"));
}

TEST_F(CAbi, TakesASegmentAndTransformsTheOutput) {
  Sample sample({.queries = 3,
                 .keys = 9,
                 .heads = 2,
                 .k_dtype = nvfp4,
                 .scales = Scales::tensor,
                 .extra = 5,
                 .rotary = 4});
  Call& call = sample.call;
  const Tensor layout = Tensor::contiguous(nullptr, nvfp4, call.out->sizes());
  foveal_tensor scales{};
  ASSERT_EQ(foveal_scales_layout(to_(layout), 1, &scales), FOVEAL_OK);
  EXPECT_EQ(scales.shape[0], 1024);
  call.out_format = nvfp4;
  call.out = sample.memory.output(nvfp4, {1, 3, 2, 64});
  call.out_scales = sample.memory.output(fp8, {scales.shape[0]});
  call.out_global_scale = sample.memory.input(f32, {});
  fill(*call.out_global_scale, 64);
  const Placement placed(sample.memory, {});
  const Call on_host = placed(call);
  attention(on_host);
  const std::array wanted{placed.collect(*call.out), placed.collect(*call.out_scales)};
  const foveal_call translated = to_(on_host);
  ASSERT_EQ(foveal_attention(&translated, nullptr), FOVEAL_OK) << foveal_last_error();
  EXPECT_TRUE(wanted == (std::array{placed.collect(*call.out), placed.collect(*call.out_scales)}));
}

TEST_F(CAbi, MakesBlockMasks) {
  const Tensor dense = array(boolean, {100, 300});
  fill(dense, [](const Index& at) { return at[1] < 130 + at[0] ? 1 : 0; });
  const Tensor blocks = array(i32, {1, 1, 1, 3});
  const auto entry = [&](int block) { return load<int>(address_of(blocks, {0, 0, 0, block})); };
  foveal_block_mask mask{sizeof(mask), 100, 300, 128, 128, to_(blocks), nullptr};
  int64_t partial_blocks = 0;
  ASSERT_EQ(foveal_sort_blocks(to_(dense), &mask, nullptr, &partial_blocks), FOVEAL_OK);
  EXPECT_EQ(partial_blocks, 1);
  EXPECT_EQ((std::array{entry(0), entry(1), entry(2)}), (std::array{1, 2, 0}));
  EXPECT_THAT(refusal(foveal_pack_blocks(to_(dense), &mask, nullptr)), HasSubstr("bits"));
  mask.bits = to_(array(i32, {1, 128, 4}));
  ASSERT_EQ(foveal_pack_blocks(to_(dense), &mask, nullptr), FOVEAL_OK);
  call_.block_mask = &mask;
  ASSERT_EQ(foveal_attention(&call_, nullptr), FOVEAL_OK) << foveal_last_error();
  sample_.call.mask = dense;
  EXPECT_EQ(faults(), "");

  ASSERT_EQ(foveal_list_blocks(to_(array(i32, {1, 1, 1, 1}, 2)), nullptr, &mask, nullptr),
            FOVEAL_OK);
  EXPECT_EQ((std::array{entry(0), entry(1), entry(2)}), (std::array{0, 0, 1}));
}

TEST_F(CAbi, HandsItsStepToCalls) {
  size_t bytes = 0;
  ASSERT_EQ(foveal_step_bytes(4, &bytes), FOVEAL_OK);
  EXPECT_EQ(bytes, Step::bytes(4));
  std::vector<std::byte> memory(bytes);
  foveal_context context{};
  context.struct_size = sizeof(context);
  ASSERT_EQ(foveal_step_create(memory.data(), bytes, &context.step), FOVEAL_OK);
  EXPECT_EQ(c::CallersContext(&context).step, &context.step->step);
  const Tensor mask = array(DType::boolean, {3, 200});
  ASSERT_EQ(foveal_step_mask_bytes(to_(mask), &bytes), FOVEAL_OK);
  EXPECT_EQ(bytes, Step::mask_bytes(mask));
  EXPECT_EQ(foveal_step_hold(context.step, to_(mask)), FOVEAL_OK);
  EXPECT_THAT(refusal(foveal_step_hold(context.step, nullptr)), HasSubstr("mask is null"));
  EXPECT_EQ(foveal_step_reset(context.step), FOVEAL_OK);
  foveal_step_destroy(context.step);
  foveal_step_destroy(nullptr);
  EXPECT_THAT(refusal(foveal_step_reset(nullptr)), HasSubstr("step is null"));
  EXPECT_THAT(refusal(foveal_step_bytes(-1, &bytes)), HasSubstr("batch is -1"));
  EXPECT_THAT(refusal(foveal_step_create(nullptr, 8, &context.step)), HasSubstr("memory is null"));
}

TEST_F(CAbi, Appends) {
  const Tensor k_cache = array(f32, {2, 2, 1, 4}, 0);
  const Tensor v_cache = array(fp8, {2, 2, 1, 4});
  const Tensor k = array(f32, {1, 1, 4});
  fill(k, [](const Index& at) { return at[2] + 1; });
  foveal_append_call call{};
  call.struct_size = sizeof(call);
  call.k_cache = to_(k_cache);
  call.v_cache = to_(v_cache);
  call.k = to_(k);
  call.v = to_(array(f32, {1, 1, 4}, 6));
  call.kv_lengths = to_(array(i32, {1}, 1));
  call.page_table = to_(array(i32, {1, 1}, 1));
  call.q_offsets = to_(memory_.integers(std::array{0, 1}));
  call.v_scales = to_(array(f32, {}, 2));
  call.rotary_cos = to_(array(f32, {2, 2}, 0));
  call.rotary_sin = to_(array(f32, {2, 2}, 1));
  call.rotary_interleaved = 1;
  ASSERT_EQ(foveal_append(&call, nullptr), FOVEAL_OK) << foveal_last_error();
  // A quarter turn takes the pair (1, 2) to (-2, 1).
  EXPECT_EQ(number(k_cache, {1, 1, 0, 0}), -2);
  EXPECT_EQ(number(k_cache, {1, 1, 0, 1}), 1);
  EXPECT_EQ(load_number(address_of(v_cache, {1, 1}), fp8), 3);
  call.v = to_(array(f32, {1, 1, 4}, 1000));
  EXPECT_THAT(refusal(foveal_append(&call, nullptr)), HasSubstr("may_saturate"));
  call.may_saturate = 1;
  ASSERT_EQ(foveal_append(&call, nullptr), FOVEAL_OK) << foveal_last_error();
  EXPECT_EQ(load_number(address_of(v_cache, {1, 1}), fp8), 448);
  call.rotary_sin = nullptr;
  EXPECT_THAT(refusal(foveal_append(&call, nullptr)), HasSubstr("rotary_sin is null"));
}

TEST_F(CAbi, TakesADecodingStep) {
  const Tensor cache = array(f32, {2, 2, 1, 2}, 0);
  const Tensor q = array(f32, {1, 3, 2}, 5);
  const Tensor cos = array(f32, {3, 1});
  fill(cos, [](const Index& at) { return at[0]; });
  foveal_append_call call{};
  call.struct_size = sizeof(call);
  call.k_cache = to_(cache);
  call.k = to_(array(f32, {1, 1, 2}, 3));
  call.slots = to_(array(i32, {1}, 1));
  call.rotary_cos = to_(cos);
  call.rotary_sin = to_(array(f32, {3, 1}, 0));
  call.positions = to_(array(i32, {1}, 1));
  call.q = call.q_out = to_(q);
  call.q_positions = to_(array(i32, {1}, 2));
  ASSERT_EQ(foveal_append(&call, nullptr), FOVEAL_OK) << foveal_last_error();
  EXPECT_EQ(number(cache, {0, 1}), 3);
  EXPECT_EQ(number(q, {0, 2, 1}), 10);
  call.new_lengths = to_(array(i32, {1}));
  EXPECT_THAT(refusal(foveal_append(&call, nullptr)), HasSubstr("new_lengths"));

  foveal_move_call move{};
  move.struct_size = sizeof(move);
  move.k_cache = to_(cache);
  move.sources = to_(array(i32, {1}, 0));
  move.destinations = to_(array(i32, {1}, 1));
  ASSERT_EQ(foveal_copy_pages(&move, nullptr), FOVEAL_OK) << foveal_last_error();
  ASSERT_EQ(foveal_move_tokens(&move, nullptr), FOVEAL_OK) << foveal_last_error();
  EXPECT_EQ(number(cache, {1, 1}), 3);
  EXPECT_EQ(number(cache, {0, 1}), 0);
}

}  // namespace
}  // namespace foveal::verify
