// Each route's rules: what it takes, what it costs, and how it cuts a problem into tasks. A route's
// tile numbers run from its largest tasks to its smallest.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "cpu/cost.hpp"
#include "cpu/isa.hpp"
#include "cpu/schedule.hpp"

namespace foveal::cpu {

/// The size of equal blocks, none above `most`, that cover `total`.
inline int even_block(int total, int most) {
  return total <= 1 ? 1 : ceil_div(total, ceil_div(total, std::max(most, 1)));
}

/// Up to `rows` rows of one key head, as whole head groups where they fit.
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

/// Of one multiplication and addition at the full rate of a core's vectors.
inline double seconds_per_product() { return 0.18e-9 / current_isa().lanes; }

struct EveryCpu {
  static constexpr Units kUnits = Units::none;
  static constexpr bool kSplitsKeys = true;
  static constexpr int kTiles = 5;
};

inline Refusal decline_invariance(const Problem& p) {
  if (p.batch_invariant) return "batch_invariant needs the order of additions of cpu.prefill";
  return {};
}

struct Prefill : EveryCpu {
  static AttentionKernel kernel(const Problem& /*p*/) { return current_isa().kernels->prefill; }
  static Refusal declines(const Problem& /*p*/) { return {}; }

  static Prices prices(const Problem& /*p*/) {
    const double product = seconds_per_product();
    return {.fetch = 0.2e-9,
            .product = product,
            .score = 12 * product,
            .row = 50e-9,
            .head = 200e-9,
            .key_block = current_isa().lanes};
  }

  static Schedule schedule(const Problem& p, int tile) {
    // A task's queries and outputs share the level 2 cache with a tile of keys and values.
    const int channels = p.d + p.dv;
    Schedule schedule = rows_of_one_head(p, (channels <= 128 ? 576 : 288) >> tile);
    if (int64_t{p.max_queries} * p.group() <= kFewRows) {
      schedule = rows_of_many_heads(p, 4 * kFewRows >> tile);
    }
    schedule.tile_keys = channels <= 256 ? kMaxTileKeys : kMaxTileKeys / 2;
    return schedule;
  }

 private:
  /// Up to here memory, not arithmetic, sets the pace.
  static constexpr int kFewRows = 16;
};

struct Decode : EveryCpu {
  static AttentionKernel kernel(const Problem& /*p*/) { return current_isa().kernels->decode; }
  static Refusal declines(const Problem& p) { return decline_invariance(p); }

  static Prices prices(const Problem& /*p*/) {
    const double product = seconds_per_product();
    return {.fetch = 0.04e-9,
            .product = 1.3 * product,
            .score = 36 * product,
            .row = 50e-9,
            .head = 50e-9};
  }

  static Schedule schedule(const Problem& p, int tile) {
    constexpr int kRows = 128;
    Schedule schedule = rows_of_many_heads(p, kRows);
    const bool is_head_major = std::abs(p.k.head_stride) > std::abs(p.k.token_stride);
    schedule.kv_heads = is_head_major ? 1 : even_block(p.kv_heads, schedule.kv_heads >> tile);
    return schedule;
  }
};

struct Short : EveryCpu {
  static constexpr bool kSplitsKeys = false;

  static AttentionKernel kernel(const Problem& /*p*/) { return current_isa().kernels->short_keys; }
  static Refusal declines(const Problem& p) {
    if (p.max_keys > kMaxTileKeys) return "it takes at most 128 keys";
    if (p.indices) return "it does not take indices";
    return decline_invariance(p);
  }

  static Prices prices(const Problem& p) {
    Prices prices = Prefill::prices(p);
    prices.row = 15e-9;
    prices.head = 100e-9;
    return prices;
  }

  static Schedule schedule(const Problem& p, int tile) {
    return rows_of_many_heads(p, 384 >> tile);
  }
};

#ifdef FOVEAL_X86_UNITS
inline bool is_all_bf16(const Problem& p) {
  return p.q.dtype == DType::bf16 && p.k.dtype == DType::bf16 && p.v.dtype == DType::bf16;
}

struct Avx512Bf16 : EveryCpu {
  static constexpr Units kUnits = Units::avx512bf16;

  static AttentionKernel kernel(const Problem& /*p*/) { return kUnitKernels.dot; }
  static Refusal declines(const Problem& p) {
    if (!is_all_bf16(p)) return "it needs bf16 q, k and v";
    return decline_invariance(p);
  }

  static Prices prices(const Problem& p) {
    Prices prices = Prefill::prices(p);
    // AMD's cores multiply bf16 at twice their rate in f32. Intel's gain nothing.
    prices.product *= __builtin_cpu_is("amd") ? 0.55 : 1.05;
    prices.key_block *= 2;
    return prices;
  }

  static Schedule schedule(const Problem& p, int tile) { return rows_of_one_head(p, 384 >> tile); }
};

struct Amx : EveryCpu {
  static constexpr Units kUnits = Units::amx;

  static AttentionKernel kernel(const Problem& p) {
    return is_all_bf16(p) ? kUnitKernels.tiles : kUnitKernels.split_tiles;
  }
  static Refusal declines(const Problem& p) {
    if (p.q.dtype == DType::f32) return "it needs f16 or bf16 queries";
    return decline_invariance(p);
  }

  static Prices prices(const Problem& p) {
    Prices prices = Prefill::prices(p);
    prices.fetch *= 1.2;
    prices.product *= is_all_bf16(p) ? 0.15 : 0.35;
    prices.head *= 2;
    prices.row_block = 16;
    prices.key_block = 32;
    return prices;
  }

  /// These CPUs have 2 MiB of level 2 cache a core.
  static Schedule schedule(const Problem& p, int tile) {
    return rows_of_one_head(p, (p.d + p.dv <= 256 ? 1024 : 512) >> tile);
  }
};
#endif

}  // namespace foveal::cpu
