#include "shader/job.hpp"

#include <fmt/format.h>

#include <array>

#include "core/validate.hpp"

namespace foveal::shader {
namespace {

using enum DType;
using kernels::Format;

/// The multiply-adds of one dispatch. It takes well under a second on the slowest of these GPUs,
/// which also draw the screen.
constexpr int64_t kDispatchWork = int64_t{1} << 36;
constexpr int kGroupsPerProcessor = 4;

/// Values may be rounded once. Keys may not, so their codes must be exact in `narrow`, and their
/// scales the same throughout a run of channels.
bool fits(const Rows& cache, DType narrow, bool is_key, int d) {
  if (is_float(cache.dtype)) return cache.dtype == narrow;
  if (cache.dtype == fp8_bf16) return narrow == bf16;
  if (!is_key || is_blocked(cache.dtype)) return true;
  return !cache.scales || cache.channels_per_scale % kernels::kRun == 0 ||
         (cache.dtype == fp8 && cache.channels_per_scale == d);
}

Precision precision_of(const Problem& p, const Family& family) {
  const DType narrow = float_dtype(p.q.dtype);
  const auto all_caches = [&](const auto& test) {
    return test(p.k, true) && test(p.v, false) &&
           (!p.extra || (test(p.extra.k, true) && test(p.extra.v, false)));
  };
  if (narrow == f32) {
    const bool are_f16 = all_caches([](const Rows& cache, bool) { return cache.dtype == f16; });
    return family.mixes_types && are_f16 ? Precision::mixed : Precision::f32;
  }
  if (!all_caches(
          [&](const Rows& cache, bool is_key) { return fits(cache, narrow, is_key, p.d); })) {
    return Precision::f32;
  }
  return narrow == f16 ? Precision::f16 : Precision::bf16;
}

DType query_type(Precision precision) {
  if (precision == Precision::f16) return f16;
  return precision == Precision::bf16 ? bf16 : f32;
}

int width_of(const Problem& p, Precision precision, const Family& family) {
  const int widest = precision == Precision::f32 ? family.widest_f32 : family.widest;
  for (int width = 64; width <= widest; width *= 2) {
    if (std::max(p.d, p.dv) <= width) return width;
  }
  return kernels::kAnyWidth;
}

Format reading_of(const Rows& rows, int heads, int channels) {
  const auto format = static_cast<Format>(rows.dtype);
  if (is_blocked(rows.dtype)) return format;
  const auto offsets =
      reinterpret_cast<std::uintptr_t>(rows.data) | (rows.outer_count > 1 ? rows.outer_stride : 0) |
      (rows.token_count > 1 ? rows.token_stride : 0) | (heads > 1 ? rows.head_stride : 0);
  const bool in_pieces = !has_scale_bytes(rows.dtype) && rows.has_adjacent_channels() &&
                         channels % 8 == 0 && offsets % (rows.dtype == fp8 ? 8 : 16) == 0 &&
                         (!rows.scales || rows.channels_per_scale % 8 == 0);
  return in_pieces ? format : Format::any;
}

Rows as_rows(const View<2>& bias) {
  return {.data = bias.data,
          .head_stride = bias.strides[0],
          .channel_stride = bias.strides[1],
          .dtype = bias.dtype,
          .scales = {}};
}

}  // namespace

Job::Job(const Problem& p, const Gpu& gpu, Variant variant)
    : p_(&p),
      variant_(variant),
      busy_groups_(kGroupsPerProcessor * gpu.processors),
      precision_(precision_of(p, gpu.family)),
      width_(width_of(p, precision_, gpu.family)),
      tile_rows_(variant.tile / gpu.family.lanes * gpu.family.side),
      layout_(kernels::layout_of(gpu.family.side, gpu.family.transposes_values,
                                 stride_bytes(query_type(precision_)),
                                 precision_ == Precision::f32 ? 4 : 2, width_, tile_rows_)),
      rows_per_query_(p.lists_keys() ? round_up(p.group(), tile_rows_) : p.group()),
      slices_(ceil_div(p.dv, layout_.value_channels)),
      tiles_(p.q_offsets ? p.query_tokens() * rows_per_query_ / tile_rows_ + p.batch + 1
                         : p.batch * ceil_div<int64_t>(int64_t{p.max_queries} * rows_per_query_,
                                                       tile_rows_)) {}

int64_t Job::span() const {
  const Problem& p = *p_;
  const auto side = [&](int64_t keys) { return std::min<int64_t>(keys, p.max_keys); };
  // Causality alone says nothing of where the queries stand.
  const int64_t window = side(side(p.before) + side(p.after) + ceil_div(tile_rows_, p.group()));
  return (p.indices ? p.index_count : window) + p.extra.index_count;
}

int64_t Job::tile_work() const {
  return tile_rows_ * span() * (p_->d + std::min(p_->dv, layout_.value_channels));
}

bool Job::is_countable() const {
  return rows() <= kMaxCount && p_->query_tokens() * rows_per_query_ <= kMaxCount &&
         groups() * variant_.splits <= kMaxCount;
}

bool Job::writes_parts() const {
  const Problem& p = *p_;
  const auto own = static_cast<Format>(query_type(precision_));
  return variant_.splits > 1 || reading_of(p.out, p.heads, p.dv) != own ||
         (p.qkv_bias.v && reading_of(as_rows(p.qkv_bias.v), p.kv_heads, p.dv) != own);
}

size_t Job::workspace_bytes() const {
  return writes_parts() ? parts_bytes(rows(), variant_.splits, p_->dv) : 0;
}

kernels::Features Job::features() const {
  using enum kernels::Option;
  const Problem& p = *p_;
  uint32_t options = 0;
  const auto set = [&](kernels::Option option, const auto& is_on) {
    if (is_on) options |= 1U << static_cast<uint32_t>(option);
  };
  set(q_offsets, p.q_offsets);
  set(kv_offsets, p.kv_offsets);
  set(kv_lengths, p.kv_lengths);
  set(page_table, p.page_table);
  set(q_start, p.has_q_start);
  set(q_starts, p.q_starts);
  set(key_ranges, p.key_ranges);
  set(indices, p.indices);
  set(extra, p.extra);
  set(pooled_extra, p.extra.is_pooled);
  set(mask, p.mask);
  set(bias, p.bias);
  set(alibi, p.alibi);
  set(softcap, p.softcap != 0);
  set(sinks, p.sinks);
  set(lse, p.lse);
  set(q_bias, p.qkv_bias.q);
  set(k_bias, p.feels_key_bias());
  set(v_bias, p.qkv_bias.v);
  set(scaled_keys, is_quantized(p.k.dtype) || is_quantized(p.extra.k.dtype));
  set(parts, writes_parts());

  const auto of_both = [&](const Rows& own, const Rows& second, int channels) {
    const Format reading = reading_of(own, p.kv_heads, channels);
    return !p.extra || reading_of(second, p.kv_heads, channels) == reading ? reading : Format::any;
  };
  return {options,
          p.d,
          p.dv,
          p.qkv_bias.q ? Format::any : reading_of(p.q, p.heads, p.d),
          of_both(p.k, p.extra.k, p.d),
          of_both(p.v, p.extra.v, p.dv)};
}

void Job::launch(Launcher& launcher, std::byte* workspace) const {
  const Problem& p = *p_;
  const kernels::Attention a{.first_group = 0,
                             .features = features(),
                             .batch = p.batch,
                             .heads = p.heads,
                             .kv_heads = p.kv_heads,
                             .group = p.group(),
                             .max_queries = p.max_queries,
                             .max_keys = p.max_keys,
                             .extra_keys = p.extra.keys,
                             .scale = p.scale,
                             .softcap = p.softcap,
                             .before = p.before,
                             .after = p.after,
                             .q_start = p.q_start,
                             .splits = variant_.splits,
                             .tiles = static_cast<int>(tiles_),
                             .slices = slices_,
                             .rows_per_query = rows_per_query_,
                             .q = launcher.rows(p.q),
                             .segments = {{launcher.rows(p.k), launcher.rows(p.v),
                                           launcher.array(p.indices), p.index_count},
                                          {launcher.rows(p.extra.k), launcher.rows(p.extra.v),
                                           launcher.array(p.extra.indices), p.extra.index_count}},
                             .out = launcher.rows(p.out, Access::write),
                             .lse = launcher.array(p.lse, Access::write),
                             .parts = writes_parts()
                                          ? launcher.parts(workspace, rows(), variant_.splits, p.dv)
                                          : kernels::Parts{},
                             .q_offsets = launcher.array(p.q_offsets),
                             .kv_offsets = launcher.array(p.kv_offsets),
                             .kv_lengths = launcher.array(p.kv_lengths),
                             .page_table = launcher.array(p.page_table),
                             .q_starts = launcher.array(p.q_starts),
                             .key_ranges = launcher.array(p.key_ranges),
                             .mask = launcher.array(p.mask),
                             .bias = launcher.array(p.bias),
                             .alibi = launcher.array(p.alibi),
                             .sinks = launcher.array(p.sinks),
                             .q_bias = launcher.array(p.qkv_bias.q),
                             .k_bias = launcher.array(p.qkv_bias.k),
                             .v_bias = launcher.array(p.qkv_bias.v)};

  constexpr std::array kPrecisions{"f16", "bf16", "f32", "mixed"};
  const std::string kernel =
      fmt::format("attend_{}_{}", kPrecisions[static_cast<size_t>(precision_)],
                  width_ == kernels::kAnyWidth ? "any" : std::to_string(width_));
  const int64_t most_groups = kDispatchWork / (tile_work() / variant_.splits + 1);
  launcher.launch(kernel, a,
                  {static_cast<int>(groups() * variant_.splits), variant_.tile, layout_.bytes},
                  static_cast<int>(clamp<int64_t>(most_groups, busy_groups_, kMostGroups)));
  if (writes_parts()) launcher.launch("finish_rows", a, grid_for_rows(rows(), p.dv));
}

}  // namespace foveal::shader
