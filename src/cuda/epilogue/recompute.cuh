// The tensor cores multiply every loaded value by P, so a NaN or an infinity at a hidden key spoils
// rows whose P is 0 there. Such rows are rare. They are found when their tile ends, and computed
// again straight from global memory, with the hidden keys left out.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/softmax/dropout.cuh"
#include "cuda/softmax/online_softmax.cuh"
#include "cuda/softmax/scores.cuh"

namespace foveal::cuda {

/// What a warp holds of a tile: 16 rows, and one of `parts` equal runs of their channels.
struct Share {
  int first_row;
  int part = 0;
  int parts = 1;
  /// Where in V the launch starts, if several share out a wide head.
  int first_value = 0;
  /// Whether its softmax ran with `ProbRange::wide`.
  bool has_wide_range = false;
  /// Whether the kernel is one for dropout.
  bool drops = false;
};

/// A warp's 16 rows of a tile, for some of V's channels, in a `Fragment`'s order. They lie in local
/// memory, so that one piece of code serves every head size and format.
class Recomputation {
 public:
  FOVEAL_DEVICE Recomputation(const Problem& p, const Schedule& schedule, const Tile& tile,
                              const Row (&rows)[2], int first_channel, int channels, float* output)
      : p_(p),
        schedule_(schedule),
        tile_(tile),
        rows_{rows[0], rows[1]},
        queries_{query_slot(p, schedule, tile, rows[0].query),
                 query_slot(p, schedule, tile, rows[1].query)},
        first_channel_(first_channel),
        channels_(uniform(channels)),
        output_(output) {}

  /// With `keeps_stats`, other warps hold the rows' other channels and go by the same statistics.
  template <bool Drops>
  FOVEAL_DEVICE void run(RowStats (&stats)[2], bool keeps_stats) {
    for (int row = 0; row < 2; ++row) is_spoiled_[row] = find_spoiled(row, stats[row]);
    if (!__any_sync(kWholeWarp, is_spoiled_[0] || is_spoiled_[1])) return;
    for_each_spoiled([](int /*row*/, float& x) { x = 0; });

    OnlineSoftmax softmax(1, ProbRange::moderate);
#pragma unroll 1
    for (int first_key = uniform(tile_.keys.lo); first_key < uniform(tile_.keys.hi);
         first_key += kKeys) {
      if (is_unlisted(first_key)) continue;
      Fragment<kKeys> scores = scores_of(first_key);
      Probs probs;
      softmax.update(scores, probs, *this);
      if constexpr (Drops) {
        RowDropout(p_.dropout, tile_.sequence, rows_).apply_anywhere(p_.dropout, probs, first_key);
        probs.scale_rows({p_.dropout.factor, p_.dropout.factor});
      }
      add_values(scores, probs, first_key);
    }

    float factors[2];
    for (int row = 0; row < 2; ++row) {
      const RowStats own = softmax.stats(row);
      const bool are_kept = keeps_stats && isfinite(stats[row].sum);
      factors[row] = are_kept && own.sum != 0 ? stats[row].sum / own.sum : 1;
      if (is_spoiled_[row] && !are_kept) stats[row] = own;
    }
    scale_rows(factors);
  }

  FOVEAL_DEVICE void scale_rows(const float (&factors)[2]) {
    for_each_spoiled([&](int row, float& x) { x *= factors[row]; });
  }

 private:
  static constexpr int kKeys = 16;
  /// An output beyond this counts as not finite, since joining split keys could overflow it.
  static constexpr float kLargest = 0x1p120F;

  struct Probs : Fragment<kKeys> {
    FOVEAL_DEVICE void assign(const Fragment<kKeys>& from) { Fragment::operator=(from); }
  };

  /// The lane's two rows of 8 channels are four adjacent numbers.
  FOVEAL_DEVICE float* outputs_at(int channel) const { return output_ + channel / 2; }

  /// Hidden scores are replaced by -inf, so a NaN sum is the row's own, unless a bias hid the key.
  FOVEAL_DEVICE bool find_spoiled(int row, RowStats stats) const {
    bool is_finite = true;
#pragma unroll 1
    for (int channel = 0; channel < channels_; channel += 8) {
      for (int n = 0; n < 2; ++n) {
        const bool exists = channel + first_column() + n < channels_;
        is_finite &= !exists || fabsf(outputs_at(channel)[row * 2 + n]) < kLargest;
      }
    }
    const bool has_non_finite = quad_or(is_finite ? 0 : 1) != 0;
    return rows_[row].exists && (isfinite(stats.sum) ? has_non_finite : bool{p_.bias});
  }

  template <class Visit>
  FOVEAL_DEVICE void for_each_spoiled(Visit visit) const {
#pragma unroll 1
    for (int channel = 0; channel < channels_; channel += 8) {
      for (int i = 0; i < 4; ++i) {
        if (is_spoiled_[i / 2]) visit(i / 2, outputs_at(channel)[i]);
      }
    }
  }

  /// Whether the tile's list of blocks leaves out all of these keys. The lanes share the search.
  FOVEAL_DEVICE bool is_unlisted(int first_key) const {
    if (uniform(schedule_.block_lists ? tile_.first_entry : -1) < 0) return false;
    bool is_listed = false;
#pragma unroll 1
    for (int first = 0; first < uniform(tile_.blocks); first += kWarpSize) {
      const int n = min(first + lane_index(), tile_.blocks - 1);
      const int start = key_of(schedule_.block_lists.entries[tile_.first_entry + n]);
      is_listed |=
          (start < first_key + kKeys) & (first_key < start + schedule_.tiling.block_keys.value());
    }
    return !__any_sync(kWholeWarp, is_listed);
  }

  FOVEAL_DEVICE Slot slot_of(int key) const {
    return key_slot(p_, tile_.sequence, min(key, tile_.keys.hi - 1));
  }

  /// S = Q K^T, with all options applied and -inf at every hidden key.
  FOVEAL_DEVICE Fragment<kKeys> scores_of(int first_key) const {
    const Sequence& s = tile_.sequence;

    const Slot keys[2] = {slot_of(first_key + row_in_warp(0)), slot_of(first_key + row_in_warp(1))};
    Fragment<kKeys> scores{};
#pragma unroll 1
    for (int first = 0; first < uniform(p_.d); first += 8) {
      Halves<4> q;
      float k[2][2];
      for (int i = 0; i < 4; ++i) {
        const int channel = first + first_column() + i / 2;
        const bool exists = channel < p_.d;
        q.set<true>(i, __float_as_uint(
                           exists ? read(p_.q, queries_[i % 2], rows_[i % 2].head, channel) : 0));
        k[i % 2][i / 2] = exists ? read(p_.k, keys[i % 2], tile_.kv_head, channel) : 0;
      }
      Fragment<kKeys> part{};
      for (int n = 0; n < 2; ++n) {
        add_split_product(part.values + n * 4, q, __float_as_uint(k[n][0]),
                          __float_as_uint(k[n][1]));
      }
      scores.for_each([&](int row, int n, float& x) { x += part(row, n); });
    }

    if (p_.qkv_bias.key_dots) add_key_dots(scores, p_, s, rows_);
    // In line, a block mask would take so many registers that every kernel's main loop spills.
    DenseReads reads(p_);
    reads.block_mask = false;
    apply_score_options<float>(scores, p_, s, rows_, first_key, reads);
    if (p_.block_mask) {
      scores.for_each([&](int row, int n, float& x) {
        const int key = min(first_key + first_column() + column_step(n), tile_.keys.hi - 1);
        if (!shows(p_.block_mask, s.index, rows_[row].head, rows_[row].query, key)) x = -kInfinity;
      });
    }
    if (p_.bias) {
      for_each_entry(scores, p_.bias, s, rows_, first_key, [&](float& x, const std::byte* entry) {
        if (load_number(entry, p_.bias.dtype) == -kInfinity) x = -kInfinity;
      });
    }
    hide_outside(scores, {visible_keys(p_, tile_, rows_[0]), visible_keys(p_, tile_, rows_[1])},
                 first_key);
    return scores;
  }

  /// O += P V, where a value that is not finite counts as NaN for the rows that see it, and as 0
  /// for the others.
  FOVEAL_DEVICE void add_values(const Fragment<kKeys>& scores, const Probs& probs, int first_key) {
    constexpr uint32_t kOne = 0x3F800000;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      Halves<4> p;
      uint32_t is_seen[4];
      for (int i = 0; i < 4; ++i) {
        const auto of_half = [&](const Fragment<kKeys>& x) {
          return half == 0 ? x(i % 2, i / 2) : x(i % 2, 2 + i / 2);
        };
        p.set<true>(i, __float_as_uint(of_half(probs)));
        is_seen[i] = of_half(scores) == -kInfinity ? 0 : kOne;
      }
      const int key = first_key + half * 8 + first_column();
      const Slot slots[2] = {slot_of(key), slot_of(key + 1)};
#pragma unroll 1
      for (int first = 0; first < channels_; first += 8) {
        const int channel = first_channel_ + min(first + lane_index() / 4, channels_ - 1);
        uint32_t finite[2];
        uint32_t is_not_finite[2];
        for (int n = 0; n < 2; ++n) {
          const float v = read(p_.v, slots[n], tile_.kv_head, channel);
          finite[n] = isfinite(v) ? __float_as_uint(v) : 0;
          is_not_finite[n] = isfinite(v) ? 0 : kOne;
        }
        float sums[4] = {};
        float seen_non_finite[4] = {};
        add_split_product(sums, p, finite[0], finite[1]);
        multiply_add<float>(seen_non_finite, is_seen, is_not_finite[0], is_not_finite[1]);
        for (int i = 0; i < 4; ++i) {
          if (is_spoiled_[i / 2])
            outputs_at(first)[i] += seen_non_finite[i] > 0 ? nanf("") : sums[i];
        }
      }
    }
  }

  /// One copy of the decoders for all formats keeps this code small.
  __device__ __noinline__ static float read(const Rows& rows, Slot slot, int head, int channel) {
    return rows.number(slot, head, channel);
  }

  __device__ __noinline__ static bool shows(const MaskBlocks& mask, int sequence, int head,
                                            int query, int key) {
    return mask.shows(sequence, head, query, key);
  }

  const Problem& p_;
  const Schedule& schedule_;
  const Tile& tile_;
  const Row rows_[2];
  const Slot queries_[2];

  const int first_channel_;
  const int channels_;
  float* const output_;
  bool is_spoiled_[2];
};

/// Out of line, so that the main loops keep their registers and their instruction cache.
template <bool Drops>
__device__ __noinline__ void recompute(const Problem& p, const Schedule& schedule, const Tile& tile,
                                       int first_row, int first_channel, int channels,
                                       float* output, RowStats (&stats)[2], bool keeps_stats) {
  const Row rows[2] = {row_of(schedule.tiling, tile, first_row + row_in_warp(0)),
                       row_of(schedule.tiling, tile, first_row + row_in_warp(1))};
  Recomputation(p, schedule, tile, rows, first_channel, channels, output)
      .run<Drops>(stats, keeps_stats);
}

/// Not finite if a number in the lane's row is not, or is huge. One multiplication tests two.
template <int Channels>
FOVEAL_DEVICE float digest(const Fragment<Channels>& output, int row, const RowStats (&stats)[2]) {
  float chains[2] = {stats[0].sum, stats[1].sum};
  FOVEAL_UNROLL
  for (int n = 0; n < Fragment<Channels>::kPerRow; n += 2) {
    chains[n / 2 % 2] = fmaf(output(row, n), output(row, n + 1), chains[n / 2 % 2]);
  }
  return chains[0] + chains[1];
}

/// A hidden value spoils its channel in all rows, so one row of each lane shows it. An overflow is
/// a row's own, but takes a large row sum.
template <int Channels>
FOVEAL_DEVICE bool may_be_spoiled(const Fragment<Channels>& output, const RowStats (&stats)[2],
                                  bool has_wide_range) {
  constexpr float kLargeSum = 0x1p24F;
  const bool is_spoiled = !isfinite(digest(output, 0, stats));
  if (!__any_sync(kWholeWarp, is_spoiled || (has_wide_range && stats[1].sum > kLargeSum)))
      [[likely]]
    return false;
  return !has_wide_range ||
         __any_sync(kWholeWarp, is_spoiled || !isfinite(digest(output, 1, stats)));
}

/// Makes a warp's rows independent of what they cannot see.
template <int Channels>
FOVEAL_DEVICE void recompute_if_spoiled(Fragment<Channels>& output, RowStats (&stats)[2],
                                        const Problem& p, const Schedule& schedule,
                                        const Tile& tile, Share share) {
  const bool is_at_risk = schedule.loads_hidden_keys || share.has_wide_range;
  if (!is_at_risk || !may_be_spoiled(output, stats, share.has_wide_range)) [[likely]]
    return;
  const int first_channel = share.part * Channels;
  Fragment<Channels> in_memory = output;
  RowStats stats_in_memory[2] = {stats[0], stats[1]};
  const auto redo = share.drops ? recompute<true> : recompute<false>;
  redo(p, schedule, tile, share.first_row, share.first_value + first_channel,
       min(p.dv - first_channel, Channels), in_memory.values, stats_in_memory, share.parts > 1);
  output = in_memory;
  stats[0] = stats_in_memory[0];
  stats[1] = stats_in_memory[1];
}

}  // namespace foveal::cuda
