// Where the new tokens of `append` stand and go, as in core/cache_problem.hpp.
#pragma once

#include "shader/kernels/tile.h"

namespace kernels {

FOVEAL_INLINE bool is_outside(int x, int least, int most) { return x < least || x > most; }

FOVEAL_INLINE Slot slot_numbered(const constant Rows& rows, int number) {
  return {number / rows.token_count, number % rows.token_count};
}

FOVEAL_INLINE int token_integer(const constant Array& a, Slot token) {
  return integer(a, token.outer, token.token);
}

FOVEAL_INLINE bool is_padding_token(const constant Append& p, Slot source) {
  if (p.slots.data != nullptr) return token_integer(p.slots, source) == -1;
  return p.q_offsets.data != nullptr &&
         (p.batch == 0 || source.token >= integer(p.q_offsets, p.batch));
}

/// Bad offsets wrap around.
FOVEAL_INLINE int new_length(const constant Append& p, int sequence) {
  uint added = p.operands[0].from.token_count;
  if (p.q_offsets.data != nullptr) {
    added = uint(integer(p.q_offsets, sequence + 1)) - uint(integer(p.q_offsets, sequence));
  }
  return int(uint(integer(p.kv_lengths, sequence)) + added);
}

/// Where a new token stands by `kv_lengths`. Padding stands at -1.
struct TokenPlace {
  int sequence;
  int64_t position;
};

FOVEAL_INLINE TokenPlace place_of(const constant Append& p, Slot source) {
  if (p.slots.data != nullptr || is_padding_token(p, source)) return {0, -1};
  int sequence = source.outer;
  int64_t index = source.token;
  if (p.q_offsets.data != nullptr) {
    for (int step = 1 << 29; step > 0; step /= 2) {
      const int next = sequence + step;
      if (next < p.batch && integer(p.q_offsets, next) <= source.token) sequence = next;
    }
    index -= integer(p.q_offsets, sequence);
  }
  const int held = integer(p.kv_lengths, sequence);
  // With a bad offset or length the token could land on one that is in use.
  if (index < 0 || held < 0) return {0, -1};
  return {sequence, index + held};
}

/// Its `outer` is -1 for padding, and for a bad slot or page: clamping that would overwrite another
/// sequence's keys.
FOVEAL_INLINE Slot destination_of(const constant Append& p, Slot source, TokenPlace place) {
  const constant Rows& cache = p.operands[0].to;
  const int64_t wanted = p.slots.data != nullptr ? token_integer(p.slots, source) : place.position;
  if (wanted < 0 || wanted >= p.capacity) return {-1, 0};
  if (p.slots.data != nullptr) return slot_numbered(cache, int(wanted));
  if (p.page_table.data == nullptr) return {place.sequence, int(wanted)};
  const int page = integer(p.page_table, place.sequence, int(wanted) / cache.token_count);
  return {is_outside(page, 0, cache.outer_count - 1) ? -1 : page, int(wanted) % cache.token_count};
}

}  // namespace kernels
