#include "cuda/tma/wide_rules.hpp"

#include <algorithm>
#include <utility>

#include "core/fail.hpp"

namespace foveal::cuda::wide {
namespace {

bool is_mixed(const Rows& rows) { return rows.dtype == DType::fp8_bf16; }

/// The length of each query's list: its extra keys, and its `indices` or else its window.
int64_t listed_places(const Problem& p) {
  const int64_t window =
      std::min<int64_t>(p.before, p.max_keys) + std::min<int64_t>(p.after, p.max_keys) + 1;
  return p.extra.index_count + (p.indices ? p.index_count : std::min<int64_t>(window, p.max_keys));
}

/// `misfit`, with what only this kernel takes.
Refusal misfit_here(Problem p) {
  if (is_mixed(p.k) != is_mixed(p.v) || (is_mixed(p.k) && !shares_all_values(p)))
    return "it reads fp8_bf16 only as one array that is both k and v";
  if (p.extra && (p.extra.k.dtype != p.k.dtype || p.extra.v.dtype != p.v.dtype)) {
    return "it needs the dtypes of k and v in extra too";
  }
  for (const auto& [label, rows] :
       {std::pair{"k", &p.k}, {"v", &p.v}, {"extra's k", &p.extra.k}, {"extra's v", &p.extra.v}}) {
    if (Refusal reason = misfit(label, *rows)) return reason;
    if (!is_mixed(*rows)) continue;
    if (p.q.dtype != DType::bf16 || p.d != kMaxDv || p.dv != kMaxDv) {
      return fmt::format("it reads fp8_bf16 only for bf16 queries of head size {}", kMaxDv);
    }
    if (rows->data != nullptr && rows->scales.strides[3] != 1)
      return "it needs adjacent scale bytes";
    *rows = p.q;
  }
  return misfit(p);
}

}  // namespace

Refusal beyond_limits(const Problem& p) {
  if (Refusal reason = misfit_here(p)) return reason;
  if (p.extra && listed_places(p) > kMaxCount)
    return fmt::format("it takes at most {} keys a query", kMaxCount);
  if (p.d > kMaxD || p.dv > kMaxDv) {
    return fmt::format("it needs head sizes up to {} and {}, not {} and {}", kMaxD, kMaxDv, p.d,
                       p.dv);
  }
  if (p.lists_keys() && (p.alibi || p.bias || p.mask || p.block_mask || p.tree_mask))
    return "it takes no alibi, bias or mask with indices or extra";
  return std::nullopt;
}

bool gathers(const Problem& p) {
  return p.lists_keys() || is_quantized(p.k.dtype) || box_keys(p, kKeys) < kLeastBoxKeys;
}

bool shares_all_values(const Problem& p) {
  const auto are_the_same = [](const Rows& k, const Rows& v) {
    return v.data == k.data && v.outer_stride == k.outer_stride &&
           v.token_stride == k.token_stride && v.head_stride == k.head_stride &&
           v.scales.data == k.scales.data && std::ranges::equal(v.scales.strides, k.scales.strides);
  };
  return shares_values(p) && are_the_same(p.k, p.v) && are_the_same(p.extra.k, p.extra.v);
}

Problem as_scheduled(Problem p) {
  if (!p.lists_keys()) return p;
  p.max_keys = static_cast<int>(listed_places(p));
  p.kv_offsets = p.kv_lengths = p.q_starts = {};
  p.page_table = {};
  p.key_ranges = {};
  p.before = p.after = kUnbounded;
  if (p.q_offsets) {
    p.q_offsets.strides[0] *= std::exchange(p.batch, 1);
    p.max_queries = p.expected_queries = p.q.token_count;
  }
  return p;
}

bool transforms_output(const Problem& p) {
  const OutRotation& r = p.out_rotation;
  const auto is_plain = [&](const View<3>& table) {
    return table.dtype == DType::f32 && table.strides[2] == sizeof(float);
  };
  const bool can_turn =
      r.pairs == kRotaryPairs && p.dv % kHalfChannels == 0 && is_plain(r.cos) && is_plain(r.sin);
  return (r.pairs == 0 || can_turn) &&
         (!is_quantized(p.out.dtype) || p.dv % kFp8OutputChannels == 0) && !misfit("out", p.out);
}

TmaArguments describe_for_gathering(const Problem& p, const Schedule& schedule) {
  Problem described = p;
  described.k.outer_count = described.v.outer_count = 0;
  TmaArguments arguments = describe(described, schedule, box_keys(p, kKeys));
  arguments.problem = p;
  return arguments;
}

}  // namespace foveal::cuda::wide
