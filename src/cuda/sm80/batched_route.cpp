#include <algorithm>

#include "core/fail.hpp"
#include "cuda/runtime/alignment.hpp"
#include "cuda/runtime/faults.hpp"
#include "cuda/runtime/runtime.hpp"
#include "cuda/schedule/schedule.hpp"
#include "cuda/sm80/batched.hpp"
#include "cuda/sm80/routes.hpp"

namespace foveal::cuda::sm80 {
namespace {

constexpr int kWarpRows = 16;
constexpr int kWarpThreads = 32;
constexpr int kReservedSharedBytes = 1024;

/// How a problem lies on the device.
struct Placement {
  BatchedShape shape;
  int warps;
  int query_tiles;
  int items;
  int shared_bytes;
  int resident_blocks;

  explicit Placement(const Problem& p)
      : shape{p.max_keys <= kMostBatchedKeys / 2 ? kMostBatchedKeys / 2 : kMostBatchedKeys,
              static_cast<int>(bucket(std::max({p.d, p.dv, 32})))},
        warps(clamp(ceil_div(p.max_queries, kWarpRows), 1, kBatchedWarps)),
        query_tiles(std::max(ceil_div(p.max_queries, warps * kWarpRows), 1)),
        items(p.batch * p.heads * query_tiles),
        shared_bytes(kBatchedStages * (2 * shape.keys + warps * kWarpRows) * shape.row_bytes()) {
    const Gpu& device = gpu(p.device);
    const int by_memory =
        (device.shared_bytes + kReservedSharedBytes) / (shared_bytes + kReservedSharedBytes);
    resident_blocks =
        std::min(by_memory, shape.blocks() * kBatchedWarps / warps) * device.multiprocessors;
  }
};

Refusal declines(const Problem& p) {
  if (p.max_keys > kMostBatchedKeys)
    return fmt::format("it takes at most {} keys", kMostBatchedKeys);
  if (p.q.dtype == DType::f32) return "it needs f16 or bf16";
  if (std::max(p.d, p.dv) > kMostBatchedHeadSize || p.d % 8 != 0 || p.dv % 8 != 0) {
    return fmt::format("it needs head sizes in multiples of 8 up to {}, not {} and {}",
                       kMostBatchedHeadSize, p.d, p.dv);
  }
  for (const Rows* rows : {&p.q, &p.k, &p.v, &p.out}) {
    if (!has_whole_pieces(*rows)) return "it needs contiguous, 16-byte aligned rows";
  }
  return too_many_rows(p);
}

Bid bid(const Problem& p, const Context& /*context*/) {
  // Fitted on an H100. The instructions are a warp's for one item.
  constexpr double kStartSeconds = 2e-6;
  constexpr double kItemSeconds = 1e-6;
  constexpr double kInstructionRate = 4e9;
  if (Refusal reason = declines(p)) return {reason};
  const Placement placed(p);
  if (placed.resident_blocks == 0) return {"it needs more shared memory at this head size"};
  if (batched_kernel_for(p.q.dtype, placed.shape) == nullptr)
    return {"this build has only a sample of its kernels"};
  const Gpu& device = gpu(p.device);
  const auto [keys, channels] = placed.shape;
  const double bytes = 2.0 * (p.d + p.dv) * p.batch *
                       (1.0 * p.max_queries * p.heads + 1.0 * p.max_keys * p.kv_heads);
  const double instructions = 150 + 4.0 * keys + channels * (1 + keys / 32.0);
  const double computing =
      instructions * placed.items * placed.warps / (kInstructionRate * device.multiprocessors);
  const double waiting = ceil_div(placed.items, placed.resident_blocks) * kItemSeconds;
  return {.seconds = kStartSeconds + std::max({bytes / device.memory_rate, computing, waiting}),
          .variant = Variant{}};
}

void launch_batched(const Problem& p, Variant /*variant*/, std::byte* /*workspace*/,
                    const Context& context) {
  const DeviceScope scope(p.device);
  const Placement placed(p);
  const int sequence_items = p.heads * placed.query_tiles;
  const auto varies_along = [&](int axis) {
    return (p.bias.strides[axis] | p.mask.strides[axis] | p.block_mask.blocks.strides[axis]) != 0;
  };
  const BatchedArguments args{
      .problem = p,
      .query_tiles = Divisor(placed.query_tiles),
      .sequence_items = Divisor(sequence_items),
      .group = Divisor(p.group()),
      .items = placed.items,
      .terms_vary_by_sequence = varies_along(0) || p.is_ragged() || p.key_ranges,
      .terms_vary_by_head = varies_along(1) || p.alibi,
      .fault_flag = fault_flag(p.device)};
  // In whole sequences, each block keeps its head and its queries.
  int blocks = placed.resident_blocks;
  if (4 * sequence_items <= blocks) blocks -= blocks % sequence_items;
  launch(batched_kernel_for(p.q.dtype, placed.shape), &args,
         {std::min(blocks, placed.items), placed.warps * kWarpThreads, placed.shared_bytes},
         p.device, context);
}

}  // namespace

Route batched_route() {
  return {.name = "cuda.sm80.batched",
          .summary = "mma.sync, all keys at once: many sequences of up to 64 keys",
          .evidence = Evidence::hardware,
          .serves = (kMasksAndScores - Features{Feature::softcap}) | kBlockMask |
                    Features{Feature::kv_lengths},
          .wrappers = {kOutputPass},
          .unavailable = unavailable,
          .bid = bid,
          .variants = [](const Problem&, const Context&) { return std::vector{Variant{}}; },
          .workspace_bytes = [](const Problem&, Variant, const Context&) { return size_t{0}; },
          .launch = launch_batched};
}

}  // namespace foveal::cuda::sm80
