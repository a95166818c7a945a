// Small inputs of the kinds that have broken other attention libraries. The reference is held to
// the same inputs' closed-form results in core/reference.cpp.
#include <thread>

#include "conformance/suite.hpp"
#include "core/operands.hpp"
#include "core/validate.hpp"
#include "foveal/error.hpp"

namespace foveal::verify {
namespace {

using enum DType;

/// The case in each dtype, and also with one query and with few keys, so that routes for decoding
/// and for short sequences meet the pitfall too.
Cases for_every_route(const Case& c) {
  Cases cases;
  for (Case variation : in_each_dtype(c)) {
    cases.push_back(variation);
    variation.queries = 1;
    if (c.queries > 1) cases.push_back(variation);
    variation.queries = variation.keys = 8;
    if (c.keys > 8) cases.push_back(variation);
  }
  return cases;
}

float lowest(DType dtype) {
  if (dtype == f16) return -65504;
  return dtype == bf16 ? from_bf16(0xFF7F) : std::numeric_limits<float>::lowest();
}

TEST_P(Routes, MaskHidesWholeRows) {
  check_all(in_each_dtype({.queries = 8, .keys = 8, .heads = 2, .mask = "qk"}),
            [](Sample& s) { fill(*s.call.mask, [](const Index& at) { return at[0] < 4; }); });
}

TEST_P(Routes, BiasRowOfLowestValues) {
  for (const bool narrow : {false, true}) {
    const Case c{.queries = 40, .keys = 200, .heads = 2, .bias = "hqk", .narrow_options = narrow};
    check_all(for_every_route(c),
              [](Sample& s) { fill(slice(*s.call.bias, 1, 0, 1), lowest(s.call.bias->dtype)); });
  }
}

TEST_P(Routes, BiasHidesTheFirstTiles) {
  check_all(for_every_route({.queries = 640, .keys = 640, .bias = "qk"}), [](Sample& s) {
    fill(*s.call.bias, [&](const Index& at) {
      const int64_t behind = s.spec.keys - s.spec.queries + at[0] - at[1];
      return behind >= 0 && behind < 10 ? 0 : -kInfinity;
    });
  });
}

TEST_P(Routes, AllScoresVeryNegative) {
  check_all(for_every_route({.queries = 70, .keys = 300, .d = 128}), [](Sample& s) {
    fill(s.call.q, 32);
    fill(s.call.k, -32);
  });
}

TEST_P(Routes, OneHugeKeyGivesItsValue) {
  for (const DType dtype : {bf16, f32}) {
    const Sample sample({.d = 128, .dtype = dtype});
    if (!accepts(sample)) continue;
    for (const Tensor& t : {sample.call.q, sample.call.k, sample.call.v}) fill(t, 133120);
    const Placement placed(sample.memory, device());
    attention(forced(placed, sample));
    const Output out = placed.collect(*sample.call.out);
    for (int c = 0; c < 128; ++c) {
      ASSERT_EQ(load_number(address_of(out.view(*sample.call.out), {0, 0, 0, c}), dtype), 133120)
          << name(dtype) << " channel " << c;
    }
  }
}

TEST_P(Routes, SumOfValuesExceedsF16) {
  check_all({{.queries = 1, .keys = 8192}, {.queries = 70, .keys = 8192}}, [](Sample& s) {
    fill(s.call.q, 0);
    fill(s.call.v, 1000);
  });
}

TEST_P(Routes, ZeroScaleWithCausal) {
  check_all(for_every_route({.queries = 150, .keys = 150, .causal = true, .scale = 0}));
}

TEST_P(Routes, SoftcapSaturates) {
  check_all(for_every_route({.queries = 20, .keys = 100, .scale = 1, .softcap = 50}),
            [](Sample& s) {
              // Scores of 5000 and -5000 in turn.
              fill(s.call.q, 10);
              fill(s.call.k, [](const Index& at) { return at[1] % 2 == 0 ? 7.8125 : -7.8125; });
            });
}

TEST_P(Routes, SoftcapLeavesHiddenKeysHidden) {
  check_all(for_every_route({.queries = 20, .keys = 100, .bias = "k", .softcap = 1}),
            [](Sample& s) {
              fill(*s.call.bias, [](const Index& at) { return at[0] == 3 ? -kInfinity : 0; });
              fill(slice(s.call.v, 1, 3, 1), 60000);
            });
}

TEST_P(Routes, UnusedCacheLeavesTheBits) {
  for (const auto& [queries, capacity] : {std::pair{1, 128}, {32, 128}, {4, 16}}) {
    const int length = capacity / 4;
    for (const Case& c : in_each_dtype({.queries = queries,
                         .keys = capacity,
                         .heads = 4,
                         .cache = Cache::partial,
                         .k_lengths = {length}})) {
      const Sample sample(c);
      if (!accepts(sample)) continue;
      const Placement placed(sample.memory, device());
      attention(forced(placed, sample));
      const Results with_nan = placed.collect(sample.call);
      expect_right(sample, with_nan);
      for (const Tensor& cache : {sample.call.k, sample.call.v}) {
        fill(slice(cache, 1, length, capacity - length), 0);
        placed.refresh(cache);
      }
      attention(forced(placed, sample));
      EXPECT_TRUE(placed.collect(sample.call) == with_nan) << describe(c);
    }
  }
}

TEST_P(Routes, EmptySequenceInAPackedBatch) {
  check_all(in_each_dtype({.batch = 3,
                           .keys = 5,
                           .packed_q = true,
                           .q_lengths = {1, 0, 1},
                           .cache = Cache::packed,
                           .k_lengths = {3, 0, 5}}));
}

TEST_P(Routes, SinkCountsOnceAcrossSplits) {
  check_all(for_every_route(
                {.queries = 4, .keys = 4096, .heads = 4, .window = Window{3500, 0}, .sinks = true}),
            [](Sample& s) { fill(*s.call.sinks, 8); });
}

TEST_P(Routes, WindowOfFourWithCausal) {
  check_all(
      for_every_route({.queries = 150, .keys = 150, .causal = true, .window = Window::of(4)}));
}

TEST_P(Routes, BatchOf65536) {
  const int d = is_fast() ? 32 : 8;
  check({{.batch = 65'536, .keys = 2, .d = d},
         {.batch = 65'537, .queries = 2, .keys = 2, .d = d, .dtype = f32},
         {.batch = 65'537,
          .keys = 1,
          .d = d,
          .dtype = bf16,
          .packed_q = true,
          .max_q = true,
          .cache = Cache::paged,
          .page = 1}});
}

TEST_P(Routes, MisalignedArrays) {
  for (const int offset : {1, 2, 3}) {
    check(for_every_route({.batch = 2, .queries = 40, .keys = 90, .heads = 2, .offset = offset}));
  }
}

TEST_P(Routes, TwentyEightHeadsOverFour) {
  check(for_every_route({.queries = 40, .keys = 90, .heads = 28, .kv_heads = 4, .d = 128}));
}

TEST_P(Routes, SameShapeWithOtherStrides) {
  for (Case c : for_every_route({.queries = 70, .keys = 200, .heads = 4, .kv_heads = 2})) {
    check_all({c});
    c.sharing = Sharing::interleaved;
    c.q_layout = Layout::padded;
    check_all({c});
  }
}

TEST_P(Routes, FirstCallsOfNewThreadsAtOnce) {
  for (const Case& c : for_every_route({.batch = 2, .queries = 70, .keys = 600, .heads = 4})) {
    const Sample sample(c);
    if (!accepts(sample)) continue;
    std::vector<std::unique_ptr<Placement>> copies(4);
    for (auto& placed : copies) placed = std::make_unique<Placement>(sample.memory, device());
    std::vector<std::thread> threads;
    for (const auto& placed : copies) {
      threads.emplace_back([call = forced(*placed, sample)] { EXPECT_NO_THROW(attention(call)); });
    }
    for (std::thread& thread : threads) thread.join();
    for (const auto& placed : copies) expect_right(sample, placed->collect(sample.call));
  }
}

/// The judge expects a NaN in the rows where the reference has one, and in no others.
TEST_P(Routes, NanStaysInItsSequenceAndHead) {
  Cases cases = for_every_route({.batch = 3, .queries = 13, .keys = 45, .heads = 4, .kv_heads = 2});
  for (Case c : Cases(cases)) {
    c.packed_q = true;
    c.cache = Cache::packed;
    cases.push_back(c);
  }
  for (const auto operand : {&Call::q, &Call::k, &Call::v}) {
    check(cases, [operand](Sample& s) {
      const int length = operand == &Call::q ? s.spec.queries : s.spec.keys;
      // The first token of sequence 1, which packed tiles of sequence 0 reach over.
      const Index at = s.spec.packed_q ? Index{length, 1, 5} : Index{1, 0, 1, 5};
      store_number(address_of(s.call.*operand, at), s.spec.dtype, std::nanf(""));
    });
  }
}

/// Moves a small cache to the end of an array of over 2^31 elements. Only that end is touched.
TEST_P(Routes, CacheBeyond2To31Elements) {
  constexpr int kFar = 65'536;
  constexpr int64_t kPageElements = int64_t{16} * 2 * 8 * 128;
  Buffer pool;
  const Context context;
  try {
    pool = allocate(backend(), (kFar + 64) * kPageElements * 2, device(), context);
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
  std::byte* far = pool.get() + kFar * kPageElements * 2;
  for (const int queries : {1, 16, 100}) {
    for (const Cache cache : {Cache::paged, Cache::dense}) {
      const Sample sample({.batch = 2,
                           .queries = queries,
                           .keys = queries == 16 ? 16 : 160,
                           .heads = 16,
                           .kv_heads = 8,
                           .d = 128,
                           .cache = cache,
                           .sharing = Sharing::interleaved});
      if (!accepts(sample)) continue;
      const Placement placed(sample.memory, device());
      Call call = forced(placed, sample);
      const Block& block = sample.memory.blocks()[sample.memory.block_of(sample.call.k)];
      const auto copy = [&](std::byte* to, size_t from, size_t bytes) {
        backend().copy(to, block.data() + from, bytes, device(), context);
      };
      if (cache == Cache::paged) {
        copy(far, 0, block.bytes);
        call.k.shape[0] = call.v.shape[0] += kFar;
        const Tensor table = *sample.call.page_table;
        const auto move_pages = [&](int by) {
          fill(table, [&](const Index& at) { return load<int32_t>(address_of(table, at)) + by; });
        };
        move_pages(kFar);
        placed.refresh(table);
        move_pages(-kFar);
      } else {
        copy(pool.get(), 0, block.bytes / 2);
        copy(far, block.bytes / 2, block.bytes / 2);
        call.k.strides[0] = call.v.strides[0] = kFar * kPageElements;
      }
      call.v.data = pool.get() + (static_cast<std::byte*>(sample.call.v.data) - block.data());
      call.k.data = pool.get();
      attention(call);
      expect_right(sample, placed.collect(sample.call));
    }
  }
}

/// Runs every variant with garbage in the index array of this name, or without one in all of them.
/// The results mean nothing. A sanitizer sees stray reads, and the guards see stray writes.
void expect_garbage_stays_in_bounds(const Target& target, Device device, const Sample& sample,
                                    std::string_view array = {}) {
  const Case& c = sample.spec;
  SCOPED_TRACE(describe(c) + " " + std::string(array));
  const Placement placed(sample.memory, device);
  Random random(c.seed);
  for_each_input(sample.call, [&](std::string_view name, const Tensor& input) {
    if (input.dtype != i32 || (!array.empty() && name != array)) return;
    fill(input, [&](const Index& /*at*/) { return garbage_integer(random); });
    placed.refresh(input);
  });
  const Problem problem = validate(placed(sample.call));
  for (const Variant variant : variants_of(*target.route, problem, depth())) {
    Results results;
    ASSERT_NO_THROW(run({target.backend, target.route, variant}, problem, {});
                    results = placed.collect(sample.call));
    EXPECT_FALSE(has_stray_writes(results.out, *sample.call.out));
    EXPECT_FALSE(c.lse && has_stray_writes(results.lse, *sample.call.lse));
  }
  reported_fault();
}

TEST_P(Routes, GarbageInIndexArraysStaysInBounds) {
  if (!on_gpu()) GTEST_SKIP() << "index arrays in host memory are range-checked";
  for (uint64_t seed = 0; seed < 4000 && accepted() < scaled(100); ++seed) {
    const Case c = draw_case(seed);
    if (c.cache == Cache::dense && !c.packed_q && !c.q_starts && !c.indices &&
        c.ranges == Ranges::none)
      continue;
    const Sample sample(c);
    if (!accepts(sample)) continue;
    ASSERT_NO_FATAL_FAILURE(expect_garbage_stays_in_bounds(GetParam(), device(), sample));
  }
}

/// An engine's calls, which `draw_case` rarely or never makes. With the other arrays intact there
/// is still work to do, so the garbage is followed.
TEST_P(Routes, GarbageInOneArrayOfAnEngineStaysInBounds) {
  if (!is_fast()) GTEST_SKIP() << "it is for a GPU";
  Cases cases{{.queries = 70, .heads = 2, .d = 128, .k_dtype = fp8, .scales = Scales::head},
              {.queries = 70, .heads = 2, .page = 1},
              {.queries = 70, .heads = 2, .block_mask = MaskedBlocks{.queries = 16, .keys = 32}},
              {.queries = 4, .heads = 4, .d = 128, .tree_mask = true},
              {.heads = 71}};
  const Case latent{.heads = 16,
                    .d = kDsMlaChannels,
                    .dv = kLatentChannels,
                    .dtype = bf16,
                    .sharing = Sharing::v_in_k};
  for (const DType cache : {fp8, fp8_ds_mla}) {
    Case c = latent;
    c.k_dtype = c.v_dtype = cache;
    c.scales = Scales::token;
    cases.push_back(c);
    cases.emplace_back(c).queries = 9;
    cases.emplace_back(c).indices = 100;
  }
  for (Case c : cases) {
    c.batch = 3;
    c.keys = 300;
    c.packed_q = c.max_q = c.causal = true;
    c.cache = Cache::paged;
    std::vector<std::string_view> arrays{"page_table", "kv_lengths", "q_offsets"};
    if (c.indices) arrays.emplace_back("indices");
    if (c.block_mask) arrays.emplace_back("block_mask's blocks");
    for (const std::string_view array : arrays) {
      ++c.seed;
      const Sample sample(c);
      if (!accepts(sample)) break;
      ASSERT_NO_FATAL_FAILURE(expect_garbage_stays_in_bounds(GetParam(), device(), sample, array));
    }
  }
}

}  // namespace
}  // namespace foveal::verify
