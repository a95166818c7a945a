// Random values in exactly the places that a call may depend on. The rest stays poison.
#include <algorithm>

#include "core/sequence.hpp"
#include "core/validate.hpp"
#include "verify/sample.hpp"

namespace foveal::verify {
namespace {

/// How far rising scores climb. It is far past where a lazy rescaling has to happen.
constexpr float kRise = 40;
constexpr float kRisingQuery = 4;

/// Brings the root mean square of uniform random codes to about 1.
float random_scale(Random& random, float spread) { return random.uniform(0.6F, 1.2F) / spread; }

void fill_blocks(std::byte* row, DType dtype, int width, Random& random) {
  const int64_t block_bytes = row_bytes(dtype, kBlockChannels);
  for (std::byte* block = row; block < row + row_bytes(dtype, width); block += block_bytes) {
    const float scale = random_scale(random, dtype == DType::q8_0 ? 74.0F : 4.6F);
    store(block, to_f16(random.chance(0.5F) ? scale : -scale));
    for (int i = 2; i < block_bytes; i += 8) store(block + i, random.bits());
  }
}

void fill_fp8(const Rows& rows, Slot slot, int head, int width, Random& random) {
  // With scales, every code up to 448. Without, those up to 4.
  const int largest = rows.scales ? 0x7E : 0x48;
  for (int c = 0; c < width; ++c) {
    const auto code = static_cast<uint8_t>(random.between(0, largest) | (random.bits() & 0x80));
    store(rows.row(slot, head) + c * rows.channel_stride, code);
  }
  for (int block = 0; rows.scales && block < width / rows.channels_per_scale; ++block) {
    store(rows.scales.at(slot.outer, slot.token, head, block), random_scale(random, 100));
  }
}

void fill_row(const Rows& rows, Slot slot, int head, int width, Random& random) {
  std::byte* row = rows.row(slot, head);
  if (is_blocked(rows.dtype)) return fill_blocks(row, rows.dtype, width, random);
  if (is_packed(rows.dtype)) {
    // Blocks of different sizes show a scale that is read from the wrong place.
    std::vector<float> x(width);
    float size = 1;
    for (int c = 0; c < width; ++c) {
      if (c % block_channels(rows.dtype) == 0) size = random.pick({0.3F, 0.7F, 1.4F});
      x[c] = size * random.normal();
    }
    return encode_channels(rows, slot, head, 0, width, false, [&](int c) { return x[c]; });
  }
  if (rows.dtype == DType::fp8) return fill_fp8(rows, slot, head, width, random);
  for (int c = 0; c < width; ++c) {
    store_number(row + c * rows.channel_stride, rows.dtype, random.normal());
  }
}

void set_last_channel(const Rows& rows, Slot slot, int head, int width, float value) {
  store_number(rows.row(slot, head) + (width - 1) * rows.channel_stride, rows.dtype, value);
}

void fill_queries(const Case& c, const Problem& p, const Sequence& s, Random& random) {
  for (int query = 0; query < s.queries; ++query) {
    const Slot slot = query_slot(p, s, query);
    for (int head = 0; head < p.heads; ++head) {
      fill_row(p.q, slot, head, p.d, random);
      // Rows of one tile differ: some rise, some fall and some stay level.
      const float slope = random.pick({1.0F, 1.0F, 0.3F, 0.0F, -1.0F}) * kRisingQuery;
      if (c.rising) set_last_channel(p.q, slot, head, p.d, slope);
    }
  }
}

void fill_key_ranges(const Case& c, const Problem& p, const Sequence& s, Random& random) {
  const int document = random.between(1, std::max(s.keys, 1));
  for (int query = 0; query < s.queries; ++query) {
    const int position = std::max(s.keys - s.queries + query, 0);
    std::array range{position / document * document, (position / document + 1) * document};
    if (c.ranges == Ranges::random) {
      range = {random.between(-4, s.keys * 2 / 3), random.between(s.keys / 3, s.keys + 4)};
      if (random.chance(0.1F)) range = {garbage_integer(random), garbage_integer(random)};
    }
    const Slot slot = query_slot(p, s, query);
    for (int end = 0; end < 2; ++end)
      store(p.key_ranges.at(slot.outer, slot.token, end), range[end]);
  }
}

/// Returns which keys are listed.
std::vector<bool> fill_indices(const Problem& p, const Sequence& s, Random& random) {
  std::vector<bool> listed(s.keys);
  for (int query = 0; query < s.queries; ++query) {
    const Slot slot = query_slot(p, s, query);
    for (int n = 0; n < p.index_count; ++n) {
      const int key = random.chance(0.1F) ? -1 : random.between(-1, s.keys - 1);
      store(p.indices.at(slot.outer, slot.token, n), key);
      if (key >= 0) listed[key] = true;
    }
  }
  return listed;
}

void fill_cache(const Case& c, const Problem& p, const Sequence& s, Random& random) {
  const std::vector<bool> used =
      p.indices ? fill_indices(p, s, random) : std::vector<bool>(s.keys, true);
  const int passed_pages = p.page_table ? window_of(p, s, 0).lo / c.page : 0;
  for (int entry = 0; entry < passed_pages; ++entry) {
    store(p.page_table.at(s.index, entry), garbage_integer(random));
  }
  const float rise = kRise / kRisingQuery * std::sqrt(static_cast<float>(p.d));
  for (int key = passed_pages * c.page; key < s.keys; ++key) {
    const Slot slot = key_slot(p, s, key);
    const float progress = static_cast<float>(key) / static_cast<float>(s.keys);
    for (int head = 0; used[key] && head < p.kv_heads; ++head) {
      fill_row(p.v, slot, head, p.dv, random);
      fill_row(p.k, slot, head, p.d, random);
      if (c.rising) set_last_channel(p.k, slot, head, p.d, rise * progress);
    }
  }
}

/// Lists keys of the second segment, and fills those alone.
void fill_extra(const Problem& p, const Sequence& s, Random& random) {
  const Extra& extra = p.extra;
  std::vector<bool> filled(extra.keys);
  for (int query = 0; query < s.queries; ++query) {
    const Slot slot = query_slot(p, s, query);
    for (int n = 0; n < extra.index_count; ++n) {
      const int key = random.chance(0.1F) ? -1 : random.between(-1, extra.keys - 1);
      store(extra.indices.at(slot.outer, slot.token, n), key);
      if (key < 0 || filled[key]) continue;
      filled[key] = true;
      for (int head = 0; head < p.kv_heads; ++head) {
        fill_row(extra.v, extra_slot(extra, s, key), head, p.dv, random);
        fill_row(extra.k, extra_slot(extra, s, key), head, p.d, random);
      }
    }
  }
}

void fill_angles(const Problem& p, const Sequence& s, Random& random) {
  const OutRotation& r = p.out_rotation;
  for (int query = 0; query < s.queries; ++query) {
    const Slot slot = query_slot(p, s, query);
    for (int pair = 0; pair < r.pairs; ++pair) {
      const float angle = random.uniform(-4, 4);
      store_number(r.cos.at(slot.outer, slot.token, pair), r.cos.dtype, std::cos(angle));
      store_number(r.sin.at(slot.outer, slot.token, pair), r.sin.dtype, std::sin(angle));
    }
  }
}

/// Visits the entries of a mask or bias that a sequence uses, broadcast ones once.
void fill_per_score(const View<4>& view, const Problem& p, const Sequence& s,
                    const std::function<void(std::byte*)>& set) {
  const auto count = [&](int axis, int size) {
    return view.strides[axis] == 0 ? std::min(size, 1) : size;
  };
  for (int head = 0; head < count(1, p.heads); ++head) {
    for (int query = 0; query < count(2, s.queries); ++query) {
      for (int key = 0; key < count(3, s.keys); ++key) set(view.at(s.index, head, query, key));
    }
  }
}

}  // namespace

void fill_values(const Case& c, const Call& call, Random& random) {
  const Problem p = validate(call);
  const float hidden = random.pick({0.0F, 0.3F, 0.3F, 0.95F});
  const auto set_mask = [&](std::byte* to) {
    store(to, static_cast<uint8_t>(random.chance(hidden) ? 0 : 1));
  };
  const auto set_bias = [&](std::byte* to) {
    store_number(to, p.bias.dtype, random.chance(hidden / 2) ? -kInfinity : random.normal());
  };
  for (int index = 0; index < p.batch; ++index) {
    const Sequence s = sequence_of(p, index);
    fill_queries(c, p, s, random);
    fill_cache(c, p, s, random);
    if (p.extra) fill_extra(p, s, random);
    fill_angles(p, s, random);
    if (p.key_ranges) fill_key_ranges(c, p, s, random);
    if (p.mask) fill_per_score(p.mask, p, s, set_mask);
    for (int n = 0; p.tree_mask && n < s.queries * s.queries; ++n) {
      set_mask(p.tree_mask.at(index, n / s.queries, n % s.queries));
    }
    if (p.bias) fill_per_score(p.bias, p, s, set_bias);
  }
}

}  // namespace foveal::verify
