// Joins the partial results of split keys, in key order, and zeroes the padding of a packed batch.
#include <algorithm>

#include "cuda/epilogue.cuh"
#include "cuda/runtime.hpp"

namespace foveal::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kChannelsPerThread = 4;
/// Splits whose loads are in flight together.
constexpr int kBurst = 16;

/// A thread's part of an output row.
struct Piece {
  int query;
  int head;
  int channel;
};

__host__ __device__ int pieces_per_row(const Problem& p) {
  return ceil_div(p.dv, kChannelsPerThread);
}

/// Shares the pieces of `queries` queries among `blocks` thread blocks.
template <class Visit>
FOVEAL_DEVICE void for_each_piece(const Problem& p, int queries, int block, int blocks,
                                  Visit visit) {
  const int pieces = pieces_per_row(p);
  const int rows_per_block = max(kThreads / pieces, 1);
  const int row_in_block = static_cast<int>(threadIdx.x) / pieces;
  if (row_in_block >= rows_per_block) return;
  for (int row = block * rows_per_block + row_in_block; row < queries * p.heads;
       row += blocks * rows_per_block) {
    for (int piece = static_cast<int>(threadIdx.x) % pieces; piece < pieces; piece += kThreads) {
      visit(Piece{row / p.heads, row % p.heads, piece * kChannelsPerThread});
    }
  }
}

FOVEAL_DEVICE void write(const Problem& p, Slot slot, Piece piece, float4 output, float lse) {
  const float values[] = {output.x, output.y, output.z, output.w};
  std::byte* row = p.out.row(slot, piece.head);
  FOVEAL_UNROLL
  for (int i = 0; i < kChannelsPerThread; ++i) {
    const int channel = piece.channel + i;
    if (channel < p.dv) store_number(row + channel * p.out.channel_stride, p.out.dtype, values[i]);
  }
  if (p.lse && piece.channel == 0) store(p.lse.at(slot.outer, slot.token, piece.head), lse);
}

FOVEAL_DEVICE void combine(const Problem& p, const Partials& partials, const Sequence& s,
                           Split split, Piece piece) {
  const int64_t first = split.first_partial + int64_t{piece.query} * p.heads + piece.head;
  Weight weight;
  float4 sum{};
  for (int done = 0; done < split.count; done += kBurst) {
    Weight weights[kBurst];
    float4 parts[kBurst];
    FOVEAL_UNROLL
    for (int n = 0; n < kBurst; ++n) {
      // An empty part changes no bit, and with no branch the joins overlap.
      parts[n] = {};
      const int64_t index = first + int64_t{done + n} * (s.queries * p.heads);
      const float* channels = partials.outputs + index * partials.stride + piece.channel;
      if (done + n < split.count) weights[n] = partial_weight(partials, index);
      if (done + n < split.count) parts[n] = *reinterpret_cast<const float4*>(channels);
    }
    FOVEAL_UNROLL
    for (int n = 0; n < kBurst; ++n) {
      const Join join(weight, weights[n]);
      weight = join.weight;
      sum = {join(sum.x, parts[n].x), join(sum.y, parts[n].y), join(sum.z, parts[n].z),
             join(sum.w, parts[n].w)};
    }
  }
  const Normalizer normalizer(p, piece.head, weight);
  const float factor = normalizer.factor;
  write(p, query_slot(p, s, piece.query), piece,
        {sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor}, normalizer.lse);
}

struct Arguments : ScheduledProblem {
  int blocks_per_sequence;
};

__global__ void __launch_bounds__(kThreads)
    combine_kernel(const __grid_constant__ Arguments arguments) {
  const Problem& p = arguments.problem;
  const int team = arguments.blocks_per_sequence;
  const int block = static_cast<int>(blockIdx.x);
  const int blocks = static_cast<int>(gridDim.x);
  await_previous_kernel();
  for (int index = block / team; index < p.batch; index += blocks / team) {
    const Split split = split_of(p, arguments.schedule, index);
    const Sequence s = sequence_of(p, index);
    if (split.count == 1) continue;
    for_each_piece(p, s.queries, block % team, team,
                   [&](Piece piece) { combine(p, arguments.schedule.partials, s, split, piece); });
  }
  const int padding = first_padding_token(p);
  for_each_piece(p, p.q.token_count - padding, block, blocks, [&](Piece piece) {
    write(p, {0, padding + piece.query}, piece, {}, -kInfinity);
  });
}

}  // namespace

void finish_schedule(const Problem& p, const Schedule& schedule, const Context& context) {
  if (schedule.splits == 1 && !p.q_offsets) return;
  const int most_blocks = 8 * gpu(p.device).multiprocessors;
  const int sequences = clamp(p.batch, 1, most_blocks);
  const int rows_per_block = std::max(kThreads / pieces_per_row(p), 1);
  const int team =
      clamp(ceil_div(p.max_queries * p.heads, rows_per_block), 1, most_blocks / sequences);
  launch(combine_kernel, {{p, schedule}, team}, {sequences * team, kThreads}, p.device, context);
}

}  // namespace foveal::cuda
