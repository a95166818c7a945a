// Validated calls of foveal/cache.hpp: plain data, copied into kernels as it is. As in
// core/sequence.hpp, every index array is clamped here.
#pragma once

#include "core/encode.hpp"

namespace foveal {

/// Where the largest magnitude of a row has to lie for the format's usual error. Below `least` the
/// codes or block scales are subnormal with too few bits. Up to `most` clipping is only rounding.
struct MagnitudeRange {
  float least = 0;
  float most = kInfinity;
};

/// Rows on their way from one format to another.
struct Transfer {
  Rows from;
  Rows to;
  /// Zero if there is nothing to move.
  int channels = 0;
  /// Whether each row has fp8 scales of its own that are written with it.
  bool fits_scales = false;
  /// Whether a token outside `range` is an error. core/value_range.hpp has the rule.
  bool checks_range = false;
  /// Under scales of 1.
  MagnitudeRange range{};
};

FOVEAL_SHARED int64_t slot_count(const Rows& rows) {
  return int64_t{rows.outer_count} * rows.token_count;
}

/// Slots are numbered in row-major order.
FOVEAL_SHARED Slot slot_numbered(const Rows& rows, int number) {
  return {number / rows.token_count, number % rows.token_count};
}
FOVEAL_SHARED int number_of(const Rows& rows, Slot slot) {
  return static_cast<int>(int64_t{slot.outer} * rows.token_count + slot.token);
}

/// `quantize`, `dequantize` or an output's last pass. Both sides have the same extents, and at
/// least one element.
struct ConvertProblem {
  Device device;
  int heads = 0;
  Transfer rows;
  OutRotation rotation{};
  /// Whether scales that several rows share are to be fitted before any row is encoded.
  bool fits_shared_scales = false;
  /// `rows.to` with those scales, which for nvfp4 are its global one.
  Rows measured{};
  /// The extents of `measured.scales`: 1 on each axis along which it is shared.
  int scale_counts[4] = {};

  [[nodiscard]] FOVEAL_SHARED int64_t scale_count() const {
    return int64_t{scale_counts[0]} * scale_counts[1] * scale_counts[2] * scale_counts[3];
  }
  /// `index` counts the scales in row-major order.
  [[nodiscard]] FOVEAL_SHARED std::byte* scale_at(int64_t index) const {
    const int64_t row = index / scale_counts[3];
    const int64_t token = row / scale_counts[2];
    return measured.scales.at(token / scale_counts[1], token % scale_counts[1],
                              row % scale_counts[2], index % scale_counts[3]);
  }
  /// The shared scale for elements whose `finite_magnitude` is at most `largest`.
  [[nodiscard]] FOVEAL_SHARED float fitted(float largest) const {
    return rows.to.dtype == DType::nvfp4 ? nvfp4_global_scale(largest) : fp8_scale(largest);
  }
};

/// The inverse rotation of a pair of channels.
FOVEAL_SHARED void unrotate(float& even, float& odd, float cos, float sin) {
  const float first = even;
  even = rounded_product(first, cos) + rounded_product(odd, sin);
  odd = rounded_product(odd, cos) - rounded_product(first, sin);
}

/// The inverse rotation of a pair in an output. Zeros stay, since padding rows may have any angles.
FOVEAL_SHARED void unrotate_pair(const OutRotation& r, Slot slot, int pair, float* row_end) {
  float* x = row_end - int64_t{2} * (r.pairs - pair);
  if (x[0] == 0 && x[1] == 0) return;
  unrotate(x[0], x[1], r.cos.number(slot.outer, slot.token, pair),
           r.sin.number(slot.outer, slot.token, pair));
}

struct Rotation {
  View<2> cos;
  View<2> sin;
  int positions = 0;
  /// Zero without a rotary embedding.
  int pairs = 0;
  bool interleaved = false;
};

/// There is something to write, and on a device the cache is not empty unless the new keys are.
struct AppendProblem {
  Device device;
  /// Zero with `slots`.
  int batch = 0;
  int heads = 0;
  /// The most keys that a sequence can hold, or with `slots` the whole cache.
  int capacity = 0;
  View<1> kv_lengths;
  View<1> q_offsets;
  View<2> page_table;
  /// These two are indexed as `k.from` is.
  View<2> slots;
  View<2> positions;
  Rotation rotation;
  Transfer k;
  Transfer v;
  /// Queries are rotated and stay in their places. They have the keys' tokens, unless both are
  /// dense and `slots` is absent.
  Transfer q;
  int q_heads = 0;
  View<2> q_positions;
  View<1> new_lengths;

  /// How many tokens have an entry in `slots`, `positions` or `q_positions`, at the most.
  [[nodiscard]] FOVEAL_SHARED int listed_tokens() const {
    const int64_t keys = slots || positions ? slot_count(k.from) : 0;
    const int64_t queries = q_positions ? slot_count(q.from) : 0;
    return static_cast<int>(keys > queries ? keys : queries);
  }
};

/// Here and below, `source` indexes the new keys, values or queries.
FOVEAL_SHARED bool is_padding(const AppendProblem& p, Slot source) {
  if (p.slots) return p.slots.saturated(source.outer, source.token) == -1;
  return p.q_offsets && (p.batch == 0 || source.token >= p.q_offsets.integer(p.batch));
}

/// Where a new token stands by `kv_lengths`. Padding stands at -1.
struct TokenPlace {
  int sequence = 0;
  int64_t position = -1;
};

FOVEAL_SHARED TokenPlace place_of(const AppendProblem& p, Slot source) {
  int sequence = source.outer;
  int64_t index = source.token;
  if (p.q_offsets) {
    if (is_padding(p, source)) return {};
    // The last sequence that starts at or before the token.
    for (int end = p.batch; end - sequence > 1;) {
      const int middle = sequence + (end - sequence) / 2;
      (p.q_offsets.integer(middle) <= source.token ? sequence : end) = middle;
    }
    index -= p.q_offsets.integer(sequence);
  }
  const int held = p.kv_lengths.integer(sequence);
  // With a bad offset or length the token could land on one that is in use.
  if (index < 0 || held < 0) return {};
  return {sequence, held + index};
}

/// A token's row of the rotary table. `given` is `p.positions` or `p.q_positions`.
FOVEAL_SHARED int rotary_row(const AppendProblem& p, const View<2>& given, Slot source) {
  if (p.rotation.pairs == 0) return 0;
  const int64_t position =
      given ? given.saturated(source.outer, source.token) : place_of(p, source).position;
  return static_cast<int>(clamp<int64_t>(position, 0, p.rotation.positions - 1));
}

/// Where a new token goes.
struct Destination {
  /// False for padding, and where there is no room.
  bool exists = false;
  Slot slot;
};

/// Clamping a bad slot or page would overwrite another sequence's keys, so the token is dropped.
FOVEAL_SHARED Destination destination_of(const AppendProblem& p, Slot source) {
  if (p.slots) {
    const int slot = p.slots.saturated(source.outer, source.token);
    if (slot < 0 || slot >= p.capacity) return {};
    return {true, slot_numbered(p.k.to, slot)};
  }
  const TokenPlace place = place_of(p, source);
  if (place.position < 0 || place.position >= p.capacity) return {};
  const auto position = static_cast<int>(place.position);
  if (!p.page_table) return {true, {place.sequence, position}};
  const int page = p.page_table.integer(place.sequence, position / p.k.to.token_count);
  if (page < 0 || page >= p.k.to.outer_count) return {};
  return {true, {page, position % p.k.to.token_count}};
}

/// How many of the tokens in `rows` a sequence has. Bad offsets wrap around.
FOVEAL_SHARED int new_tokens(const AppendProblem& p, const Rows& rows, int sequence) {
  if (!p.q_offsets) return rows.token_count;
  return static_cast<int>(int64_t{p.q_offsets.integer(sequence + 1)} -
                          p.q_offsets.integer(sequence));
}

FOVEAL_SHARED void write_new_length(const AppendProblem& p, int sequence) {
  const int64_t held = p.kv_lengths.integer(sequence);
  store(p.new_lengths.at(sequence), static_cast<int32_t>(held + new_tokens(p, p.k.from, sequence)));
}

/// One channel after the rotary embedding of table row `row`. `read(c)` gives those before it.
template <class Read>
FOVEAL_SHARED float rotated(const Rotation& r, int row, int channel, const Read& read) {
  if (channel >= 2 * r.pairs) return read(channel);
  const bool is_second = r.interleaved ? (channel & 1) != 0 : channel >= r.pairs;
  const int step = r.interleaved ? 1 : r.pairs;
  const int first = is_second ? channel - step : channel;
  const int pair = r.interleaved ? first / 2 : first;
  const float along = rounded_product(read(channel), r.cos.number(row, pair));
  const float across =
      rounded_product(read(is_second ? first : first + step), r.sin.number(row, pair));
  return is_second ? along + across : along - across;
}

}  // namespace foveal
