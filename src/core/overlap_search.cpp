#include "core/overlap_search.hpp"

#include <algorithm>
#include <bit>

namespace foveal {
namespace {

/// A block has about four warps. Each takes one list at a time, and its lanes eight entries each.
constexpr int kWarpsPerBlock = 4;
constexpr int kEntriesPerWarp = 256;
/// Each block builds a table, so more of them than a GPU runs at once would only repeat work.
constexpr int kBlocksAtOnce = 512;

}  // namespace

OverlapGrid overlap_grid(int64_t writes, int lists, int entries) {
  if (writes == 0 || lists == 0 || entries == 0) return {};
  const auto count = static_cast<int>(std::min<int64_t>(writes, kMaxCount));
  const auto chunk_size = static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(std::min(count, OverlapGrid::kLargestChunk))));
  const int chunks = ceil_div(count, chunk_size);
  const int64_t warps = lists * ceil_div<int64_t>(entries, kEntriesPerWarp);
  const auto slices = static_cast<int>(
      std::min<int64_t>(ceil_div<int64_t>(warps, kWarpsPerBlock), ceil_div(kBlocksAtOnce, chunks)));
  return {chunk_size, slices, chunks * slices};
}

OverlapGrid overlap_grid(const AppendProblem& p) {
  if (p.capacity == 0) return {};
  const int64_t tokens = slot_count(p.k.from);
  if (p.slots) return overlap_grid(tokens, 1, p.listed_tokens());
  if (!p.page_table) return {};
  return overlap_grid(tokens, p.batch, ceil_div(p.capacity, p.k.to.token_count));
}

}  // namespace foveal
