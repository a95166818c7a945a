#include "webgpu/pass.hpp"

#include <algorithm>

#include "core/backend.hpp"

namespace foveal::webgpu {
namespace {

int padded_channels(const Problem& p) { return round_up(p.dv, kOctet); }

std::array<Range, 3> query_ranges_of(const Problem& p, const Box& box) {
  const Range heads{box.kv_heads.lo * p.group() + box.members.lo,
                    (box.kv_heads.hi - 1) * p.group() + box.members.hi};
  if (p.q_offsets) return {kOnly, box.tokens, heads};
  return {box.sequences, box.queries, heads};
}

std::array<uint32_t, 2> words_of(int64_t x) {
  return {static_cast<uint32_t>(x), static_cast<uint32_t>(static_cast<uint64_t>(x) >> 32)};
}

void set_grid(Launch& launch, const Pass& pass) {
  const auto& [tile_rows, step_keys, slices, splits, split_keys, lanes] = pass.grid;
  const Box& box = pass.box;
  launch.set("tile_rows", tile_rows);
  launch.set("step_keys", step_keys);
  launch.set("split_keys", split_keys);
  launch.set("slices", static_cast<uint32_t>(slices));
  launch.set("splits", static_cast<uint32_t>(splits));
  launch.set("lanes", static_cast<uint32_t>(lanes));
  const int64_t packed = pass.packed_tiles();
  launch.set("tiles", static_cast<uint32_t>(packed > 0 ? packed : pass.tiles_per_sequence()));
  launch.set("packs_tiles", packed > 0);
  launch.set("kv_heads", static_cast<uint32_t>(box.kv_heads.size()));
  launch.set("first_kv_head", box.kv_heads.lo);
  launch.set("first_sequence", box.sequences.lo);
  launch.set("end_sequence", box.sequences.hi);
  launch.set("bound_queries", box.queries);
  launch.set("bound_tokens", box.tokens);
  launch.set("bound_pages", box.pages);
  launch.set("bound_keys", pass.problem.page_table ? Range{0, kMaxCount} : box.keys);
}

void set_sequences(Launch& launch, const Problem& p, const Box& box) {
  launch.set("batch", p.batch);
  launch.set("heads_per_kv_head", p.group());
  launch.set("first_member", box.members.lo);
  launch.set("gqa_heads", box.members.size());
  launch.set("max_queries", p.max_queries);
  launch.set("max_keys", p.max_keys);
  launch.set("query_tokens", p.q.token_count);
  launch.set("key_tokens", p.k.token_count);
  launch.set("page_count", p.k.outer_count);
  const Range with_end{box.sequences.lo, std::min(box.sequences.hi, p.batch) + 1};
  const Range listed{0, ceil_div(p.max_keys, std::max(p.k.token_count, 1))};
  launch.set("q_offsets", {p.q_offsets, {with_end}});
  launch.set("kv_offsets", {p.kv_offsets, {with_end}});
  launch.set("kv_lengths", {p.kv_lengths, {box.sequences}});
  launch.set("page_table", {p.page_table, {box.sequences, listed}});
}

void set_visibility(Launch& launch, const Pass& pass) {
  const Problem& p = pass.problem;
  const auto [outer, tokens, heads] = pass.query_ranges();
  launch.set("has_q_start", p.has_q_start);
  launch.set("q_start", static_cast<float>(p.q_start));
  launch.set("window_start", words_of(p.q_start - p.before));
  launch.set("window_end", words_of(p.q_start + p.after + 1));
  launch.set("q_starts", {p.q_starts, {pass.box.sequences}});
  launch.set("key_ranges", {p.key_ranges, {outer, tokens, Range{0, 2}}});
  launch.set("index_count", p.index_count);
  launch.set("indices", {p.indices, {outer, tokens, Range{0, p.index_count}}});
}

void set_block_mask(Launch& launch, const MaskBlocks& mask, Range sequences, Range heads,
                    Range queries, Range keys) {
  const auto blocks = [](Range range, const Divisor& size) {
    return range.size() <= 0 ? Range{}
                             : Range{size.quotient(range.lo), size.quotient(range.hi - 1) + 1};
  };
  launch.set("mask_blocks", {mask.blocks,
                             {sequences, blocks(heads, mask.block_heads),
                              blocks(queries, mask.block_queries), blocks(keys, mask.block_keys)}});
  launch.set("mask_bits", {mask.bits,
                           {Range{0, mask.partial_blocks}, Range{0, mask.block_queries.value()},
                            Range{0, ceil_div(mask.block_keys.value(), kWordKeys)}}});
  launch.set("blocks_are_flags", mask.blocks.dtype == DType::boolean);
  launch.set("block_heads", mask.block_heads.value());
  launch.set("block_queries", mask.block_queries.value());
  launch.set("block_keys", mask.block_keys.value());
  launch.set("partial_blocks", static_cast<uint32_t>(mask.partial_blocks));
}

void set_scores(Launch& launch, const Pass& pass) {
  const Problem& p = pass.problem;
  const Box& box = pass.box;
  const Range heads = pass.query_ranges()[2];
  const Range keys = p.page_table || p.kv_offsets ? Range{0, p.max_keys} : box.keys;
  launch.set("scale", p.scale);
  launch.set("softcap", p.softcap);
  launch.set("alibi", {p.alibi, {heads}});
  Region bias(p.bias, {box.sequences, heads, box.queries, keys});
  bias.leads = true;
  launch.set("bias", bias);
  launch.set("mask", {p.mask, {box.sequences, heads, box.queries, keys}});
  set_block_mask(launch, p.block_mask, box.sequences, heads, box.queries, keys);
  launch.set("q_bias", {p.qkv_bias.q, {heads, Range{0, p.d}}});
  launch.set("k_bias", {p.feels_key_bias() ? p.qkv_bias.k : View<2>{}, {box.kv_heads, {0, p.d}}});
}

void set_caches(Launch& launch, const Pass& pass) {
  const Problem& p = pass.problem;
  const Box& box = pass.box;
  const Range outer = p.page_table || p.kv_offsets ? box.pages : box.sequences;
  launch.set("k", p.k, p.d, {outer, box.keys, box.kv_heads}, kK);
  launch.set("v", p.v, p.dv, {outer, box.keys, box.kv_heads}, kV);

  const Extra& extra = p.extra;
  const auto [query_outer, tokens, heads] = pass.query_ranges();
  const std::array ranges{extra.is_pooled ? Range{0, extra.k.outer_count} : box.sequences,
                          Range{0, extra.k.token_count}, box.kv_heads};
  launch.set("extra_k", extra.k, p.d, ranges, kSide);
  launch.set("extra_v", extra.v, p.dv, ranges, kSide);
  launch.set("extra_indices", {extra.indices, {query_outer, tokens, Range{0, extra.index_count}}});
  launch.set("extra_count", extra.index_count);
  launch.set("extra_keys", extra.keys);
  launch.set("extra_is_pooled", extra.is_pooled);
}

Region stats_of(const Partials& partials, const std::array<Range, 3>& rows) {
  return {partials.stats, {rows[0], rows[1], rows[2], Range{0, 2 * partials.count}}};
}

void set_rows(Launch& launch, const Pass& pass) {
  const Problem& p = pass.problem;
  const std::array ranges = pass.query_ranges();
  if (pass.from != nullptr) {
    launch.set("q", pass.from->outputs, pass.from->count * padded_channels(p), ranges, kQ);
    launch.set("stats", stats_of(*pass.from, ranges), kK);
  } else {
    launch.set("q", p.q, p.d, ranges, kQ);
  }
  const bool is_final = pass.to == nullptr;
  launch.set("out", is_final ? p.out : pass.to->outputs,
             is_final ? p.dv : pass.to->count * padded_channels(p), ranges, kOut);
  launch.set("lse", is_final ? Region(p.lse, ranges) : stats_of(*pass.to, ranges), kAux);
  launch.set("sinks", {is_final ? p.sinks : View<1>{}, {ranges[2]}});
  launch.set("v_bias", {is_final ? p.qkv_bias.v : View<2>{}, {pass.box.kv_heads, {0, p.dv}}});
  launch.set("dv", static_cast<uint32_t>(p.dv));
  launch.set("writes_partials", !is_final);
  launch.set("first_partial", static_cast<uint32_t>(pass.first_partial));
}

}  // namespace

Partials partials_at(std::byte* memory, const Problem& p, const Box& box, int count) {
  if (count == 0) return {};
  const auto [outer, tokens, heads] = query_ranges_of(p, box);
  const int64_t per_outer = int64_t{tokens.size()} * heads.size();
  const int64_t first = outer.lo * per_outer + int64_t{tokens.lo} * heads.size() + heads.lo;
  const int64_t output_bytes = int64_t{count} * padded_channels(p) * 4;
  const int64_t stats_bytes = int64_t{count} * 8;
  const auto aligned = [&](int64_t row_bytes) {
    return round_up<int64_t>(outer.size() * per_outer * row_bytes, kWorkspaceAlignment);
  };
  return {.outputs = {.data = memory - first * output_bytes,
                      .outer_stride = per_outer * output_bytes,
                      .token_stride = heads.size() * output_bytes,
                      .head_stride = output_bytes,
                      .channel_stride = 4,
                      .scales = {}},
          .stats = {memory + aligned(output_bytes) - first * stats_bytes,
                    {per_outer * stats_bytes, heads.size() * stats_bytes, stats_bytes, 4},
                    DType::f32,
                    true},
          .count = count,
          .bytes = aligned(output_bytes) + aligned(stats_bytes)};
}

int64_t Pass::tiles_per_sequence() const {
  const int64_t queries = std::min(box.queries.size(), box.tokens.size());
  return ceil_div<int64_t>(queries * box.members.size(), grid.tile_rows);
}

int64_t Pass::packed_tiles() const {
  const int64_t packed =
      int64_t{box.tokens.size()} * box.members.size() / grid.tile_rows + box.sequences.size();
  return problem.q_offsets && packed < tiles_per_sequence() * box.sequences.size() ? packed : 0;
}

int64_t Pass::tiles() const {
  const int64_t packed = packed_tiles();
  return (packed > 0 ? packed : tiles_per_sequence() * box.sequences.size()) * box.kv_heads.size();
}

std::array<Range, 3> Pass::query_ranges() const { return query_ranges_of(problem, box); }

Launch Pass::launch(Kernel kernel) const {
  return launch(std::move(kernel), tiles() * grid.slices * grid.splits);
}

Launch Pass::launch(Kernel kernel, int64_t workgroups) const {
  Launch launch(std::move(kernel), workgroups);
  set_grid(launch, *this);
  set_sequences(launch, problem, box);
  set_visibility(launch, *this);
  set_scores(launch, *this);
  set_caches(launch, *this);
  set_rows(launch, *this);
  return launch;
}

std::byte* unplaced_memory() { return reinterpret_cast<std::byte*>(kWorkspaceAlignment); }

int64_t beyond_workspace(int64_t bytes, const Facts& facts) {
  constexpr int64_t kBudget = int64_t{256} << 20;
  return std::max<int64_t>(bytes - std::min(kBudget, bindable_bytes(facts)), 0);
}

Box whole_of(const Problem& p) {
  return {.sequences = {0, p.batch},
          .queries = {0, p.max_queries},
          .tokens = {0, p.q.token_count},
          .kv_heads = {0, p.kv_heads},
          .members = {0, p.group()},
          .pages = {0, p.k.outer_count},
          .keys = {0, p.k.token_count}};
}

bool has_vectors(const Rows& rows, int channels) {
  const uint64_t offsets = reinterpret_cast<std::uintptr_t>(rows.data) | rows.outer_stride |
                           rows.token_stride | rows.head_stride;
  return is_float(rows.dtype) && rows.has_adjacent_channels() && channels % kOctet == 0 &&
         offsets % 16 == 0;
}

bool has_fast_formats(const Problem& p) {
  const auto is_fast = [](const Rows& cache, int channels) {
    return is_blocked(cache.dtype) || has_vectors(cache, channels);
  };
  // K and V of two float types take the slow loads, as each pair would be one more kernel to
  // compile.
  const bool is_usual = p.k.dtype == p.v.dtype || is_blocked(p.k.dtype) || is_blocked(p.v.dtype);
  return is_usual && has_vectors(p.q, p.d) && has_vectors(p.out, p.dv) && is_fast(p.k, p.d) &&
         is_fast(p.v, p.dv);
}

bool has_bias_vectors(const Problem& p) {
  const int64_t element = stride_bytes(p.bias.dtype);
  const auto& [sequence, head, query, key] = p.bias.strides;
  const uint64_t offsets = reinterpret_cast<std::uintptr_t>(p.bias.data) | sequence | head | query;
  const int keys = p.page_table || p.kv_offsets ? p.max_keys : p.k.token_count;
  return p.bias && key == element && offsets % (4 * element) == 0 && keys > 0 && keys % 4 == 0;
}

Problem output_of(const Problem& p) {
  Problem bare;
  bare.batch = p.batch;
  bare.heads = p.heads;
  bare.kv_heads = p.kv_heads;
  bare.dv = p.dv;
  bare.max_queries = p.max_queries;
  bare.q.token_count = p.q.token_count;
  bare.q_offsets = p.q_offsets;
  bare.out = p.out;
  bare.lse = p.lse;
  bare.sinks = p.sinks;
  bare.qkv_bias.v = p.qkv_bias.v;
  bare.batch_invariant = p.batch_invariant;
  return bare;
}

}  // namespace foveal::webgpu
