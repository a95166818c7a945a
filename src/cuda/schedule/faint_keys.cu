// The pass that bounds q, k and v, for lists that leave out faint blocks. See block_lists.hpp.
#include "cuda/runtime/alignment.hpp"
#include "cuda/runtime/runtime.hpp"
#include "cuda/schedule/block_list.cuh"

namespace foveal::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kBlocksPerMultiprocessor = 4;

/// Whether any list differs from its twin without faint blocks.
FOVEAL_DEVICE bool has_faint_blocks(const BlockLists& lists) {
  bool differs = false;
  for (int list = static_cast<int>(threadIdx.x); list < lists.lists(); list += kThreads) {
    differs |= length_of(lists, list) != length_of(lists, lists.lists() + list);
  }
  return __syncthreads_or(differs ? 1 : 0) != 0;
}

/// The largest magnitude among this thread's share of 16-bit rows, as bits. NaN is largest of all.
/// A warp takes a token, whose heads are adjacent as a rule.
FOVEAL_DEVICE uint32_t largest_bits(const Rows& rows, int heads, int channels) {
  constexpr int kWarps = kThreads / kWarpSize;
  const int pieces = channels / 8;
  uint32_t pairs = 0;
  for (int token = static_cast<int>(blockIdx.x) * kWarps + warp_index();
       token < rows.outer_count * rows.token_count; token += static_cast<int>(gridDim.x) * kWarps) {
    const Slot slot{token / rows.token_count, token % rows.token_count};
#pragma unroll 4
    for (int n = lane_index(); n < heads * pieces; n += kWarpSize) {
      const auto [x, y, z, w] =
          load<uint4>(rows.row(slot, n / pieces) + n % pieces * sizeof(uint4));
      for (const uint32_t pair : {x, y, z, w}) pairs = __vmaxu2(pairs, pair & 0x7FFF7FFFU);
    }
  }
  return max(pairs >> 16, pairs & 0xFFFFU);
}

__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    bound_kernel(const __grid_constant__ ScheduledProblem args) {
  const Problem& p = args.problem;
  const BlockLists& lists = args.schedule.block_lists;
  await_previous_kernel();
  if (!has_faint_blocks(lists)) return;
  const auto raise = [](uint32_t& known, uint32_t bits) {
    bits = __reduce_max_sync(kWholeWarp, bits);
    if (lane_index() == 0 && bits > *static_cast<volatile uint32_t*>(&known))
      atomicMax(&known, bits);
  };
  raise(lists.magnitudes->q, largest_bits(p.q, p.heads, p.d));
  raise(lists.magnitudes->k, largest_bits(p.k, p.kv_heads, p.d));
  raise(lists.magnitudes->v, largest_bits(p.v, p.kv_heads, p.dv));
}

}  // namespace

bool has_use_for_faint_lists(const Problem& p) {
  const bool has_window = p.before != kUnbounded || p.after != kUnbounded;
  // Sequences and queries that share a list have to see the same keys of it.
  if (p.mask || p.block_mask || p.tree_mask || p.alibi || p.qkv_bias.key_dots || p.is_ragged() ||
      p.key_ranges || (has_window && p.bias.strides[2] == 0)) {
    return false;
  }
  const auto is_plain = [&](const Rows& rows, int channels) {
    return rows.dtype == p.q.dtype && channels % 8 == 0 && has_whole_pieces(rows) &&
           int64_t{rows.outer_count} * rows.token_count <= kMaxCount;
  };
  return stride_bytes(p.q.dtype) == 2 && is_plain(p.q, p.d) && is_plain(p.k, p.d) &&
         is_plain(p.v, p.dv);
}

void bound_operands(const Problem& p, const Schedule& schedule, const Context& context) {
  launch(bound_kernel, {p, schedule},
         {kBlocksPerMultiprocessor * gpu(p.device).multiprocessors, kThreads}, p.device, context);
}

}  // namespace foveal::cuda
