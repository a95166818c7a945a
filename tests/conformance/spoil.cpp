#include "conformance/spoil.hpp"

#include <algorithm>

#include "core/validate.hpp"
#include "reference/reference.hpp"

namespace foveal::verify {
namespace {

using enum DType;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

float draw_poison(Random& random) { return random.pick({kNan, kNan, kInfinity, -kInfinity}); }

/// Spoils keys and values: all that no row sees, and the two that the fewest rows see.
void spoil_cache(const Problem& p, const Sequence& s, int kv_head, Random& random) {
  std::vector<int> viewers(s.keys);
  for (int query = 0; query < s.queries; ++query) {
    for (int head = kv_head * p.group(); head < (kv_head + 1) * p.group(); ++head) {
      for (const int key : keys_seen(p, s, query, head)) ++viewers[key];
    }
  }
  const int operands = random.pick({1, 2, 2, 3});
  const auto spoil_key = [&](int key) {
    const Slot slot = key_slot(p, s, key);
    if ((operands & 1) != 0) spoil(p.k, slot, kv_head, p.d, viewers[key] > 0, random);
    if ((operands & 2) != 0) spoil(p.v, slot, kv_head, p.dv, viewers[key] > 0, random);
  };
  std::vector<std::pair<int, int>> rarely_seen;
  // The entries of pages before the window are garbage, and may name the pages of others.
  const int page = p.k.token_count;
  const int first = p.page_table ? window_of(p, s, 0).lo / page * page : 0;
  for (int key = first; key < s.keys; ++key) {
    if (viewers[key] == 0) spoil_key(key);
    if (viewers[key] > 0 && 2 * viewers[key] <= s.queries * p.group()) {
      rarely_seen.emplace_back(viewers[key], key);
    }
  }
  std::ranges::sort(rarely_seen);
  if (rarely_seen.size() > 2) rarely_seen.resize(2);
  for (const auto& [count, key] : rarely_seen) spoil_key(key);
}

/// Spoils a key of the second segment that the first query lists.
void spoil_extra(const Problem& p, const Sequence& s, Random& random) {
  const int key = extra_key(p.extra, query_slot(p, s, 0), 0);
  if (key < 0) return;
  const Slot slot = extra_slot(p.extra, s, key);
  if (random.chance(0.3F)) spoil(p.extra.k, slot, 0, p.d, true, random);
  spoil(p.extra.v, slot, 0, p.dv, true, random);
}

/// Spoils the bias of every key that something else hides.
void spoil_bias(const Problem& p, const Sequence& s, Random& random) {
  Problem unbiased = p;
  unbiased.bias = {};
  for (int head = 0; head < p.heads; ++head) {
    for (int query = 0; query < s.queries; ++query) {
      std::vector<char> is_seen(s.keys);
      for (const int key : keys_seen(unbiased, s, query, head)) is_seen[key] = 1;
      const float poison = draw_poison(random);
      for (int key = 0; key < s.keys; ++key) {
        if (is_seen[key] == 0)
          store_number(p.bias.at(s.index, head, query, key), p.bias.dtype, poison);
      }
    }
  }
}

}  // namespace

void spoil(const Rows& rows, Slot slot, int head, int width, bool is_seen, Random& random) {
  const float poison = is_seen && is_quantized(rows.dtype) ? kNan : draw_poison(random);
  std::byte* row = rows.row(slot, head);
  const int channel = random.between(0, width - 1);
  if (is_blocked(rows.dtype)) return store(row, to_f16(poison));
  if (has_scale_bytes(rows.dtype)) return store(rows.scale_at(slot, head, 0), kPoison);
  if (rows.dtype == fp8_ds_mla) {
    return random.chance(0.5F) ? store(row + channel % kLatentChannels, kPoison)
                               : store(row + ds_mla_offset(0), poison);
  }
  if (rows.dtype == fp8) {
    if (!rows.scales || rows.scales.strides[1] == 0 || random.chance(0.5F)) {
      return store(row + channel * rows.channel_stride, kPoison);
    }
    return store(rows.scales.at(slot.outer, slot.token, head, 0), poison);
  }
  const bool whole = (is_seen && std::isinf(poison)) || random.chance(0.5F);
  for (int c = whole ? 0 : channel; c < (whole ? width : channel + 1); ++c) {
    store_number(row + c * rows.channel_stride, rows.dtype, width < 16 ? kNan : poison);
  }
}

void share_pages(const Sample& sample, int leader, int follower, int keys) {
  const Case& c = sample.spec;
  const Tensor& table = *sample.call.page_table;
  const int pages = std::min({keys, c.keys_of(leader), c.keys_of(follower)}) / c.page;
  for (int page = 0; page < pages; ++page) {
    store(address_of(table, {follower, page}), load<int32_t>(address_of(table, {leader, page})));
  }
}

void spoil_hidden(Sample& sample) {
  const Problem p = validate(sample.call);
  Random random(sample.spec.seed);
  // A broadcast cache shows each key to every sequence.
  if (sample.spec.kv_layout == Layout::broadcast) return;
  for (int index = 0; index < p.batch; ++index) {
    const Sequence s = sequence_of(p, index);
    if (s.queries == 0) continue;
    for (int kv_head = 0; kv_head < p.kv_heads; ++kv_head) spoil_cache(p, s, kv_head, random);
    if (p.extra.index_count > 0 && s.queries > 1) spoil_extra(p, s, random);
    if (sample.spec.bias == "bhqk") spoil_bias(p, s, random);
  }
}

void ask_for_quantized_output(Sample& sample, DType format, ScaleOrder order) {
  Call& call = sample.call;
  call.out_format = format;
  const auto like = [&](const Tensor& layout, Layout how) {
    return sample.memory.output(layout.dtype, {layout.sizes().begin(), layout.sizes().end()}, how);
  };
  const Tensor layout = result_layout(call);
  call.out = like(layout, sample.spec.out_layout);
  call.out_scales =
      like(scales_layout(layout, order),
           order == ScaleOrder::plain ? sample.spec.option_layout : Layout::contiguous);
  if (format != DType::nvfp4) return;
  call.out_global_scale = sample.memory.input(DType::f32, {});
  fill(*call.out_global_scale, 300);
}

}  // namespace foveal::verify
