// One warp's part in a job.
#pragma once

#include "cuda/sm90/stream/products.cuh"
#include "cuda/sm90/stream/results.cuh"

namespace foveal::cuda::sm90::stream {

template <class Element, int Index>
struct Config {
  using T = Element;
  static constexpr Shape kShape = kShapes[Index];
  static constexpr int kKeys = kShape.block_keys();
  /// What the values are multiplied as. Codes without a scale are exact in f16.
  using Prob = std::conditional_t<kShape.format == Format::fp8, Half, T>;
};

template <class C>
class Attention {
 public:
  FOVEAL_DEVICE Attention(const Arguments& args, const Role& role, std::byte* memory)
      : args_(args), p_(args.problem), teams_(args.teams), role_(role), memory_(memory) {}

  /// Asks for what `run` would load first.
  FOVEAL_DEVICE void prefetch(const Job& job) const {
    Loader<C> loader(args_, job, own_keys(job.keys), role_.channel_part);
#pragma unroll 1
    for (int stage = 0; stage < teams_.stages; ++stage) loader.prefetch();
  }

  /// Sums the keys in chunks, because tensor cores round toward zero.
  FOVEAL_DEVICE void run(const Job& job) {
    const int chunk_keys = args_.schedule.tiling.chunk_keys.value() * teams_.key_parts;
    // In local memory, which a job of one chunk never touches.
    alignas(Partial) std::byte carried[kRows * kPiecesPerRow / kWarpSize * sizeof(Partial)];
    int first_key = job.keys.lo;
    do {
      const bool continues = first_key != job.keys.lo;
      const KeyRange chunk{first_key, min(first_key + chunk_keys, job.keys.hi)};
      first_key = chunk.hi;
      attend(job, own_keys(chunk));
      sync_team();
      join(job, reinterpret_cast<Partial*>(carried), continues, first_key < job.keys.hi);
      sync_team();
    } while (first_key < job.keys.hi);
    if (joins_in_cluster(job)) inbox().join(job);
  }

 private:
  static constexpr Shape kShape = C::kShape;
  static constexpr int kKeys = C::kKeys;
  static constexpr int kPiecesPerRow = kShape.channels / 4;
  static constexpr int kFirstTeamBarrier = 1;
  static constexpr int kFirstExchangeBarrier = kFirstTeamBarrier + kMostWarps / 2;

  FOVEAL_DEVICE KeyRange own_keys(KeyRange keys) const {
    const int blocks = args_.schedule.tiling.blocks(keys);
    const auto start = [&](int part) {
      return keys.lo + (blocks * part >> (__ffs(teams_.key_parts) - 1)) * kKeys;
    };
    return {start(role_.key_part), min(start(role_.key_part + 1), keys.hi)};
  }

  FOVEAL_DEVICE std::byte* ring_of(int warp) const {
    return memory_ + warp * Shape{kShape}.ring_bytes(teams_.stages);
  }

  FOVEAL_DEVICE bool joins_in_cluster(const Job& job) const {
    return args_.cluster_bits > 0 && job.first_partial >= 0;
  }
  FOVEAL_DEVICE Inbox<C> inbox() const {
    const int exchange_bytes = teams_.channel_parts > 1 ? kShape.exchange_bytes() : 0;
    return {args_, ring_of(teams_.block_warps()) + teams_.block_warps() * exchange_bytes};
  }

  FOVEAL_DEVICE static void sync_warps(int barrier, int warps) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(warps * kWarpSize) : "memory");
  }
  FOVEAL_DEVICE void sync_team() const {
    if (teams_.warps_each() == 1) return __syncwarp();
    sync_warps(kFirstTeamBarrier + role_.team, teams_.warps_each());
  }

  FOVEAL_DEVICE void await_oldest_block() const {
    if (teams_.stages == 2) await_copies<1>();
    await_copies<2>();
    __syncwarp();
  }

  /// Leaves the warp's `Results` in its ring.
  FOVEAL_DEVICE void attend(const Job& job, KeyRange keys) {
    const Sequence& s = job.sequence;
    std::byte* const ring = ring_of(role_.warp);
    Loader<C> loader(args_, job, keys, role_.channel_part);
    const Row rows[2] = {job.row(args_, row_in_warp(0)), job.row(args_, row_in_warp(1))};
    Queries<C> queries(args_, job, rows, role_.channel_part);
    constexpr bool kHasHeadScales = kShape.format == Format::fp8;
    const float key_scale = kHasHeadScales ? cache_scale(p_, p_.k, s, job.kv_head) : 1;
#pragma unroll 1
    for (int stage = 0; stage < teams_.stages; ++stage)
      loader.load(ring + stage * kShape.stage_bytes());
    if constexpr (kShape.is_fp8()) queries.recast(key_scale);

    KeyRange visible[2];
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      const KeyRange window = p_.indices ? keys : window_of(p_, s, rows[row].query);
      visible[row] = {window.lo, min(window.hi, keys.hi)};
    }
    OnlineSoftmax softmax(args_.general_scores ? 1 : p_.scale, kProbRange<typename C::Prob>);
    Fragment<kShape.channels> output{};
    int stage = 0;
    for (int first_key = keys.lo; first_key < keys.hi; first_key += kKeys) {
      std::byte* const block = ring + stage * kShape.stage_bytes();
      stage = stage + 1 == teams_.stages ? 0 : stage + 1;
      await_oldest_block();
      Fragment<kKeys> scores = queries.dots(block);  // S = Q K^T
      if (kShape.channels == kPartChannels && teams_.channel_parts > 1) add_other_channels(scores);
      if (args_.general_scores) [[unlikely]] {
        const Row again[2] = {job.row(args_, row_in_warp(0)), job.row(args_, row_in_warp(1))};
        scale_and_cap<typename C::T>(scores, p_);
        if (p_.tree_mask && first_key + kKeys > s.q_start)
          hide_other_branches(scores, p_, s, again, first_key);
      }
      hide_outside(scores, visible, first_key);
      if (kShape.is_latent && p_.indices)
        hide_unlisted(scores, load<uint32_t>(block + kShape.listed_offset()));

      Operand<typename C::Prob, kKeys> probs;
      softmax.update(scores, probs, output);  // P = exp(S - m)
      add_values<C>(output, probs, block);    // O += P V
      __syncwarp();
      loader.load(block);
    }

    const RowStats stats[2] = {softmax.stats(0), softmax.stats(1)};
    if constexpr (kHasHeadScales) {
      // An empty row stays 0, whatever the scale of a sequence with no keys holds.
      const float scale = cache_scale(p_, p_.v, s, job.kv_head);
      output.scale_rows({stats[0].sum == 0 ? 0 : scale, stats[1].sum == 0 ? 0 : scale});
    }
    const Results<C> results(ring);
    results.template keep<kShape.is_fp8()>(output, stats);
    if (args_.schedule.loads_hidden_keys && may_be_spoiled(output, stats, false)) [[unlikely]] {
      Results<C>::repair(args_, results,
                         {s, job.kv_head, job.first_row, keys, -1, job.first_member},
                         role_.channel_part);
    }
  }

  /// All the parts add in one order, so their softmaxes agree in every bit. With two buffers in
  /// turn, one barrier a block is enough.
  FOVEAL_DEVICE void add_other_channels(Fragment<kKeys>& dots) {
    constexpr int kBufferBytes = kShape.exchange_bytes() / 2;
    const int first_warp = role_.warp - role_.channel_part;
    std::byte* const first = ring_of(teams_.block_warps()) + first_warp * kShape.exchange_bytes() +
                             exchange_turn_ * kBufferBytes + lane_register() * sizeof(float4);
    exchange_turn_ ^= 1;
    const auto place = [&](int part, int n) {
      return first + part * kShape.exchange_bytes() + n * kWarpSize * sizeof(float);
    };
    FOVEAL_UNROLL
    for (int n = 0; n < kKeys / 2; n += 4) {
      const float* x = dots.values + n;
      store(place(role_.channel_part, n), float4{x[0], x[1], x[2], x[3]});
    }
    sync_warps(kFirstExchangeBarrier + first_warp / 2, teams_.channel_parts);
    dots.clear();
    const int parts = kShape.is_latent ? kLatentChannels / kPartChannels : teams_.channel_parts;
#pragma unroll 1
    for (int pair = 0; pair < parts; pair += 2) {
      FOVEAL_UNROLL
      for (int n = 0; n < kKeys / 2; n += 4) {
        const float4 a = load<float4>(place(pair, n));
        const float4 b = load<float4>(place(pair + 1, n));
        float* x = dots.values + n;
        x[0] += a.x + b.x;
        x[1] += a.y + b.y;
        x[2] += a.z + b.z;
        x[3] += a.w + b.w;
      }
    }
  }

  FOVEAL_DEVICE static void hide_unlisted(Fragment<kKeys>& scores, uint32_t listed) {
    listed >>= first_column();
    scores.for_each([&](int, int n, float& x) {
      if ((listed & 1U << column_step(n)) == 0) x = -kInfinity;
    });
  }

  /// The warps of one channel part share out its pieces, and join each over all their keys.
  FOVEAL_DEVICE void join(const Job& job, Partial* carried, bool continues, bool pauses) const {
    const int first_warp = role_.warp - role_.key_part * teams_.channel_parts;
    const int pieces = job.row_count(args_) * kPiecesPerRow;
#pragma unroll 1
    for (int piece = role_.key_part * kWarpSize + lane_register(); piece < pieces;
         piece += teams_.key_parts * kWarpSize, ++carried) {
      const int index = piece / kPiecesPerRow;
      const int own_channel = piece % kPiecesPerRow * 4;
      Partial whole = continues ? *carried : Partial{};
#pragma unroll 2
      for (int part = 0; part < teams_.key_parts; ++part) {
        const Results<C> results(ring_of(first_warp + part * teams_.channel_parts));
        whole.join(results.partial(index, own_channel));
      }
      const Row row = job.row(args_, index);
      const int channel = role_.channel_part * kShape.channels + own_channel;
      if (pauses) {
        *carried = whole;
      } else if (joins_in_cluster(job)) {
        inbox().send(index, channel, whole);
      } else if (row.exists && channel < p_.dv) {
        write<typename C::T>(args_, job, row, channel, whole);
      }
    }
  }

  const Arguments& args_;
  const Problem& p_;
  const Teams& teams_;
  const Role role_;
  std::byte* const memory_;
  int exchange_turn_ = 0;
};

}  // namespace foveal::cuda::sm90::stream
