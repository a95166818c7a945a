// Sequences on the host whose page tables begin alike: the groups, and the results over them.
#include "dispatch/host_prefixes.hpp"

#include <gmock/gmock.h>

#include "conformance/spoil.hpp"
#include "conformance/sweep.hpp"
#include "core/validate.hpp"

namespace foveal::verify {
namespace {

using enum DType;
using testing::ElementsAre;
using testing::FieldsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

Case conversations() {
  return {.batch = 8,
          .keys = 1500,
          .heads = 2,
          .d = 16,
          .cache = Cache::paged,
          .k_lengths = {1500, 1500, 1500, 1500, 1500, 1500, 700, 100}};
}

TEST(HostPrefixes, AreFoundAtTheDepthThatSavesMost) {
  const Sample sample(conversations());
  const auto found = [&] { return find_host_prefixes(validate(sample.call)); };
  EXPECT_THAT(found(), IsEmpty());

  for (const int follower : {1, 2, 3, 4, 6, 7}) share_pages(sample, 0, follower, 512);
  EXPECT_THAT(found(), ElementsAre(FieldsAre(512, UnorderedElementsAre(0, 1, 2, 3, 4, 6))));

  share_pages(sample, 0, 2, 1400);
  for (const int follower : {3, 4}) share_pages(sample, 1, follower, 1100);
  EXPECT_THAT(found(), UnorderedElementsAre(FieldsAre(1392, UnorderedElementsAre(0, 2)),
                                            FieldsAre(1088, UnorderedElementsAre(1, 3, 4))));
}

TEST(HostPrefixes, OfLargeHeadGroupsNeedMoreMembers) {
  Case c = conversations();
  c.heads = 6;
  const Sample sample(c);
  for (int follower = 1; follower < 5; ++follower) share_pages(sample, 0, follower, 1400);
  EXPECT_THAT(find_host_prefixes(validate(sample.call)), IsEmpty());
  share_pages(sample, 0, 5, 1400);
  EXPECT_THAT(find_host_prefixes(validate(sample.call)), testing::SizeIs(1));
}

TEST(HostPrefixes, LeaveBatchInvariantCallsAlone) {
  Sample sample(conversations());
  for (int follower = 1; follower < 6; ++follower) share_pages(sample, 0, follower, 1400);
  sample.call.batch_invariant = true;
  EXPECT_THAT(find_host_prefixes(validate(sample.call)), IsEmpty());
}

TEST(HostPrefixes, GiveEachSequencesOwnResult) {
  Sweep sweep(176);
  Random& random = sweep.random;
  for (int n = 0; n < scaled(16); ++n) {
    Case& c = sweep.add({.batch = random.pick({8, 11, 20}),
                         .keys = 700,
                         .heads = random.pick({2, 6}),
                         .kv_heads = random.pick({1, 2}),
                         .d = random.pick({32, 64}),
                         .k_dtype = random.pick({f16, f16, fp8, q8_0}),
                         .scales = Scales::token,
                         .packed_q = random.chance(0.5F),
                         .cache = Cache::paged,
                         .page = random.pick({1, 16, 48})});
    c.k_lengths = sweep.lengths(c.batch, 600, 700);
    c.k_lengths.back() = random.pick({0, 300});
    if (c.packed_q) c.q_lengths.assign(c.batch, 1);
    if (c.packed_q) c.q_lengths[2] = 0;
    c.padding = c.packed_q ? n % 3 : 0;
    if (n % 4 == 1) c.q_start = 500;
    if (n % 5 == 2) c.softcap = 5;
    c.sinks = random.chance(0.5F);
    c.lse = random.chance(0.5F);
    c.q_layout = c.out_layout = random.pick({Layout::contiguous, Layout::spread});
    const Sample sample(c);
    for (int follower = 1; follower < c.batch; ++follower) share_pages(sample, 0, follower, 480);
    if (n % 2 == 0) share_pages(sample, 3, 4, 700);
    ASSERT_FALSE(find_host_prefixes(validate(sample.call)).empty()) << describe(c);

    const Placement placed(sample.memory, {});
    attention(placed(sample.call));
    EXPECT_EQ(Judge(sample.call)(placed.collect(sample.call)).failure, "") << describe(c);
  }
}

}  // namespace
}  // namespace foveal::verify
