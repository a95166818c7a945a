#include "shader/arguments.hpp"

#include "core/validate.hpp"

namespace foveal::shader {
namespace {

using enum DType;
using kernels::Format;

constexpr int kSearchThreads = 64;
/// The threadgroups that share the lists of one sequence's queries.
constexpr int kMostSearchSlices = 64;

kernels::Features features_of(const Problem& p) {
  using enum kernels::Option;
  uint32_t options = 0;
  const auto set = [&](kernels::Option option, const auto& is_on) {
    if (is_on) options |= bit_of(option);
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
  set(block_mask, p.block_mask);
  set(bias, p.bias);
  set(alibi, p.alibi);
  set(softcap, p.softcap != 0);
  set(sinks, p.sinks);
  set(lse, p.lse);
  set(q_bias, p.qkv_bias.q);
  set(k_bias, p.feels_key_bias());
  set(v_bias, p.qkv_bias.v);
  set(scaled_keys, is_quantized(p.k.dtype) || is_quantized(p.extra.k.dtype));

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

}  // namespace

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

kernels::Attention arguments_of(const Problem& p, Launcher& launcher) {
  return {.first_group = 0,
          .features = features_of(p),
          .batch = p.batch,
          .heads = p.heads,
          .kv_heads = p.kv_heads,
          .gqa_heads = p.group(),
          .max_queries = p.max_queries,
          .max_keys = p.max_keys,
          .extra_keys = p.extra.keys,
          .scale = p.scale,
          .softcap = p.softcap,
          .before = p.before,
          .after = p.after,
          .q_start = p.q_start,
          .splits = 1,
          .tiles = 0,
          .slices = 1,
          .rows_per_query = p.group(),
          .pass_start = 0,
          .pass_end = 0,
          .writes_carry = 0,
          .q = launcher.rows(p.q),
          .segments = {{launcher.rows(p.k), launcher.rows(p.v), launcher.array(p.indices),
                        p.index_count},
                       {launcher.rows(p.extra.k), launcher.rows(p.extra.v),
                        launcher.array(p.extra.indices), p.extra.index_count}},
          .out = launcher.rows(p.out, Access::write),
          .lse = launcher.array(p.lse, Access::write),
          .partials = {},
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
          .v_bias = launcher.array(p.qkv_bias.v),
          .fault_word = nullptr,
          .block_mask = {launcher.array(p.block_mask.blocks), launcher.array(p.block_mask.bits),
                         p.block_mask.blocks.dtype == boolean, p.block_mask.block_heads.value(),
                         p.block_mask.block_queries.value(), p.block_mask.block_keys.value(),
                         p.block_mask.partial_blocks}};
}

void search_faults(const Backend& backend, const Problem& p, const Context& context) {
  if (!p.q_offsets && !p.kv_offsets && !p.kv_lengths && !p.lists_keys()) return;
  Launcher launcher(backend, p.device, context);
  kernels::Attention a = arguments_of(p, launcher);
  // Metal builds a pipeline for each set of features, so those that the search ignores are dropped.
  using enum kernels::Option;
  const uint32_t relevant = bit_of(q_offsets) | bit_of(kv_offsets) | bit_of(kv_lengths) |
                            bit_of(q_start) | bit_of(q_starts) | bit_of(indices) | bit_of(extra);
  a.features = {a.features.options & relevant, 0, 0, Format::any, Format::any, Format::any};
  // An empty batch still has one offset.
  const int sequences = std::max(p.batch, 1);
  if (p.lists_keys())
    a.slices = clamp(std::min(p.expected_queries, kMaxCount / sequences), 1, kMostSearchSlices);
  a.fault_word = launcher.fault_word();
  launcher.launch("search_faults", a, {sequences * a.slices, kSearchThreads, 16});
}

}  // namespace foveal::shader
