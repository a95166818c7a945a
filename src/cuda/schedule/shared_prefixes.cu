// Finds the groups of sequences that share a prefix, from the page table alone.
#include "cuda/runtime/runtime.hpp"
#include "cuda/schedule/tiles.cuh"

namespace foveal::cuda {
namespace {

/// A prefix that is shorter than this, or than this share of its sequence, saves less than its
/// partial results cost: L2 serves it while memory streams the other keys.
constexpr int kLeastPrefixKeys = 512;
constexpr float kLeastPrefixShare = 0.25F;

/// How many of the first `sequences` sequences satisfy `holds`.
template <class Predicate>
FOVEAL_DEVICE int count(int sequences, Predicate holds) {
  int found = 0;
  for (int other = 0; other < sequences; ++other) found += holds(other) ? 1 : 0;
  return found;
}

/// A node in the tree of prefixes: the page that holds the key before `depth`.
struct Node {
  int depth;
  int page;

  FOVEAL_DEVICE bool is(Node other) const { return depth == other.depth && page == other.page; }
};

/// Prefixes nest, as a system prompt does in several conversations, and a sequence joins one group.
/// It picks among depths that double, by how many of its keys the group's tiles would not read
/// again. All threads call this together.
FOVEAL_DEVICE Node best_node(const Problem& p, const Tiling& tiling, int keys, Node* nodes) {
  const int own = static_cast<int>(threadIdx.x);
  Node best{};
  int most_saved = 0;
  for (int64_t depth = kLeastPrefixKeys; depth <= p.max_keys; depth *= 2) {
    Node node{};
    if (depth <= keys) {
      node.depth = static_cast<int>(depth);
      node.page = p.page_table.integer(own, (node.depth - 1) / p.k.token_count);
    }
    nodes[own] = node;
    __syncthreads();
    const int sharers =
        node.depth == 0 ? 1 : count(p.batch, [&](int other) { return node.is(nodes[other]); });
    const int saved = node.depth - node.depth / min(sharers, tiling.slab_queries);
    if (saved > most_saved && depth >= kLeastPrefixShare * keys) {
      best = node;
      most_saved = saved;
    }
    if (__syncthreads_or(sharers > 1) == 0) break;
  }
  return best;
}

__global__ void __launch_bounds__(kMostSharingSequences)
    find_prefixes_kernel(const __grid_constant__ ScheduledProblem arguments) {
  const Problem& p = arguments.problem;
  const Tiling& tiling = arguments.schedule.tiling;
  const SharedPrefixes& prefixes = arguments.schedule.prefixes;
  __shared__ Node nodes[kMostSharingSequences];
  /// A group is named by its leader, the first of its members. -1 is no group.
  __shared__ int leaders[kMostSharingSequences];
  /// What a sequence could share. A leader's shrinks to what all its members have in common.
  __shared__ int keys[kMostSharingSequences];
  const int own = static_cast<int>(threadIdx.x);
  await_previous_kernel();

  keys[own] = own < p.batch ? shareable_keys(p, sequence_of(p, own)) : 0;
  const Node node = best_node(p, tiling, keys[own], nodes);
  nodes[own] = node;
  __syncthreads();
  int leader = node.depth == 0 ? -1 : 0;
  while (leader >= 0 && !node.is(nodes[leader])) ++leader;
  leaders[own] = leader;
  __syncthreads();

  for (int member = own / kWarpSize; member < p.batch; member += blockDim.x / kWarpSize) {
    const int first = leaders[member];
    if (first < 0 || first == member) continue;
    const int common = first_unshared_key(p, member, first, {0, keys[member]});
    if (lane_index() == 0) atomicMin(&keys[first], common);
  }
  __syncthreads();

  const int sharers =
      leader < 0 ? 0 : count(p.batch, [&](int other) { return leaders[other] == leader; });
  const int prefix = sharers < 2 ? 0 : keys[leader] - tiling.block_keys.remainder(keys[leader]);
  // Each run of `most_members` sharers is a group, which its first leads.
  const int earlier =
      leader < 0 ? 0 : count(own, [&](int other) { return leaders[other] == leader; });
  const int place = earlier % prefixes.most_members;
  const int members = min(sharers - (earlier - place), prefixes.most_members);
  const bool is_member = prefix >= kLeastPrefixKeys && members > 1;
  int first = own;
  for (int left = is_member ? place : 0; left > 0;) left -= leaders[--first] == leader ? 1 : 0;
  __syncthreads();
  leaders[own] = leader = is_member ? first : -1;
  const int groups = __syncthreads_count(is_member && leader == own);
  if (own == 0) *prefixes.group_count = groups;
  if (!is_member) {
    if (own < p.batch) prefixes.memberships[own] = {};
    return;
  }

  const int group = count(leader, [&](int other) { return leaders[other] == other; });
  const int first_member =
      count(p.batch, [&](int other) { return leaders[other] >= 0 && leaders[other] < leader; });
  prefixes.memberships[own] = {prefix, group, place};
  prefixes.members[first_member + place] = own;
  if (own == leader) prefixes.groups[group] = {first_member, members, prefix};
}

}  // namespace

void find_prefixes(const Problem& p, const Schedule& schedule, const Context& context) {
  launch(find_prefixes_kernel, {p, schedule}, {.threads = kMostSharingSequences}, p.device,
         context);
}

}  // namespace foveal::cuda
