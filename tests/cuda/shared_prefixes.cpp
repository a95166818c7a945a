// Sequences whose page tables begin alike: the groups that are found, and the results over them.
#include <gmock/gmock.h>

#include "conformance/spoil.hpp"
#include "conformance/suite.hpp"
#include "core/operands.hpp"
#include "core/validate.hpp"
#include "cuda/schedule/tile_stats.hpp"
#include "dispatch/planner.hpp"
#include "verify/random.hpp"

namespace foveal::verify {
namespace {

/// A step with its memory.
struct OwnStep {
  OwnStep(const Backend& backend, Device device, int batch)
      : memory(allocate(backend, Step::bytes(batch), device, context)),
        step({memory.get(), Step::bytes(batch)}) {
    context.step = &step;
  }

  Context context;
  Buffer memory;
  Step step;
};

class CudaPrefixes : public Routes {
 protected:
  /// Runs a variant that follows the lengths, which the cost model keeps for large batches.
  static Results run_balanced(const Sample& sample, const Placement& placed,
                              const Context& context) {
    const Problem p = validate(placed(sample.call));
    const std::vector<Variant> variants = route().variants(p, context);
    const auto balanced = std::ranges::find(variants, 0, &Variant::splits);
    if (balanced == variants.end()) throw std::logic_error("no variant follows the lengths");
    const Variant variant = *balanced;
    const Buffer workspace =
        allocate(backend(), route().workspace_bytes(p, variant, context), device(), context);
    route().launch(p, variant, workspace.get(), context);
    return placed.collect(sample.call);
  }

  /// Runs the sample with a new step. Then it changes the table, and runs it with the stale one.
  void check_sharing(const Case& c) {
    const Sample sample(c);
    if (!accepts(sample)) return;
    announce(describe(c));
    const Placement placed(sample.memory, device());
    const OwnStep own(backend(), device(), c.batch);
    Random random(c.seed);
    for (int round = 0; round < 3; ++round) {
      // At first all but a few share with one of three leaders. Later some take other pages.
      for (int follower = round == 0 ? 3 : 0; follower < c.batch; ++follower) {
        if (random.between(0, 9) >= (round == 0 ? 9 : 3)) continue;
        const int leader = random.between(0, round == 0 ? 2 : c.batch - 1);
        if (leader != follower)
          share_pages(sample, leader, follower, random.between(c.keys / 2, c.keys));
      }
      placed.refresh(*sample.call.page_table);
      expect_right(sample, run_balanced(sample, placed, own.context));
    }
  }
};

TEST_P(CudaPrefixes, GroupsAreFoundInAnyOrderAndAtTheirBestDepth) {
  const Sample sample({.batch = 9,
                       .keys = 2100,
                       .heads = 4,
                       .cache = Cache::paged,
                       .k_lengths = {2100, 2100, 2100, 2100, 2100, 2100, 700, 2100, 100}});
  ASSERT_TRUE(accepts(sample));
  // All but sequence 5 have a short system prompt, and two conversations go on from it.
  for (const int follower : {1, 2, 3, 4, 6, 7, 8}) share_pages(sample, 0, follower, 512);
  share_pages(sample, 0, 2, 1900);
  share_pages(sample, 0, 7, 1300);
  share_pages(sample, 1, 3, 1100);
  share_pages(sample, 1, 4, 1100);
  const Placement placed(sample.memory, device());
  const Problem p = validate(placed(sample.call));
  const cuda::TileShape shape{
      .slab_rows = 64, .slabs = 1, .block_keys = 128, .workers = 8, .can_share_prefixes = true};
  const OwnStep own(backend(), device(), p.batch);
  const Buffer workspace = allocate(backend(), schedule_bytes(p, shape, 0), device(), own.context);
  const cuda::Schedule schedule = begin_schedule(p, shape, 0, workspace.get(), own.context);
  ASSERT_TRUE(schedule.prefixes);

  std::vector<cuda::Membership> found(p.batch);
  backend().copy(found.data(), schedule.prefixes.memberships, std::span(found).size_bytes(),
                 device(), own.context);
  using testing::FieldsAre;
  const auto alone = FieldsAre(0, 0, 0);
  EXPECT_THAT(found, testing::ElementsAre(FieldsAre(1280, 0, 0), FieldsAre(1024, 1, 0),
                                          FieldsAre(1280, 0, 1), FieldsAre(1024, 1, 1),
                                          FieldsAre(1024, 1, 2), alone, alone,
                                          FieldsAre(1280, 0, 2), alone));
}

TEST_P(CudaPrefixes, GiveEachSequencesOwnResultEvenUnderAStaleStep) {
  for (int seed = 0; seed < scaled(16); ++seed) {
    Random random(seed);
    constexpr std::array kGroups{1, 4, 5, 8, 32};
    constexpr std::array kPages{1, 4, 16, 48, 256};
    constexpr std::array kSizes{64, 128, 72, 256};
    Case c{.seed = static_cast<uint64_t>(seed),
           .batch = random.between(4, seed % 8 == 0 ? 200 : 40),
           .keys = random.between(1100, 2000),
           .heads = kGroups[seed % kGroups.size()] * (1 + seed % 2),
           .kv_heads = 1 + seed % 2,
           .d = kSizes[seed % kSizes.size()],
           .dtype = seed % 3 == 0 ? DType::f16 : DType::bf16,
           .packed_q = seed % 4 != 1,
           .cache = Cache::paged,
           .page = kPages[random.between(0, kPages.size() - 1)],
           .causal = seed % 2 == 0,
           .sinks = seed % 5 == 0};
    for (int sequence = 0; sequence < c.batch; ++sequence) {
      c.k_lengths.push_back(random.between(sequence % 7 == 6 ? 0 : c.keys / 2, c.keys));
      if (c.packed_q) c.q_lengths.push_back(sequence % 11 == 10 ? 0 : 1);
    }
    c.max_q = c.packed_q;
    check_sharing(c);
    if (seed % 2 == 0) continue;
    c.k_dtype = c.v_dtype = DType::fp8;
    c.scales = seed % 3 == 0 ? Scales::token : Scales::head;
    check_sharing(c);
  }
}

TEST_P(CudaPrefixes, OfLatentCachesToo) {
  using enum DType;
  if (route().name == "cuda.sm90.decode") GTEST_SKIP() << "it takes no wide heads";
  for (const auto& [cache, heads, page] :
       {std::tuple{f16, 16, 64}, {bf16, 8, 1}, {bf16, 5, 16}, {fp8, 20, 4}, {fp8_ds_mla, 16, 64}}) {
    check_sharing({.seed = static_cast<uint64_t>(heads + page),
                   .batch = 11,
                   .keys = 1100,
                   .heads = heads,
                   .d = kDsMlaChannels,
                   .dv = kLatentChannels,
                   .dtype = cache == f16 ? f16 : bf16,
                   .k_dtype = cache,
                   .cache = Cache::paged,
                   .page = page,
                   .causal = true,
                   .sharing = Sharing::v_in_k});
  }
}

TEST_P(CudaPrefixes, ManySharersMakeSeveralGroups) {
  const Sample sample({.batch = 8, .keys = 600, .heads = 4, .cache = Cache::paged});
  ASSERT_TRUE(accepts(sample));
  for (const int follower : {1, 3, 4, 5, 6, 7}) share_pages(sample, 0, follower, 600);
  const Placement placed(sample.memory, device());
  const OwnStep own(backend(), device(), 8);
  cuda::Schedule schedule;
  schedule.tiling.slab_queries = schedule.prefixes.most_members = 3;
  schedule.tiling.block_keys = Divisor(32);
  ASSERT_TRUE(find_prefixes_once(validate(placed(sample.call)), schedule, own.context));

  std::vector<cuda::Membership> found(8);
  backend().copy(found.data(), schedule.prefixes.memberships, std::span(found).size_bytes(),
                 device(), own.context);
  using testing::FieldsAre;
  const auto alone = FieldsAre(0, 0, 0);
  EXPECT_THAT(found, testing::ElementsAre(FieldsAre(576, 0, 0), FieldsAre(576, 0, 1), alone,
                                          FieldsAre(576, 0, 2), FieldsAre(576, 1, 0),
                                          FieldsAre(576, 1, 1), FieldsAre(576, 1, 2), alone));
}

TEST_P(CudaPrefixes, MayBeLongerThanOneSum) {
  check_sharing({.batch = 6, .keys = 70000, .heads = 2, .cache = Cache::paged, .page = 64});
}

/// On the route that the planner picks, a member gets the bits that it gets as a batch of its own.
TEST_P(Backends, SharedPrefixesLeaveTheBitsOfABatchInvariantCall) {
  using enum DType;
  constexpr int kBatch = 12;
  if (device().kind != DeviceKind::cuda) GTEST_SKIP() << "only CUDA looks for them in a step";
  for (const auto& [d, cache] : {std::pair{128, bf16}, {128, fp8}, {kDsMlaChannels, bf16}}) {
    const Sample sample({.batch = kBatch,
                         .keys = 4500,
                         .heads = 8,
                         .d = d,
                         .dv = std::min(d, kLatentChannels),
                         .dtype = bf16,
                         .k_dtype = cache,
                         .cache = Cache::paged,
                         .causal = true,
                         .batch_invariant = true,
                         .sharing = d == 128 ? Sharing::separate : Sharing::v_in_k});
    for (int follower = 1; follower < kBatch; ++follower) share_pages(sample, 0, follower, 4096);
    const Placement placed(sample.memory, device());
    const OwnStep own(backend(), device(), kBatch);
    const Call call = placed(sample.call);
    attention(call, own.context);
    const Results together = placed.collect(sample.call);
    expect_right(sample, together);

    for (int index = 0; index < kBatch; ++index) {
      Call alone = call;
      for (Tensor* t : {&alone.q, &*alone.out, &*alone.lse, &*alone.page_table, &*alone.kv_lengths})
        *t = slice(*t, 0, index, 1);
      attention(alone);
    }
    EXPECT_TRUE(placed.collect(sample.call) == together) << describe(sample.spec);
  }
}

TEST_P(CudaPrefixes, MembersMayShrinkGrowOrLoseTheirToken) {
  const Sample sample({.batch = 6,
                       .queries = 3,
                       .keys = 1500,
                       .heads = 8,
                       .kv_heads = 2,
                       .packed_q = true,
                       .q_lengths = {1, 1, 1, 1, 1, 1},
                       .low_max_q = 1,
                       .cache = Cache::paged,
                       .causal = true});
  ASSERT_TRUE(accepts(sample));
  for (int follower = 1; follower < 6; ++follower) share_pages(sample, 0, follower, 1024);
  const Placement placed(sample.memory, device());
  const OwnStep own(backend(), device(), 6);
  expect_right(sample, run_balanced(sample, placed, own.context));

  constexpr std::array kLengths{300, 1500, 1000, 0, 1100, 1500};
  constexpr std::array kOffsets{0, 1, 4, 5, 5, 6, 6};
  fill(*sample.call.kv_lengths, [&](const Index& at) { return kLengths[at[0]]; });
  fill(*sample.call.q_offsets, [&](const Index& at) { return kOffsets[at[0]]; });
  for_each_input(sample.call, [&](std::string_view, const Tensor& t) { placed.refresh(t); });
  expect_right(sample, run_balanced(sample, placed, own.context));
}

/// Groups that were found before the garbage came, and groups that are found in it. The results
/// mean nothing. A sanitizer sees stray reads, and the guards see stray writes.
TEST_P(CudaPrefixes, GarbageInIndexArraysStaysInBounds) {
  using enum DType;
  constexpr int kBatch = 12;
  constexpr int kSharedKeys = 768;
  uint64_t seed = 0;
  for (const auto& [d, cache] : {std::pair{128, bf16}, {128, fp8}, {kDsMlaChannels, fp8_ds_mla}}) {
    for (const auto array : {&Call::page_table, &Call::kv_lengths, &Call::q_offsets}) {
      const Sample sample({.seed = ++seed,
                           .batch = kBatch,
                           .keys = 1100,
                           .heads = 4,
                           .d = d,
                           .dv = std::min(d, kLatentChannels),
                           .dtype = bf16,
                           .k_dtype = cache,
                           .packed_q = true,
                           .max_q = true,
                           .cache = Cache::paged,
                           .causal = true,
                           .sharing = d == 128 ? Sharing::separate : Sharing::v_in_k});
      if (!accepts(sample)) break;
      SCOPED_TRACE(describe(sample.spec));
      for (int follower = 1; follower < kBatch; ++follower)
        share_pages(sample, 0, follower, kSharedKeys);
      const Placement placed(sample.memory, device());
      const OwnStep stale(backend(), device(), kBatch);
      run_balanced(sample, placed, stale.context);

      Random random(seed);
      const Tensor& spoiled = *(sample.call.*array);
      fill(spoiled, [&](const Index& at) {
        return random.chance(0.3F) ? garbage_integer(random)
                                   : load<int32_t>(address_of(spoiled, at));
      });
      // Half of the sequences share their bad pages too.
      for (int follower = 1; follower < kBatch / 2; ++follower)
        share_pages(sample, 0, follower, kSharedKeys);
      placed.refresh(spoiled);
      const OwnStep fresh(backend(), device(), kBatch);
      for (const OwnStep* own : {&stale, &fresh}) {
        const Results results = run_balanced(sample, placed, own->context);
        EXPECT_FALSE(has_stray_writes(results.out, *sample.call.out));
        EXPECT_FALSE(has_stray_writes(results.lse, *sample.call.lse));
      }
      reported_fault();
    }
  }
}

std::vector<Target> sharing_routes() {
  std::vector<Target> targets = every_route();
  std::erase_if(targets, [](const Target& t) {
    return t.route->name != "cuda.sm90.decode" && t.route->name != "cuda.sm90.stream" &&
           t.route->name != "cuda.sm90.wide";
  });
  return targets;
}

GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(CudaPrefixes);
INSTANTIATE_TEST_SUITE_P(Conformance, CudaPrefixes, testing::ValuesIn(sharing_routes()),
                         target_name);

}  // namespace
}  // namespace foveal::verify
