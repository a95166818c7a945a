// Each route's rules: what it takes, what it costs, and how it cuts a problem into tasks. A route's
// tile numbers run from its largest tasks to its smallest.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "core/features.hpp"
#include "cpu/cost.hpp"
#include "cpu/isa.hpp"
#include "cpu/prices.hpp"
#include "cpu/schedule.hpp"
#include "platform/x86.hpp"

namespace foveal::cpu {

/// The size of equal blocks, none above `most`, that cover `total`.
inline int even_block(int total, int most) {
  return total <= 1 ? 1 : ceil_div(total, ceil_div(total, std::max(most, 1)));
}

/// Up to `rows` rows of one key head, as whole GQA groups where they fit.
inline Schedule rows_of_one_head(const Problem& p, int rows) {
  Schedule schedule;
  schedule.members = even_block(p.group(), rows);
  // Listed keys differ from query to query.
  schedule.queries = p.indices ? 1 : even_block(p.max_queries, rows / schedule.members);
  return schedule;
}

/// The same, filled up with further key heads. A token's heads are usually adjacent, so taking them
/// together reads memory in order.
inline Schedule rows_of_many_heads(const Problem& p, int rows) {
  Schedule schedule = rows_of_one_head(p, rows);
  schedule.kv_heads = even_block(p.kv_heads, rows / schedule.rows());
  return schedule;
}

/// Of one multiplication and addition in a well-blocked product.
inline double seconds_per_product() {
  return std::max(kSecondsPerVectorProduct / current_isa().lanes, kLeastSecondsPerProduct);
}

/// With long tiles the output is loaded and stored less often. That pays with many rows, on cores
/// with 512-bit vectors, whose level 2 cache holds such a tile. Batch invariance needs one length
/// for any number of rows.
inline int prefill_tile_keys(const Problem& p) {
  const bool has_many_rows = int64_t{p.max_queries} * p.group() >= 128 && !p.lists_keys();
  const bool is_long = has_many_rows && current_isa().lanes == 16 && !p.batch_invariant;
  const int keys = is_long ? kMaxTileKeys : kTileKeys;
  return p.d + p.dv <= 256 ? keys : keys / 2;
}

struct EveryCpu {
  static constexpr Units kUnits = Units::none;
  static constexpr bool kSplitsKeys = true;
  static constexpr int kTiles = 5;
  /// Whether keys are so cheap to lay out that the last tasks may be cut into pieces.
  static constexpr bool kCutsTail = false;
  /// Batch invariance needs one order of additions, so only the prefill route serves it.
  static constexpr Features kServes = kMasksAndScores | kBlockMask | kTreeMask | kRaggedBatches |
                                      kFp8 | kGgmlCaches | kQkvBias | Features{Feature::indices};

  static Refusal declines(const Problem& /*p*/) { return {}; }
};

struct Prefill : EveryCpu {
  static constexpr Features kServes =
      EveryCpu::kServes | kEveryFormat | kDsMlaCache | kListedKeys | kBatchInvariance | kDropout;
  static constexpr bool kCutsTail = true;

  static AttentionKernel kernel(const Problem& /*p*/) { return current_isa().kernels->prefill; }

  static Prices prices(const Problem& /*p*/) {
    const double product = seconds_per_product();
    return {.fetch = kPrefillSecondsPerFetch,
            .product = product,
            .score = kPrefillProductsPerScore * product,
            .row = kSecondsPerRow,
            .head = kPrefillSecondsPerHead,
            .key_multiple = current_isa().lanes};
  }

  static Schedule schedule(const Problem& p, int tile) {
    // A task's queries and outputs share the level 2 cache with a tile of keys and values.
    const int channels = p.d + p.dv;
    Schedule schedule = rows_of_one_head(p, (channels <= 512 ? 576 : 288) >> tile);
    if (int64_t{p.max_queries} * p.group() <= kFewRows) {
      schedule = rows_of_many_heads(p, 4 * kFewRows >> tile);
    }
    schedule.tile_keys = prefill_tile_keys(p);
    return schedule;
  }

 private:
  /// Up to here memory, not arithmetic, sets the pace.
  static constexpr int kFewRows = 16;
};

struct Decode : EveryCpu {
  static constexpr Features kServes = EveryCpu::kServes | Features{Feature::nvfp4};

  static AttentionKernel kernel(const Problem& /*p*/) { return current_isa().kernels->decode; }

  static Prices prices(const Problem& p) {
    const double product = seconds_per_product();
    const bool has_integers = is_blocked(p.k.dtype) && current_isa().units >= Units::bytes &&
                              keys_per_query(p, p.max_keys) >= kKeysWorthIntegers;
    return {.fetch = kDecodeSecondsPerFetch,
            .product = kDecodeProductRatio * product,
            .score = kDecodeProductsPerScore * product,
            .row = kSecondsPerRow + (has_integers ? p.d * kSecondsPerQueryChannel : 0),
            .head = kDecodeSecondsPerHead,
            .channel_multiple = 2 * current_isa().lanes};
  }

  static Schedule schedule(const Problem& p, int tile) {
    constexpr int kRows = 128;
    Schedule schedule = rows_of_many_heads(p, kRows);
    const bool is_head_major = std::abs(p.k.head_stride) > std::abs(p.k.token_stride);
    schedule.kv_heads = is_head_major ? 1 : even_block(p.kv_heads, schedule.kv_heads >> tile);
    // Where tokens are the last axis, a long tile reads more of each page at a time.
    if (has_adjacent_tokens(p.k) || has_adjacent_tokens(p.v)) schedule.tile_keys = kMaxTileKeys;
    return schedule;
  }
};

struct Short : EveryCpu {
  static constexpr bool kSplitsKeys = false;
  static constexpr Features kServes = EveryCpu::kServes - kListedKeys;

  static AttentionKernel kernel(const Problem& /*p*/) { return current_isa().kernels->short_keys; }
  static Refusal declines(const Problem& p) {
    if (p.max_keys > kTileKeys) return "it takes at most 128 keys";
    return {};
  }

  static Prices prices(const Problem& p) {
    Prices prices = Prefill::prices(p);
    prices.row = kShortSecondsPerRow;
    prices.head = kShortSecondsPerHead;
    return prices;
  }

  static Schedule schedule(const Problem& p, int tile) {
    // The level 2 cache holds a task's operands and the next one's.
    constexpr int64_t kBytes = 192 << 10;
    Schedule schedule = rows_of_one_head(p, 384 >> tile);
    const int64_t head_bytes =
        int64_t{schedule.rows()} * (p.d + p.dv) * stride_bytes(p.out.dtype) +
        p.max_keys * (row_bytes(p.k.dtype, p.d) + row_bytes(p.v.dtype, p.dv));
    const int64_t heads = std::min<int64_t>((384 >> tile) / schedule.rows(), kBytes / head_bytes);
    schedule.kv_heads = even_block(p.kv_heads, static_cast<int>(heads));
    return schedule;
  }
};

#ifdef FOVEAL_BF16_UNITS
inline bool is_all_bf16(const Problem& p) {
  return p.q.dtype == DType::bf16 && p.k.dtype == DType::bf16 && p.v.dtype == DType::bf16;
}

struct Bf16Dots : EveryCpu {
  static constexpr Units kUnits = Units::bf16;
  static constexpr Features kServes = (EveryCpu::kServes - kEveryFormat) | kListedKeys;
  static constexpr bool kCutsTail = true;

  static AttentionKernel kernel(const Problem& /*p*/) { return kUnitKernels.dot; }
  static Refusal declines(const Problem& p) {
    if (!is_all_bf16(p)) return "it needs bf16 q, k and v";
    if (p.extra && (p.extra.k.dtype != DType::bf16 || p.extra.v.dtype != DType::bf16))
      return "it needs a bf16 extra";
    return {};
  }

  static Prices prices(const Problem& p) {
    Prices prices = Prefill::prices(p);
#ifdef FOVEAL_X86_UNITS
    prices.product *= platform::is_amd() ? kBf16ProductRatio : kIntelBf16ProductRatio;
#else
    prices.product *= kBf16ProductRatio;
#endif
    prices.key_multiple *= 2;
    return prices;
  }

  static Schedule schedule(const Problem& p, int tile) {
    Schedule schedule = rows_of_one_head(p, 576 >> tile);
    schedule.tile_keys = prefill_tile_keys(p);
    return schedule;
  }
};
#endif

#ifdef FOVEAL_X86_UNITS
struct Amx : EveryCpu {
  static constexpr Units kUnits = Units::amx;

  static int terms(const Problem& p) {
    if (p.q.dtype == DType::f32) return 3;
    return is_all_bf16(p) ? 1 : 2;
  }

  static AttentionKernel kernel(const Problem& p) { return kUnitKernels.tiles[terms(p) - 1]; }

  static Prices prices(const Problem& p) {
    Prices prices = Prefill::prices(p);
    prices.product *= kAmxProductRatios[terms(p) - 1];
    prices.fetch *= kAmxPackingRatios[terms(p) - 1];
    prices.row *= kAmxPackingRatios[terms(p) - 1];
    prices.score *= kAmxPackingRatios[terms(p) - 1];
    prices.head *= kAmxHeadRatio;
    prices.row_multiple = 16;
    prices.key_multiple = prices.channel_multiple = 32;
    return prices;
  }

  static Schedule schedule(const Problem& p, int tile) {
    // Queries and outputs take this much of a core's 2 MiB of level 2 cache.
    constexpr int kBytes = 768 << 10;
    // A short causal prompt has few tasks of very different lengths, which threads share out badly.
    const bool is_uneven = p.after == 0 && p.before >= p.max_keys && p.max_keys <= 2048 &&
                           p.max_keys / 2 < p.max_queries;
    const int rows = clamp(kBytes / (2 * terms(p) * p.d + 4 * p.dv), 128, is_uneven ? 512 : 1024);
    Schedule schedule = rows_of_one_head(p, rows >> tile);
    schedule.is_longest_first = is_uneven;
    schedule.halves = std::max(schedule.halves, terms(p));
    return schedule;
  }
};
#endif

}  // namespace foveal::cpu
