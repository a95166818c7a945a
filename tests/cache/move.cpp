#include <numeric>

#include "cache/support.hpp"
#include "core/argument.hpp"

namespace foveal::verify {
namespace {

using enum DType;
using Function = void (*)(const Move&, const Context&);

constexpr int kPages = 5;
constexpr int kHeads = 2;

bool has_kernel(Device device) {
  return device.kind == DeviceKind::cpu || device.kind == DeviceKind::cuda;
}

class Moves : public Caches {
 protected:
  void SetUp() override {
    Caches::SetUp();
    if (!has_kernel(device())) GTEST_SKIP() << "the back end refuses moves";
  }
};

INSTANTIATE_TEST_SUITE_P(Conformance, Moves, testing::ValuesIn(every_backend()), target_name);

void move_there(const Placement& placed, Function function, const Move& host) {
  Move call{on_device(placed, host.k_cache), {}, placed(host.sources), placed(host.destinations)};
  if (host.v_cache) call.v_cache = on_device(placed, *host.v_cache);
  function(call, {});
  bring_back(placed, host.k_cache);
  if (host.v_cache) bring_back(placed, *host.v_cache);
}

/// A cache full of tokens of different sizes, under each kind of scales that its format has.
foveal::Cache full_cache(Memory& memory, Random& random, DType format, int page, bool by_page) {
  const Shape shape{kPages, page, kHeads, is_packed(format) ? 128 : random.pick({6, 20, 64})};
  foveal::Cache cache =
      empty_cache(memory, format, shape, static_cast<Layout>(random.between(0, 5)));
  if (format == nvfp4 && random.chance(0.5F)) {
    cache.data = memory.output(format, shape);
    const Tensor tiles = scales_layout(cache.data, ScaleOrder::swizzled);
    cache.scales = memory.output(tiles.dtype, {tiles.shape[0]});
  }
  if (format == fp8 && random.chance(0.6F)) {
    const Shape own{kPages, by_page ? 1 : page, 1, 1};
    cache.scales = memory.output(f32, random.chance(0.5F) ? own : Shape{kHeads, 1});
  }
  const auto value = [&](const Index& at) { return random.normal() * (1.0 + at[0] + at[1]); };
  if (!is_quantized(format)) {
    fill(cache.data, value);
    return cache;
  }
  const Tensor x = memory.input(f32, shape);
  fill(x, value);
  quantize(x, cache);
  return cache;
}

/// The numbers of each slot.
std::vector<std::vector<float>> tokens_of(const foveal::Cache& cache) {
  const Rows rows = Argument("c", cache.data, {}).cache_rows("s", cache.scales, cache.global_scale);
  std::vector<std::vector<float>> tokens(static_cast<size_t>(rows.outer_count) * rows.token_count);
  for_each_index(cache.data, [&](const Index& at) {
    const Slot slot{static_cast<int>(at[0]), static_cast<int>(at[1])};
    tokens[at[0] * rows.token_count + at[1]].push_back(
        rows.number(slot, static_cast<int>(at[2]), static_cast<int>(at[3])));
  });
  return tokens;
}

TEST_P(Moves, EachDestinationGetsWhatItsSourceHadBeforeTheCall) {
  for (int seed = 0; seed < scaled(128) && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    Memory memory;
    const bool by_page = seed % 2 == 0;
    const int page = random.pick({1, 3, 4});
    const int span = by_page ? page : 1;
    const int limit = kPages * page / span;
    // The destinations are all different, and most of them are sources too.
    std::vector<int> to(limit);
    std::vector<int> from(limit);
    for (int n = 0; n < limit; ++n) {
      to[n] = random.chance(0.15F) ? -1 : (n * 7 + seed) % limit;
      from[n] = random.chance(0.15F) ? -1 : random.between(0, limit - 1);
    }
    Move call{full_cache(memory, random, kCacheFormats[seed / 2 % 8], page, by_page),
              {},
              memory.integers(from),
              memory.integers(to, Layout::odd)};
    if (random.chance(0.7F)) {
      call.v_cache = full_cache(memory, random, random.pick(kCacheFormats), page, by_page);
    }
    const std::array caches{call.k_cache, call.v_cache.value_or(call.k_cache)};
    const std::array before{tokens_of(caches[0]), tokens_of(caches[1])};
    move_there(Placement(memory, device()), by_page ? copy_pages : move_tokens, call);
    for (int side = 0; side < 2; ++side) {
      auto wanted = before[side];
      for (int n = 0; n < limit; ++n) {
        if (from[n] == -1 || to[n] == -1) continue;
        std::copy_n(&before[side][from[n] * span], span, &wanted[to[n] * span]);
      }
      EXPECT_TRUE(tokens_of(caches[side]) == wanted) << name(caches[side].data.dtype);
    }
  }
}

TEST_P(Moves, BadEntriesAreComplainedOfAndLeftOut) {
  for (const Function function : {copy_pages, move_tokens}) {
    const int limit = function == copy_pages ? kPages : 2 * kPages;
    const auto complaint = [&](std::array<int, 2> from, std::array<int, 2> to) {
      Memory memory;
      const Move call{
          {memory.output(f16, {kPages, 2, 1, 8})}, {}, memory.integers(from), memory.integers(to)};
      fill(call.k_cache.data, 1);
      const std::vector before = block_bytes(memory, call.k_cache.data);
      std::string message =
          complaint_of([&] { move_there(Placement(memory, device()), function, call); });
      EXPECT_EQ(block_bytes(memory, call.k_cache.data), before);
      return message;
    };
    EXPECT_EQ(complaint({0, limit - 1}, {limit - 1, 0}), "");
    EXPECT_EQ(complaint({-1, 0}, {1, 1}), "");
    EXPECT_EQ(complaint({-1, 99}, {99, -1}), "");
    EXPECT_THAT(complaint({0, limit}, {1, 2}), HasSubstr("sources"));
    EXPECT_THAT(complaint({0, -2}, {1, 2}), HasSubstr("sources"));
    EXPECT_THAT(complaint({0, 1}, {2, limit}), HasSubstr("destinations"));
    EXPECT_THAT(complaint({0, 1}, {INT32_MIN, 2}), HasSubstr("destinations"));
    EXPECT_THAT(complaint({0, 1}, {2, 2}), HasSubstr("destinations"));
  }
}

TEST_P(Moves, RepeatedDestinationIsFoundAtAnyDistance) {
  constexpr int kEntries = 1100;
  for (const Function function : {copy_pages, move_tokens}) {
    const auto complaint = [&](int first, int second) {
      std::vector<int> to(kEntries);
      std::iota(to.begin(), to.end(), 0);
      to[second] = to[first];
      Memory memory;
      const Move call{{memory.output(f16, {kEntries, 2, 1, 8})},
                      {},
                      memory.integers(std::vector<int>(kEntries)),
                      memory.integers(to)};
      return complaint_of([&] { move_there(Placement(memory, device()), function, call); });
    };
    EXPECT_EQ(complaint(0, 0), "");
    EXPECT_THAT(complaint(0, kEntries - 1), HasSubstr("destinations"));
    EXPECT_THAT(complaint(255, 256), HasSubstr("destinations"));
  }
}

TEST_P(Caches, MovesAreServedOrRefusedWithTheReason) {
  const Tensor zero = memory_.integers(std::array{0});
  const Move call{{memory_.output(f16, {1, 2, 1, 8})}, {}, zero, zero};
  EXPECT_THAT(complaint_of([&] { move_there(Placement(memory_, device()), copy_pages, call); }),
              testing::Conditional(has_kernel(device()), testing::IsEmpty(),
                                   HasSubstr("no kernel to copy pages")));
}

TEST(MoveTokens, RefusesWhatWouldChangeATokenOrMoveItTwice) {
  Memory memory;
  const Tensor zero = memory.integers(std::array{0});
  Move call{{memory.output(fp8, {2, 2, 1, 8}), memory.output(f32, {2, 1, 1, 1})}, {}, zero, zero};
  EXPECT_THAT(error_from([&] { move_tokens(call); }), HasSubstr("a scale for each token"));
  call.v_cache = {slice(call.k_cache.data, 3, 0, 4)};
  EXPECT_THAT(error_from([&] { copy_pages(call); }), HasSubstr("k_cache overlaps v_cache"));
  call.destinations = memory.integers(std::array{0, 1});
  EXPECT_THAT(error_from([&] { copy_pages(call); }), HasSubstr("destinations has shape [2]"));
}

}  // namespace
}  // namespace foveal::verify
