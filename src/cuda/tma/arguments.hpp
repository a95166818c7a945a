// What the host hands the Hopper kernel.
#pragma once

#include <cuda.h>

#include "cuda/runtime/runtime.hpp"
#include "cuda/schedule/schedule.hpp"
#include "cuda/tma/layout.hpp"

namespace foveal::cuda {

struct TmaArguments {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  /// The output a slab at a time, and with `stores_by_query` also a query at a time.
  CUtensorMap out;
  CUtensorMap out_by_query;
  CUtensorMap bias;
  Problem problem;
  Schedule schedule;
  /// The keys that one TMA copy moves: a whole block, or a run that stays within a page.
  int box_keys;
  Divisor page_size;
  /// Whether keys and values are fetched a row at a time with cp.async instead.
  bool gathers;

  /// Whether a slab can have room for many more queries than its sequence has.
  [[nodiscard]] FOVEAL_SHARED bool stores_by_query() const {
    return problem.q_offsets || schedule.prefixes;
  }

  template <int Channels>

  [[nodiscard]] FOVEAL_SHARED int slab_bytes() const {
    const int rows = schedule.tiling.used_slab_rows();
    return rows * ceil_div(Channels, kPanelChannels) * kPanelRowBytes;
  }
};

/// Describes rows to TMA, which then copies panels of `box_tokens` by `box_heads` of them.
CUtensorMap tensor_map(const Rows& rows, int heads, int channels, int box_tokens, int box_heads);

/// Why TMA cannot read or write these rows in place, if it cannot.
Refusal misfit(const char* name, const Rows& rows);

/// Why no Hopper kernel takes these types, head sizes or layouts, if none does.
Refusal misfit(const Problem& p, bool has_fp8_cache = false);

/// Whether the scale can be folded into the exponential, which needs a moderate, positive one, and
/// nothing else is done to a score. A mask that comes as bits counts as nothing.
bool has_plain_scores(const Problem& p, bool reads_mask_bits = false);

/// Whether the offsets of the cache's rows fit in 32 bits, counted in pieces of 16 bytes.
bool is_in_reach_of_gathers(const Problem& p);

/// The longest run of keys in a block that stays within a page.
int box_keys(const Problem& p, int block_keys);
/// TMA is too slow for shorter runs, which are gathered with cp.async instead.
inline constexpr int kLeastBoxKeys = 8;

/// The bias as [sequence, query, head, key].
Rows bias_rows(const Problem& p);

/// Describes q, k and v to TMA. The output and the bias are for the kernels that need them.
TmaArguments describe(const Problem& p, const Schedule& schedule, int box_keys);
void describe_output(TmaArguments& args);
void describe_bias(TmaArguments& args);

}  // namespace foveal::cuda
