#include "verify/case.hpp"

#include <fmt/ranges.h>

namespace foveal::verify {
namespace {

template <class Enum>
std::string_view word_for(Enum value, std::initializer_list<std::string_view> words) {
  return std::data(words)[static_cast<size_t>(value)];
}

/// An empty word leaves the field out.
std::string field(std::string_view label, std::string_view word) {
  return word.empty() ? "" : fmt::format(" {}={}", label, word);
}

std::string field(std::string_view label, Layout layout) {
  return field(label, word_for(layout, {"", "transposed", "padded", "odd", "spread", "reversed",
                                        "broadcast"}));
}

std::string field(std::string_view label, const std::vector<int>& lengths) {
  constexpr size_t kShown = 10;
  const std::span shown(lengths.data(), std::min(lengths.size(), kShown));
  return field(label,
               fmt::format("{}{}", fmt::join(shown, ","), lengths.size() > kShown ? ",..." : ""));
}

template <class Number>
std::string field(std::string_view label, const std::optional<Number>& number) {
  return number ? fmt::format(" {}={}", label, *number) : "";
}

std::string flag(std::string_view label, bool set) { return set ? fmt::format(" {}", label) : ""; }

std::string describe_batch(const Case& c) {
  std::string line = flag("packed_q", c.packed_q) + field("q_lengths", c.q_lengths);
  if (c.padding != 0) line += fmt::format(" padding={}", c.padding);
  line += flag("max_q", c.max_q) + field("low_max_q", c.low_max_q);
  line += field("cache", word_for(c.cache, {"", "partial", "packed", "paged"}));
  if (c.cache == Cache::paged) line += fmt::format(" page={}", c.page);
  return line + field("k_lengths", c.k_lengths);
}

std::string describe_scores(const Case& c) {
  std::string line = flag("causal", c.causal);
  if (c.window) line += fmt::format(" window=({},{})", c.window->before, c.window->after);
  if (const std::optional<MaskedBlocks>& blocks = c.block_mask) {
    line += fmt::format(" block_mask={}x{}/{}", blocks->queries, blocks->keys, blocks->heads) +
            flag("by_sequence", blocks->differs_by_sequence) + flag("partial", blocks->has_partial);
  }
  return line + field("q_start", c.q_start) + flag("q_starts", c.q_starts) +
         field("ranges", word_for(c.ranges, {"", "random", "documents"})) +
         field("indices", c.indices) + field("extra", c.extra) + field("rotary", c.rotary) +
         field("mask", c.mask) + flag("tree_mask", c.tree_mask) + field("bias", c.bias) +
         field("qkv_bias", c.qkv_bias) + flag("narrow_options", c.narrow_options) +
         field("scale", c.scale) + field("softcap", c.softcap) + flag("alibi", c.alibi) +
         flag("sinks", c.sinks) + field("dropout", c.dropout) + flag("no_lse", !c.lse) +
         flag("batch_invariant", c.batch_invariant) + flag("rising", c.rising);
}

std::string describe_memory(const Case& c) {
  return field("q", c.q_layout) + field("kv", c.kv_layout) + field("out", c.out_layout) +
         field("options", c.option_layout) +
         field("sharing", word_for(c.sharing, {"", "interleaved", "v_in_k"})) +
         field("offset", c.offset == 0 ? "" : std::to_string(c.offset));
}

}  // namespace

std::string describe(const Case& c) {
  std::string line = fmt::format("seed={} b={} sq={} sk={} h={}/{} d={}/{} {}", c.seed, c.batch,
                                 c.queries, c.keys, c.heads, c.kv_heads, c.d, c.dv, name(c.dtype));
  if (c.k_dtype != c.dtype || c.v_dtype != c.dtype) {
    line += field("k", name(c.k_dtype)) + field("v", name(c.v_dtype));
  }
  line += field("scales", word_for(c.scales, {"", "tensor", "head", "token", "block"}));
  return line + describe_batch(c) + describe_scores(c) + describe_memory(c);
}

}  // namespace foveal::verify
