// The end of a job: a team's warps leave their results in shared memory, and join them from there.
// The loops are rolled and visit only rows that exist, since a short call is bound by fetching its
// instructions.
#pragma once

#include "cuda/epilogue/epilogue.cuh"
#include "cuda/epilogue/partial.cuh"
#include "cuda/sm90/stream/walk.cuh"
#include "cuda/tma/async.cuh"

namespace foveal::cuda::sm90::stream {

/// One warp's rows over its own keys and channels.
template <class C>
class Results {
 public:
  static constexpr int kChannels = C::kShape.channels;

  FOVEAL_DEVICE explicit Results(std::byte* ring) : rows_(ring) {}

  /// `IsInterleaved` says that the output's columns are as `add_values` leaves those of fp8.
  template <bool IsInterleaved>
  FOVEAL_DEVICE void keep(const Fragment<kChannels>& output, const RowStats (&stats)[2]) const {
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      std::byte* own = at(row_in_warp(row), first_column() * (IsInterleaved ? 2 : 1));
      FOVEAL_UNROLL
      for (int n = 0; n < output.kPerRow; n += IsInterleaved ? 4 : 2) {
        if constexpr (IsInterleaved) {
          store(own + 16 * n,
                float4{output(row, n), output(row, n + 2), output(row, n + 1), output(row, n + 3)});
        } else {
          store(own + 16 * n, float2{output(row, n), output(row, n + 1)});
        }
      }
      if (first_column() == 0) store(at(row_in_warp(row), kChannels), stats[row]);
    }
  }

  /// Computes the rows again that a hidden NaN has spoiled. `job` has the warp's own keys.
  __device__ __noinline__ static void repair(const Arguments& args, Results results, Job job,
                                             int channel_part) {
    const Problem& p = args.problem;
    const int first_channel = channel_part * kChannels;
    if (first_channel >= p.dv) return;
    __syncwarp();
    Fragment<kChannels> output;
    output.for_each([&](int row, int n, float& x) {
      x = load<float>(results.at(row_in_warp(row), first_column() + column_step(n)));
    });
    RowStats stats[2] = {results.partial(row_in_warp(0), 0).stats,
                         results.partial(row_in_warp(1), 0).stats};
    const Tile tile{.sequence = job.sequence,
                    .window = first_window(p, job.sequence),
                    .kv_head = job.kv_head,
                    .keys = job.keys,
                    .first_member = job.first_member};
    Recomputation(p, args.schedule, tile,
                  {job.row(args, row_in_warp(0)), job.row(args, row_in_warp(1))}, first_channel,
                  min(p.dv - first_channel, kChannels), output.values)
        .run<false>(stats, p.dv > kChannels);
    __syncwarp();
    results.template keep<false>(output, stats);
  }

  FOVEAL_DEVICE Partial partial(int row, int channel) const {
    return {load<RowStats>(at(row, kChannels)), load<float4>(at(row, channel))};
  }

 private:
  FOVEAL_DEVICE std::byte* at(int row, int channel) const {
    return rows_ + row * C::kShape.result_pitch() + 4 * channel;
  }

  std::byte* rows_;
};

/// Writes four channels of a row that has seen all its keys.
template <class T>
FOVEAL_DEVICE void write_output(const Problem& p, const Job& job, const Row& row, int channel,
                                const Partial& whole) {
  const float4 sum = whole.sum;
  const Normalizer normalizer(p, row.head, whole.stats);
  const float factor = normalizer.factor;
  const Slot slot = query_slot(p, job.sequence, row.query);
  store(p.out.row(slot, row.head) + 2 * channel,
        pack_four<T>({sum.x * factor, sum.y * factor, sum.z * factor, sum.w * factor}));
  if (p.lse && channel == 0) store(p.lse.at(slot.outer, slot.token, row.head), normalizer.lse());
}

/// Writes four channels of a row, to the output or as a partial result.
template <class T>
FOVEAL_DEVICE void write(const Arguments& args, const Job& job, const Row& row, int channel,
                         const Partial& whole) {
  const Problem& p = args.problem;
  if (job.first_partial < 0) return write_output<T>(p, job, row, channel, whole);
  const Partials& partials = args.schedule.partials;
  const int64_t index = job.first_partial + (row.query * p.heads + row.head);
  *reinterpret_cast<float4*>(partials.outputs + index * partials.stride + channel) = whole.sum;
  if (channel == 0) partial_stats(partials, index) = whole.stats;
}

/// Every thread of a cluster calls this. After it, each sees what the others have stored.
FOVEAL_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

/// Split-KV in one launch. The blocks of a cluster have one team each, and deal out the pieces of
/// their tile's result. Each stores its split of a piece in the shared memory of the block that
/// joins it, where adjacent threads then find that piece's splits.
template <class C>
class Inbox {
 public:
  static_assert(sizeof(Partial) == kPartialBytes);

  FOVEAL_DEVICE Inbox(const Arguments& args, std::byte* memory)
      : args_(args),
        parts_(reinterpret_cast<Partial*>(memory)),
        row_bits_(__ffs(args.teams.channel_parts * C::kShape.channels / 4) - 1) {}

  FOVEAL_DEVICE void send(int row, int channel, const Partial& part) const {
    const int piece = (row << row_bits_) + channel / 4;
    const int owner = piece & (args_.cluster() - 1);
    Partial* place = parts_ + (piece - owner + rank_in_cluster());
    *static_cast<Partial*>(__cluster_map_shared_rank(place, owner)) = part;
  }

  FOVEAL_DEVICE void join(const Job& job) const {
    const int count = job.row_count(args_) << row_bits_;
    sync_cluster();
#pragma unroll 1
    for (int at = static_cast<int>(threadIdx.x); at - lane_index() < count; at += blockDim.x) {
      Partial whole = at < count ? parts_[at] : Partial{};
#pragma unroll 1
      for (int distance = 1; distance < args_.cluster(); distance *= 2)
        whole.join(whole.of_lane(kWholeWarp, distance));
      const int piece = at + rank_in_cluster();
      const int channel = 4 * (piece & ((1 << row_bits_) - 1));
      const Row row = job.row(args_, piece >> row_bits_);
      const bool is_first = (at & (args_.cluster() - 1)) == 0;
      if (is_first && at < count && row.exists && channel < args_.problem.dv)
        write_output<typename C::T>(args_.problem, job, row, channel, whole);
    }
  }

 private:
  const Arguments& args_;
  Partial* const parts_;
  /// The logarithm of a row's pieces.
  const int row_bits_;
};

/// Zeroes the rows of a packed batch that belong to no sequence.
FOVEAL_DEVICE void zero_padding(const Problem& p, int warp, int warps) {
  const int first = first_padding_token(p) * p.heads;
#pragma unroll 1
  for (int row = first + warp; row < p.q.token_count * p.heads; row += warps) {
    const auto [head, token] = take_digit(row, p.heads);
#pragma unroll 1
    for (int channel = lane_index() * 8; channel < p.dv; channel += kWarpSize * 8)
      store(p.out.row({0, token}, head) + 2 * channel, uint4{});
    if (p.lse) store(p.lse.at(0, token, head), -kInfinity);
  }
}

}  // namespace foveal::cuda::sm90::stream
