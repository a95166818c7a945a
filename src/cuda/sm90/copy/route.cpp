// A prompt reads each key once for every tile of its rows. Where that means gathering or widening
// it again each time, this route does so once, into dense scratch memory, and then runs the kernel
// of `cuda.sm90.prefill` or `cuda.sm90.wide` on the copy.
#include "core/fail.hpp"
#include "cuda/schedule/tile_stats.hpp"
#include "cuda/sm90/copy/kernel.hpp"
#include "cuda/sm90/fp8_rules.hpp"
#include "cuda/sm90/routes.hpp"
#include "cuda/tma/wide_rules.hpp"

namespace foveal::cuda::sm90 {
namespace {

/// Only the device knows the lengths, so the copy needs room for the cache's capacity.
constexpr int kMostMebibytes = 256;
constexpr int kMostNarrowChannels = 256;
constexpr double kStartSeconds = 3e-6;

bool is_wide(const Problem& p) { return std::max(p.d, p.dv) > kMostNarrowChannels; }

const Route& inner_route(const Problem& p) {
  static const Route prefill = prefill_route();
  static const Route wide = wide_route();
  return is_wide(p) ? wide : prefill;
}

/// The bytes of a key's copy, with its value's.
int copied_bytes(const Problem& p) { return 2 * (p.d + (shares_coded_values(p) ? 0 : p.dv)); }

/// Codes are exact in 16 bits, so the kernels apply a head's scale themselves.
Rows copy_of(const Problem& p, const Rows& rows, int channels, Arena& arena) {
  const int64_t token_bytes = int64_t{2} * channels * p.kv_heads;
  return {.data = arena.take(token_bytes * p.max_keys * p.batch),
          .outer_stride = token_bytes * p.max_keys,
          .token_stride = token_bytes,
          .head_stride = int64_t{2} * channels,
          .channel_stride = 2,
          .outer_count = p.batch,
          .token_count = p.max_keys,
          .dtype = p.q.dtype,
          .channels_per_scale = channels,
          .scales = has_head_scale(p, rows) ? rows.scales : View<4>{}};
}

Problem over_copy(const Problem& source, Arena& arena) {
  const Problem p = spelled_out(source);
  Problem dense = p;
  dense.page_table = {};
  dense.k = copy_of(p, p.k, p.d, arena);
  dense.v = shares_coded_values(p) ? dense.k : copy_of(p, p.v, p.dv, arena);
  return dense;
}

Problem over_copy(const Problem& p) {
  Arena arena;
  return over_copy(p, arena);
}

Refusal declines(const Problem& source) {
  if (!cuda::wide::gathers(source)) return "it is for fp8 caches, and for pages of under 8 keys";
  const Problem p = spelled_out(source);
  if (Refusal reason = is_quantized(p.k.dtype) ? misfit_codes(p) : misfit(p)) return reason;
  for (const Rows* rows : {&p.k, &p.v}) {
    if (!rows->scales) continue;
    if (has_head_scale(p, *rows)) {
      if (!is_wide(p) && !has_plain_scores(p))
        return "it takes a head's scale only with plain scores";
    } else if (!is_wide(p) || p.q.dtype != DType::bf16 || rows->channels_per_scale % 8 != 0) {
      // Rounding the scaled values would take narrower heads past their accuracy.
      return "it takes finer scales than a head's only for wide heads in bf16, by multiples of 8 "
             "channels";
    }
  }
  const double bytes = 1.0 * p.batch * p.max_keys * p.kv_heads * copied_bytes(p);
  if (bytes == 0 || bytes > kMostMebibytes << 20)
    return fmt::format("it needs a cache whose copy takes up to {} MiB", kMostMebibytes);
  return std::nullopt;
}

Bid bid(const Problem& p, const Context& context) {
  if (Refusal reason = declines(p)) return {reason};
  Bid inner = inner_route(p).bid(over_copy(p), context);
  const double rows = 1.0 * Tiling::window(p, typical_sequence(p)).size() * p.kv_heads * p.batch;
  const auto row_bytes = static_cast<double>(bytes_per_key(p) + copied_bytes(spelled_out(p)));
  inner.seconds += kStartSeconds + rows * row_bytes / gpu(p.device).memory_rate;
  return inner;
}

size_t workspace_bytes(const Problem& p, Variant variant, const Context& context) {
  Arena arena;
  const Problem dense = over_copy(p, arena);
  return arena.used() + inner_route(p).workspace_bytes(dense, variant, context);
}

void launch(const Problem& p, Variant variant, std::byte* workspace, const Context& context) {
  const DeviceScope scope(p.device);
  Arena arena(workspace);
  const Problem dense = over_copy(p, arena);
  copy_cache(spelled_out(p), dense, context);
  inner_route(p).launch(dense, variant, arena.rest(), context);
}

}  // namespace

Route copy_route() {
  return {.name = "cuda.sm90.copy",
          .summary = "a dense 16-bit copy of the cache first: prompts over fp8 or small pages",
          .evidence = Evidence::hardware,
          .serves = kMasksAndScores | kTreeMask | kDsMlaCache |
                    Features{Feature::q_offsets, Feature::kv_lengths, Feature::page_table,
                             Feature::fp8_cache},
          .wrappers = {kOutputPass},
          .unavailable = unavailable,
          .bid = bid,
          .variants =
              [](const Problem& p, const Context& context) {
                return inner_route(p).variants(over_copy(p), context);
              },
          .workspace_bytes = workspace_bytes,
          .launch = launch};
}

}  // namespace foveal::cuda::sm90
