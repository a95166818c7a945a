// The second half of split-KV (flash decoding): joins the partial results of split keys. It also
// zeroes the padding of a packed batch.
#include <algorithm>

#include "cuda/epilogue/epilogue.cuh"
#include "cuda/epilogue/partial.cuh"
#include "cuda/ptx/encoders.cuh"
#include "cuda/runtime/runtime.hpp"

namespace foveal::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kResidentBlocks = 8;
constexpr int kChannelsPerThread = 4;
/// Splits whose loads are in flight together.
constexpr int kBurst = 4;
constexpr int kMaxLanes = 16;
/// A guess at the longest sequence's splits, where the device decides on them.
constexpr int kTypicalSplits = 32;

/// Some channels of an output row.
struct Piece {
  int query;
  int head;
  int channel;
};

struct Arguments : ScheduledProblem {
  /// The grid takes this many sequences at a time.
  int sequences;
  Divisor blocks_per_sequence;

  /// Adjacent lanes that share out a piece's splits: a power of two. One joins them in key order.
  int lanes;
  Divisor pieces_per_row;
  Divisor heads;
};

/// Shares the pieces of `queries` queries among `blocks` thread blocks.
template <class Visit>
FOVEAL_DEVICE void for_each_piece(const Arguments& args, int queries, int block, int blocks,
                                  Visit visit) {
  const int pieces = args.pieces_per_row.value();
  const int shift = __ffs(args.lanes) - 1;
  const int step = blocks * kThreads >> shift;
  const int rows_per_step = args.pieces_per_row.quotient(step);
  const int first = (block * kThreads + static_cast<int>(threadIdx.x)) >> shift;
  int row = args.pieces_per_row.quotient(first);
  for (int piece = first - row * pieces; row < queries * args.heads.value();) {
    visit(Piece{args.heads.quotient(row), args.heads.remainder(row), piece * kChannelsPerThread});
    piece += step - rows_per_step * pieces;
    row += rows_per_step + (piece >= pieces ? 1 : 0);
    piece -= piece >= pieces ? pieces : 0;
  }
}

/// The whole warp calls this, on adjacent pieces of one row.
template <class Block>
FOVEAL_DEVICE void write_quantized(const Rows& out, Slot slot, Piece piece,
                                   const float (&values)[kChannelsPerThread]) {
  float largest = 0;
  for (const float x : values) largest = Block::larger(largest, x);
  const Block block(largest_across<Block, Block::kChannels / kChannelsPerThread>(largest),
                    out.divisor());
  store(out.row(slot, piece.head) + piece.channel * Block::kBits / 8, block.encode(values));
  if (piece.channel % Block::kChannels != 0) return;
  store(out.scale_at(slot, piece.head, piece.channel / Block::kChannels), block.scale);
}

/// Where a piece goes, if one store of 16-bit numbers can write it.
FOVEAL_DEVICE std::byte* packed_place(const Problem& p, Slot slot, Piece piece) {
  std::byte* to = p.out.row(slot, piece.head) + piece.channel * 2;
  const bool fits = (p.out.dtype == DType::f16 || p.out.dtype == DType::bf16) &&
                    p.out.channel_stride == 2 && piece.channel + kChannelsPerThread <= p.dv &&
                    reinterpret_cast<uintptr_t>(to) % sizeof(uint2) == 0;
  return fits ? to : nullptr;
}

FOVEAL_DEVICE void write(const Problem& p, Slot slot, Piece piece, float4 output, float lse,
                         std::byte* packed = nullptr) {
  const float values[] = {output.x, output.y, output.z, output.w};
  if (p.lse && piece.channel == 0) store(p.lse.at(slot.outer, slot.token, piece.head), lse);
  if (packed != nullptr) {
    const bool is_f16 = p.out.dtype == DType::f16;
    return store(packed, is_f16 ? pack_four<Half>(output) : pack_four<BFloat>(output));
  }
  if (p.out.dtype == DType::fp8) return write_quantized<Fp8Block>(p.out, slot, piece, values);
  if (p.out.dtype == DType::nvfp4) return write_quantized<Nvfp4Block>(p.out, slot, piece, values);
  std::byte* row = p.out.row(slot, piece.head);
  FOVEAL_UNROLL
  for (int i = 0; i < kChannelsPerThread; ++i) {
    const int channel = piece.channel + i;
    if (channel < p.dv) store_number(row + channel * p.out.channel_stride, p.out.dtype, values[i]);
  }
}

/// A lane's share of the parts of one piece.
class Parts {
 public:
  /// `parts` parts of `rows` rows each, with the piece's row at `first` in the first of them.
  FOVEAL_DEVICE Parts(const Arguments& args, int64_t first, int rows, int parts, int channel) {
    const Partials& partials = args.schedule.partials;
    const int lane = lane_index() & (args.lanes - 1);
    first += int64_t{lane} * rows;
    count_ = (parts - lane + args.lanes - 1) >> (__ffs(args.lanes) - 1);
    step_ = args.lanes * rows;
    stride_ = partials.stride;

    stats_ = &partial_stats(partials, first);
    channels_ = partials.outputs + first * partials.stride + channel;
  }

  FOVEAL_DEVICE void join_into(Partial& whole) {
    for (int left = count_; left > 0; left -= kBurst) {
      Partial parts[kBurst];
      FOVEAL_UNROLL
      for (int n = 0; n < kBurst; ++n, stats_ += step_, channels_ += int64_t{step_} * stride_) {
        if (n < left) parts[n] = {*stats_, *reinterpret_cast<const float4*>(channels_)};
      }
      FOVEAL_UNROLL
      for (int n = 0; n < kBurst && n < left; ++n) whole.join(parts[n]);
    }
  }

 private:
  int count_;
  int step_;
  int stride_;
  const RowStats* stats_;
  const float* channels_;
};

/// A member's parts over its prefix: its group's, or its own last one if it has left the group.
FOVEAL_DEVICE Parts prefix_parts(const Arguments& args, const Sequence& s, const Allotment& own,
                                 Piece piece) {
  const Problem& p = args.problem;
  const SharedPrefixes& prefixes = args.schedule.prefixes;
  const Membership membership = prefixes.memberships[s.index];
  const Allotment group = allotment_of(p, args.schedule, p.batch + membership.group);
  await_previous_kernel();
  if (prefixes.has_left != nullptr && prefixes.has_left[s.index]) {
    return {args, own.first_partial + own.splits * p.heads + piece.head, p.heads, 1, piece.channel};
  }
  return {args, group.first_partial + membership.place * p.heads + piece.head,
          group.queries * p.heads, group.splits, piece.channel};
}

FOVEAL_DEVICE void combine(const Arguments& args, const Sequence& s, const Allotment& allotment,
                           bool is_member, Piece piece) {
  const Problem& p = args.problem;
  const int lane = lane_index() & (args.lanes - 1);
  Parts own(args, allotment.first_partial + (piece.query * p.heads + piece.head),
            s.queries * p.heads, allotment.splits, piece.channel);
  const Slot slot = query_slot(p, s, piece.query);
  std::byte* packed = packed_place(p, slot, piece);

  Partial whole;
  if (is_member) prefix_parts(args, s, allotment, piece).join_into(whole);
  // Nothing overlaps what follows, so its time is its count of instructions.
  await_previous_kernel();
  own.join_into(whole);
  const uint32_t peers = ((1U << args.lanes) - 1) << (lane_index() - lane);
  for (int distance = 1; distance < args.lanes; distance *= 2)
    whole.join(whole.of_lane(peers, distance));
  if (lane != 0) return;

  const Normalizer normalizer(p, piece.head, whole.stats);
  const float factor = normalizer.factor;
  const float4 sum = whole.sum;
  float4 output{sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor};
  if (p.out_rotation.pairs > 0) {
    const Angles angles(p, slot, piece.channel);
    angles.unrotate(0, output.x, output.y);
    angles.unrotate(1, output.z, output.w);
  }
  write(p, slot, piece, output, normalizer.lse(), packed);
}

template <bool SharesPrefixes>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    combine_kernel(const __grid_constant__ Arguments args) {
  const Problem& p = args.problem;
  const Divisor& blocks_each = args.blocks_per_sequence;
  const int block = static_cast<int>(blockIdx.x);
  const int blocks = static_cast<int>(gridDim.x);
  // The attention kernel admits this one only after its own wait, so the index arrays and the
  // metadata are final. A thread can find its first piece while that kernel still runs.
  admit_next_kernel();
  if (args.schedule.even_shares.is_used) await_previous_kernel();
  const int first_split = args.schedule.whole_sequences;
  for (int index = first_split + blocks_each.quotient(block); index < p.batch;
       index += args.sequences) {
    const Sequence s = sequence_of(p, index);
    const Allotment allotment = allotment_of(p, args.schedule, index);
    const bool is_member = SharesPrefixes && args.schedule.prefixes.memberships[index].keys > 0;
    if (splits_of(p, args.schedule.tiling, s, allotment) <= (is_member ? 0 : 1)) continue;
    for_each_piece(args, s.queries, blocks_each.remainder(block), blocks_each.value(),
                   [&](Piece piece) { combine(args, s, allotment, is_member, piece); });
  }
  if (p.q_offsets) {
    const int padding = first_padding_token(p);
    for_each_piece(args, p.q.token_count - padding, block, blocks, [&](Piece piece) {
      write(p, {0, padding + piece.query}, piece, {}, -kInfinity);
    });
  }
  // Also with nothing to join, or the stream's next kernel would not wait for the attention.
  if (block == 0) await_previous_kernel();
}

}  // namespace

void finish_schedule(const Problem& p, const Schedule& schedule, const Context& context) {
  if (schedule.splits == 1 && !p.q_offsets) return;
  const int most_blocks = kResidentBlocks * gpu(p.device).multiprocessors;
  const int sequences = clamp(p.batch - schedule.whole_sequences, 1, most_blocks);
  const int pieces_per_row = ceil_div(p.dv, kChannelsPerThread);
  const int64_t pieces = int64_t{planned_queries(p)} * p.heads * pieces_per_row;
  // More lanes shorten the chain of joins, as long as the device has threads to spare.
  const int splits = schedule.splits == 0 ? kTypicalSplits : schedule.splits;
  int lanes = 1;
  while (!p.batch_invariant && !is_quantized(p.out.dtype) && lanes < kMaxLanes &&
         lanes * kBurst < splits &&
         2 * lanes * pieces <= int64_t{most_blocks / sequences} * kThreads) {
    lanes *= 2;
  }
  const auto blocks_each = static_cast<int>(
      clamp<int64_t>(ceil_div<int64_t>(pieces * lanes, kThreads), 1, most_blocks / sequences));
  launch(schedule.prefixes ? combine_kernel<true> : combine_kernel<false>,
         {{p, schedule},
          sequences,
          Divisor(blocks_each),
          lanes,
          Divisor(pieces_per_row),
          Divisor(p.heads)},
         {sequences * blocks_each, kThreads}, p.device, context);
}

}  // namespace foveal::cuda
