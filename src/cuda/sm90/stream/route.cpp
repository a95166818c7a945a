#include "cuda/runtime/faults.hpp"
#include "cuda/runtime/runtime.hpp"
#include "cuda/schedule/tile_stats.hpp"
#include "cuda/sm90/routes.hpp"
#include "cuda/sm90/stream/plan.hpp"

namespace foveal::cuda::sm90 {
namespace stream {
namespace {

/// Packed sequences have at least one query each as a rule, which bounds the longest of them. One
/// that is longer all the same is served as after a low `max_q`.
Problem as_planned(Problem p) {
  if (p.q_offsets) p.expected_queries = clamp(p.q.token_count - p.batch + 1, 1, p.expected_queries);
  return p;
}

Bid bid(const Problem& source, const Context& /*context*/) {
  const Problem p = as_planned(source);
  if (Refusal reason = beyond_limits(p)) return {reason};
  if (find_kernel(shape_of(p), p.q.dtype) == nullptr)
    return {"this build has only a sample of its kernels"};
  return best_bid(p);
}

size_t workspace_bytes(const Problem& p, Variant variant, const Context& /*context*/) {
  Arena arena;
  lay_out(as_planned(p), variant, arena);
  return arena.used();
}

void launch(const Problem& source, Variant variant, std::byte* workspace, const Context& context) {
  constexpr int kWarpThreads = 32;
  const Problem p = as_planned(source);
  const DeviceScope scope(p.device);
  Arena arena(workspace);
  Arguments args = lay_out(p, variant, arena);
  args.schedule.fault_flag = fault_flag(p.device);
  if (context.step != nullptr && variant.splits == 0 && can_share_prefixes(p)) {
    // The groups must not be read while they are being written.
    if (find_prefixes_once(p, args.schedule, context)) args.prefetches = false;
  }
  const Teams& teams = args.teams;
  // Where there is room, a block without work checks the lengths meanwhile.
  int blocks = ceil_div(args.schedule.workers, teams.per_block);
  if (blocks == 0 ||
      (p.is_ragged() && args.cluster() == 1 && blocks < gpu(p.device).multiprocessors))
    ++blocks;
  const void* kernel = find_kernel(shape_of(p), p.q.dtype);
  cuda::launch(kernel, &args,
               {blocks * args.cluster(), teams.block_warps() * kWarpThreads,
                shared_bytes(p, variant), args.cluster() > 1 ? args.cluster() : 0},
               p.device, context);
  if (variant.splits != args.cluster()) finish_schedule(p, args.schedule, context);
}

}  // namespace
}  // namespace stream

Route stream_route() {
  return {.name = "cuda.sm90.stream",
          .summary = "cp.async and mma.sync, 16 rows a tile: decoding over fp8, and short calls",
          .evidence = Evidence::hardware,
          .serves = kRaggedBatches | kTreeMask | kDsMlaCache |
                    Features{Feature::window, Feature::q_start, Feature::softcap, Feature::sinks,
                             Feature::fp8_cache, Feature::indices},
          .wrappers = {kOutputPass},
          .unavailable = unavailable,
          .bid = stream::bid,
          .variants = [](const Problem& p,
                         const Context&) { return stream::variants(stream::as_planned(p)); },
          .workspace_bytes = stream::workspace_bytes,
          .launch = stream::launch};
}

}  // namespace foveal::cuda::sm90
