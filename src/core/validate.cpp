#include "core/validate.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "core/argument.hpp"
#include "core/backward.hpp"
#include "core/fail.hpp"
#include "core/validate_block_mask.hpp"

namespace foveal {
namespace {

using enum DType;
constexpr int64_t kAny = Argument::kAny;

void read_queries(const Call& call, Problem& p) {
  const Argument q("q", call.q, p.device);
  q.expect_dtype({f32, f16, bf16, fp8});
  if (call.q_offsets) {
    q.expect_shape({kAny, kAny, kAny}, "[total_q, h, d] with q_offsets");
    const Argument offsets("q_offsets", *call.q_offsets, p.device);
    offsets.expect_dtype({i32}).expect_shape({kAny}, "[b + 1]");
    if (offsets.size(0) == 0) bad_value("q_offsets is empty, expected b + 1 entries");
    p.q_offsets = offsets.view<1>();
    p.batch = offsets.size(0) - 1;
  } else {
    q.expect_shape({kAny, kAny, kAny, kAny}, "[b, sq, h, d], or [total_q, h, d] with q_offsets");
    p.batch = q.size(0);
  }
  p.q = q.cache_rows("q_scales", call.q_scales);
  p.heads = q.size(-2);
  p.d = q.head_size();
  p.max_queries = p.expected_queries = p.q.token_count;
  if (!call.max_q) return;
  const int64_t least = call.q_offsets ? 0 : p.max_queries;
  if (*call.max_q < least) bad_value("max_q is {}, expected at least {}", *call.max_q, least);
  p.expected_queries = static_cast<int>(std::min<int64_t>(*call.max_q, p.max_queries));
}

void read_key_layout(const Call& call, const Argument& k, Problem& p) {
  if (call.page_table) {
    if (call.kv_offsets) bad_value("page_table and kv_offsets are both given, expected only one");
    if (!call.kv_lengths) bad_value("page_table is given without kv_lengths, expected both");
    k.expect_shape({kAny, kAny, kAny, p.d}, "[pages, page, hkv, d]");
    if (k.size(1) == 0) bad_value("k has page size 0, expected at least 1");
    const Argument table("page_table", *call.page_table, p.device);
    p.page_table = table.expect_dtype({i32}).expect_shape({p.batch, kAny}, "[b, n]").view<2>();
    const int64_t capacity = k.size(0) == 0 ? 0 : int64_t{table.size(1)} * k.size(1);
    if (capacity > kMaxCount) {
      bad_value("page_table has room for {} keys a sequence, expected at most {}", capacity,
                kMaxCount);
    }
    p.max_keys = static_cast<int>(capacity);
  } else if (call.kv_offsets) {
    k.expect_shape({kAny, kAny, p.d}, "[total_k, hkv, d]");
    const Argument offsets("kv_offsets", *call.kv_offsets, p.device);
    p.kv_offsets = offsets.expect_dtype({i32}).expect_shape({p.batch + 1}, "[b + 1]").view<1>();
    p.max_keys = k.size(0);
  } else {
    k.expect_shape({p.batch, kAny, kAny, p.d}, "[b, sk, hkv, d]");
    p.max_keys = k.size(1);
  }
  if (call.kv_lengths) {
    const Argument lengths("kv_lengths", *call.kv_lengths, p.device);
    p.kv_lengths = lengths.expect_dtype({i32}).expect_shape({p.batch}, "[b]").view<1>();
  }
}

void expect_cache_dtype(const Argument& cache, const Problem& p) {
  if (p.q.dtype == f32) {
    cache.expect_dtype({f32, f16, bf16, fp8, q8_0, q4_0, nvfp4, fp8_bf16, fp8_ds_mla});
  } else {
    cache.expect_dtype({float_dtype(p.q.dtype), fp8, q8_0, q4_0, nvfp4, fp8_bf16, fp8_ds_mla});
  }
}

void read_keys_and_values(const Call& call, Problem& p) {
  const Argument k("k", call.k, p.device);
  const Argument v("v", call.v, p.device);
  for (const Argument& cache : {k, v}) expect_cache_dtype(cache, p);
  read_key_layout(call, k, p);
  std::array like_k = call.k.shape;
  like_k[call.k.rank - 1] = kAny;
  v.expect_shape(std::span(like_k.data(), call.k.rank), "k's shape up to the last axis");
  p.dv = v.head_size();
  p.kv_heads = k.size(-2);
  if (p.kv_heads == 0 || p.heads == 0 || p.heads % p.kv_heads != 0) {
    bad_value("q has {} heads, expected a positive multiple of k's {} heads", p.heads, p.kv_heads);
  }
  p.k = k.cache_rows("k_scales", call.k_scales, call.k_global_scale);
  p.v = v.cache_rows("v_scales", call.v_scales, call.v_global_scale);
}

/// An int32 array with `last` entries for each query.
Argument per_query(std::string_view name, const Tensor& tensor, int64_t last, const Problem& p) {
  Argument argument(name, tensor, p.device);
  argument.expect_dtype({i32});
  if (p.q_offsets) return argument.expect_shape({p.q.token_count, last}, "[total_q, n]");
  return argument.expect_shape({p.batch, p.q.token_count, last}, "[b, sq, n]");
}

void read_extra(const Segment& extra, Problem& p) {
  if (p.alibi || p.bias) {
    bad_value("extra is given with {}, expected only one: its keys have no positions",
              p.alibi ? "alibi" : "bias");
  }
  const Argument k("extra's k", extra.k.data, p.device);
  const Argument v("extra's v", extra.v.data, p.device);
  for (const Argument& cache : {k, v}) expect_cache_dtype(cache, p);
  if (p.kv_offsets) {
    k.expect_shape({kAny, p.kv_heads, p.d}, "[total, hkv, d]");
  } else if (p.page_table) {
    k.expect_shape({kAny, kAny, p.kv_heads, p.d}, "[pages, page, hkv, d]");
  } else {
    k.expect_shape({p.batch, kAny, p.kv_heads, p.d}, "[b, n, hkv, d]");
  }
  std::array like_k = extra.k.data.shape;
  like_k[extra.k.data.rank - 1] = p.dv;
  v.expect_shape(std::span(like_k.data(), extra.k.data.rank), "its k's shape with v's head size");
  const bool is_pooled = p.kv_offsets || p.page_table;
  const int64_t keys = int64_t{is_pooled ? k.size(-4) : 1} * k.size(-3);
  if (keys > kMaxCount) bad_value("extra has {} keys, expected at most {}", keys, kMaxCount);
  const Argument indices = per_query("extra's indices", extra.indices, kAny, p);
  p.extra = {.k = k.cache_rows("extra's k scales", extra.k.scales, extra.k.global_scale),
             .v = v.cache_rows("extra's v scales", extra.v.scales, extra.v.global_scale),
             .indices = indices.view<3>(),
             .index_count = indices.size(-1),
             .keys = static_cast<int>(keys),
             .is_pooled = is_pooled};
}

/// Brings the window and a scalar `q_start` into the range of `kUnbounded`. What a position loses
/// to that, the window side that reaches back to the keys loses too.
void read_window(const Call& call, Problem& p) {
  const int64_t* position = std::get_if<int64_t>(&call.q_start);
  p.has_q_start = position != nullptr;
  if (p.has_q_start) p.q_start = clamp(*position, -kUnbounded / 2, kUnbounded / 2);
  if (call.window) {
    const auto [before, after] = *call.window;
    if (before < 0 || after < 0) {
      bad_value("window is ({}, {}), expected (before, after) of at least 0", before, after);
    }
    const int64_t lost = p.has_q_start ? *position - p.q_start : 0;
    p.before = clamp<int64_t>(before - std::max<int64_t>(lost, 0), 0, kUnbounded);
    p.after = clamp<int64_t>(after + std::min<int64_t>(lost, 0), 0, kUnbounded);
  }
  if (call.causal) p.after = 0;
}

void read_visibility(const Call& call, Problem& p) {
  read_window(call, p);
  if (const auto* positions = std::get_if<Tensor>(&call.q_start)) {
    const Argument q_start("q_start", *positions, p.device);
    p.q_starts = q_start.expect_dtype({i32}).expect_shape({p.batch}, "[b]").view<1>();
  }
  if (call.key_ranges) p.key_ranges = per_query("key_ranges", *call.key_ranges, 2, p).view<3>();
  if (call.indices) {
    const Argument indices = per_query("indices", *call.indices, kAny, p);
    p.indices = indices.view<3>();
    p.index_count = indices.size(-1);
  }
}

struct ScoreAxes {
  int64_t queries;
  int64_t keys;
};

/// What a bias or mask with `rows` rows has to have. Packed arrays have no capacity of their own.
ScoreAxes score_axes(int64_t rows, const Call& call, const Problem& p) {
  ScoreAxes axes{p.q_offsets ? call.max_q.value_or(kAny) : p.max_queries,
                 p.kv_offsets ? kAny : p.max_keys};
  if (call.max_q == rows) axes.queries = rows;
  if (call.page_table) axes.keys = call.page_table->shape[1] * p.k.token_count;
  return axes;
}

void limit_lengths(int queries, int keys, Problem& p) {
  p.max_queries = std::min(p.max_queries, queries);
  p.expected_queries = std::min(p.expected_queries, queries);
  p.max_keys = std::min(p.max_keys, keys);
}

View<4> per_score(const Argument& argument, const Call& call, Problem& p) {
  const auto [queries, keys] = score_axes(argument.size(-2), call, p);
  argument.expect_broadcast(std::array<int64_t, 4>{p.batch, p.heads, queries, keys},
                            "[b, h, sq, sk]");
  const auto limit = [&](int axis) {
    return argument.size(axis) == 1 ? kMaxCount : argument.size(axis);
  };
  limit_lengths(limit(-2), limit(-1), p);
  return argument.view<4>();
}

void read_blocks(const BlockMask& mask, const Call& call, Problem& p) {
  if (call.mask) bad_value("mask and block_mask are both given, expected only one");
  p.block_mask = read_block_mask(mask, p.device, "q");
  const auto [queries, keys] = score_axes(mask.queries, call, p);
  const auto expect = [](std::string_view what, int64_t given, int64_t wanted) {
    if (wanted == kAny || given == wanted) return;
    bad_value("block_mask was made for {} {}, expected the call's {}", given, what, wanted);
  };
  expect("queries", mask.queries, queries);
  expect("keys", mask.keys, keys);
  if (mask.blocks.shape[0] != 1) expect("sequences", mask.blocks.shape[0], p.batch);
  const auto heads = static_cast<int>(mask.blocks.shape[1]);
  if (heads == 0 || p.heads % heads != 0) {
    bad_value("block_mask was made for {} heads, expected a divisor of q's {}", heads, p.heads);
  }
  p.block_mask.block_heads = Divisor(p.heads / heads);
  limit_lengths(static_cast<int>(mask.queries), p.block_mask.keys, p);
}

/// Like a dense mask, it gives packed queries a capacity.
void read_tree_mask(const Tensor& tensor, Problem& p) {
  const Argument tree("tree_mask", tensor, p.device);
  const int64_t batch = tree.size(-3) == 1 ? 1 : p.batch;
  const int drafts = p.q_offsets ? tree.size(-1) : p.max_queries;
  tree.expect_dtype({boolean});
  if (tensor.rank == 2) {
    tree.expect_shape({drafts, drafts}, "[sq, sq]");
  } else {
    tree.expect_shape({batch, drafts, drafts}, "[b, sq, sq]");
  }
  if (p.alibi || p.before < p.max_keys) {
    bad_value(
        "tree_mask is given with {}, which goes by a draft's place in the cache and not by its "
        "depth: give each draft its own {}",
        p.alibi ? "alibi" : "window", p.alibi ? "bias" : "key_ranges");
  }
  p.max_queries = std::min(p.max_queries, drafts);
  p.expected_queries = std::min(p.expected_queries, drafts);
  p.tree_mask = tree.view<3>();
}

/// Kernels divide the scores or the scale by the cap, and the quotient has to stay a normal f32.
/// A cap too large for that leaves every score below 2^28, or below 2^88 at usual scales, as it is
/// in f32, and so counts as none. Under a cap of 2^-30 or less, every exp(score) is 1.
float usable_softcap(float softcap, float scale) {
  const float too_large = clamp(0x1p100F * std::abs(scale), 0x1p40F, 0x1p100F);
  return softcap >= too_large ? 0 : std::max(softcap, 0x1p-30F);
}

void read_scores(const Call& call, Problem& p) {
  p.scale = static_cast<float>(call.scale.value_or(1 / std::sqrt(p.d)));
  if (!std::isfinite(p.scale))
    bad_value("scale is {}, expected a finite f32", call.scale.value_or(0));
  if (call.softcap) {
    p.softcap = static_cast<float>(*call.softcap);
    if (!std::isnormal(p.softcap) || p.softcap < 0) {
      bad_value("softcap is {}, expected a finite f32 above 0", *call.softcap);
    }
    p.softcap = usable_softcap(p.softcap, p.scale);
  }
  const DType narrow = float_dtype(p.q.dtype);
  const auto per_head = [&](std::string_view name, const Tensor& tensor) {
    const Argument argument(name, tensor, p.device);
    return argument.expect_dtype({f32, narrow}).expect_shape({p.heads}, "[h]").view<1>();
  };
  if (call.alibi) p.alibi = per_head("alibi", *call.alibi);
  if (call.sinks) p.sinks = per_head("sinks", *call.sinks);
  if (call.bias) {
    p.bias = per_score(Argument("bias", *call.bias, p.device).expect_dtype({f32, narrow}), call, p);
  }
  if (call.mask) {
    p.mask = per_score(Argument("mask", *call.mask, p.device).expect_dtype({boolean}), call, p);
  }
  if (call.block_mask) read_blocks(*call.block_mask, call, p);
}

void read_qkv_bias(const QkvBias& bias, Problem& p) {
  const auto read = [&](std::string_view name, const std::optional<Tensor>& part, int heads,
                        int width, std::string_view axes) {
    if (!part) return View<2>{};
    if (p.extra) bad_value("extra is given with qkv_bias, expected only one");
    const Argument argument(name, *part, p.device);
    argument.expect_dtype({f32, float_dtype(p.q.dtype)}).expect_shape({heads, width}, axes);
    return argument.view<2>();
  };
  p.qkv_bias.q = read("qkv_bias's q", bias.q, p.heads, p.d, "[h, d]");
  p.qkv_bias.k = read("qkv_bias's k", bias.k, p.kv_heads, p.d, "[hkv, d]");
  p.qkv_bias.v = read("qkv_bias's v", bias.v, p.kv_heads, p.dv, "[hkv, dv]");
}

void read_dropout_seed(const Call& call, Problem& p) {
  if (const auto* words = std::get_if<Tensor>(&call.dropout_seed)) {
    const Argument seed("dropout_seed", *words, p.device);
    p.dropout.seed_words = seed.expect_dtype({i32}).expect_shape({2}, "[2]").view<1>();
  } else if (const auto* seed = std::get_if<int64_t>(&call.dropout_seed)) {
    p.dropout.seed = {static_cast<uint32_t>(*seed), static_cast<uint32_t>(*seed >> 32)};
  } else {
    bad_value("dropout is given without dropout_seed, expected both");
  }
}

/// The probability is rounded to 16 bits, and only 1 drops everything.
void read_dropout(const Call& call, double probability, Problem& p) {
  if (std::isnan(probability) || probability < 0 || probability > 1) {
    bad_value("dropout is {}, expected a probability from 0 to 1", probability);
  }
  if (probability == 0) return;
  read_dropout_seed(call, p);
  if (const Features others = Features::used_by(p) - kDifferentiable; !others.empty()) {
    fail(ErrorKind::unsupported, "there is no dropout with {}", fmt::join(others.names(), " or "));
  }
  constexpr int64_t kAll = 1 << 16;
  const int64_t dropped =
      std::min<int64_t>(std::llround(probability * kAll), probability == 1 ? kAll : kAll - 1);
  if (dropped == 0) return;
  p.dropout.limit = static_cast<uint32_t>(dropped * kAll - 1);
  p.dropout.factor = dropped == kAll ? 0 : kAll / static_cast<float>(kAll - dropped);
}

/// The host can read its own offsets, and so needs no looser bound than the longest sequence.
void bound_packed_queries(Problem& p) {
  int longest = p.expected_queries;
  for (int index = 0; index < p.batch; ++index) {
    longest = std::max(longest, sequence_of(p, index).queries);
  }
  p.max_queries = p.expected_queries = longest;
}

Problem read_shapes(const Call& call) {
  Problem p;
  p.device = call.q.device;
  read_queries(call, p);
  read_keys_and_values(call, p);
  return p;
}

}  // namespace

Window Window::of(int64_t width) {
  if (width < 1) bad_value("window is {}, expected at least 1", width);
  return {width - 1, width - 1};
}

Tensor result_layout(const Call& call) { return output_layout(call, read_shapes(call)); }

Problem validate_inputs(const Call& call) {
  Problem p = read_shapes(call);
  read_visibility(call, p);
  read_scores(call, p);
  if (call.tree_mask) read_tree_mask(*call.tree_mask, p);
  if (call.extra) read_extra(*call.extra, p);
  read_qkv_bias(call.qkv_bias, p);
  p.batch_invariant = call.batch_invariant;
  if (call.dropout) read_dropout(call, *call.dropout, p);
  return p;
}

void finish_validation(const Call& call, Problem& p, Precision precision) {
  read_outputs(call, precision, p);
  if (p.device.kind != DeviceKind::cpu) return;
  check_index_values(p);
  if (p.q_offsets) bound_packed_queries(p);
}

Problem validate(const Call& call, Precision precision) {
  Problem p = validate_inputs(call);
  finish_validation(call, p, precision);
  return p;
}

}  // namespace foveal
