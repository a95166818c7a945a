// Validated calls of foveal/cache.hpp: plain data, copied into kernels as it is. As in
// core/sequence.hpp, every index array is clamped here.
#pragma once

#include "core/encode.hpp"

namespace foveal {

/// Rows on their way from one format to another.
struct Transfer {
  Rows from;
  Rows to;
  /// Zero if there is nothing to move.
  int channels = 0;
  /// Whether each row has fp8 scales of its own that are written with it.
  bool fits_scales = false;
};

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

/// Turns a pair of channels back by an angle.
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

/// There is at least one new token, and room for one.
struct AppendProblem {
  Device device;
  int batch = 0;
  int heads = 0;
  /// The most keys that a sequence can hold.
  int capacity = 0;
  Transfer k;
  Transfer v;
  View<1> kv_lengths;
  View<1> q_offsets;
  View<2> page_table;
  Rotation rotation;
};

/// Where a new token goes.
struct Destination {
  /// False for the padding of a packed batch, and where there is no room.
  bool exists = false;
  Slot slot;
  int position = 0;
};

/// `source` indexes `p.k.from` and `p.v.from`.
FOVEAL_SHARED Destination destination_of(const AppendProblem& p, Slot source) {
  int sequence = source.outer;
  int64_t index = source.token;
  if (p.q_offsets) {
    if (source.token >= p.q_offsets.integer(p.batch)) return {};
    // The last sequence that starts at or before the token.
    for (int end = p.batch; end - sequence > 1;) {
      const int middle = sequence + (end - sequence) / 2;
      (p.q_offsets.integer(middle) <= source.token ? sequence : end) = middle;
    }
    index -= p.q_offsets.integer(sequence);
  }
  const int64_t wanted = p.kv_lengths.integer(sequence) + index;
  if (wanted < 0 || wanted >= p.capacity) return {};
  const auto position = static_cast<int>(wanted);
  if (!p.page_table) return {true, {sequence, position}, position};
  const int page = p.page_table.integer(sequence, position / p.k.to.token_count);
  // Clamping a bad page would overwrite another sequence's keys.
  if (page < 0 || page >= p.k.to.outer_count) return {};
  return {true, {page, position % p.k.to.token_count}, position};
}

/// One channel of a key after its rotary embedding. `read(c)` gives the channels before it.
template <class Read>
FOVEAL_SHARED float rotated(const Rotation& r, int position, int channel, const Read& read) {
  if (channel >= 2 * r.pairs) return read(channel);
  const bool is_second = r.interleaved ? (channel & 1) != 0 : channel >= r.pairs;
  const int step = r.interleaved ? 1 : r.pairs;
  const int first = is_second ? channel - step : channel;
  const int pair = r.interleaved ? first / 2 : first;
  const int row = clamp(position, 0, r.positions - 1);
  const float along = rounded_product(read(channel), r.cos.number(row, pair));
  const float across =
      rounded_product(read(is_second ? first : first + step), r.sin.number(row, pair));
  return is_second ? along + across : along - across;
}

}  // namespace foveal
