// A validated `copy_pages` or `move_tokens`. Rows go to scratch memory in one pass and to their
// destinations in a second, so sources and destinations may overlap in any way.
#pragma once

#include "core/faults.hpp"

namespace foveal {

/// The keys or the values of a cache, as plain bytes.
struct StoredRows {
  Rows rows;
  /// A row is `pieces` runs of `piece_bytes`, `piece_stride` apart. The size is a power of two up
  /// to 16, and each piece is aligned to it in device memory. Absent values have no pieces.
  int pieces = 0;
  int piece_bytes = 1;
  int64_t piece_stride = 0;
  /// The scales that go with a row.
  int scales = 0;

  [[nodiscard]] FOVEAL_SHARED int scale_bytes() const { return stride_bytes(rows.scales.dtype); }
  [[nodiscard]] FOVEAL_SHARED int scratch_bytes() const {
    return round_up(round_up(pieces * piece_bytes, 4) + scales * scale_bytes(), 16);
  }
};

enum class MovePass { save, place };

struct MoveProblem {
  Device device;
  int entries = 0;
  /// The slots of one entry: a page's, or 1.
  int span = 1;
  /// How many pages or slots there are to name.
  int limit = 0;
  int heads = 0;
  View<1> sources;
  View<1> destinations;
  StoredRows k;
  StoredRows v;
  std::byte* scratch = nullptr;

  /// A row is one head of one token, with both its key and its value.
  [[nodiscard]] FOVEAL_SHARED int64_t row_count() const { return int64_t{entries} * span * heads; }
  [[nodiscard]] FOVEAL_SHARED int row_scratch_bytes() const {
    return k.scratch_bytes() + v.scratch_bytes();
  }
  /// An entry's destination, or -1 if it is padding.
  [[nodiscard]] FOVEAL_SHARED int target(int entry) const {
    return sources.saturated(entry) == -1 ? -1 : destinations.saturated(entry);
  }
};

/// The other half of a padding entry may hold anything.
FOVEAL_SHARED Fault find_move_fault(const MoveProblem& p, int entry) {
  const int from = p.sources.saturated(entry);
  const int to = p.destinations.saturated(entry);
  if (from == -1 || to == -1) return {};
  const Fault source{FaultKind::move_source, entry, entry, from, -1, p.limit - 1};
  if (source.if_out_of_range()) return source;
  return Fault{FaultKind::move_destination, entry, entry, to, -1, p.limit - 1}.if_out_of_range();
}

struct alignas(16) SixteenBytes {
  uint64_t halves[2];
};

FOVEAL_SHARED void move_piece(MovePass pass, std::byte* stored, std::byte* saved, int bytes) {
  const std::byte* from = pass == MovePass::save ? stored : saved;
  std::byte* to = pass == MovePass::save ? saved : stored;
  if (bytes == 16) return store(to, load<SixteenBytes>(from));
  if (bytes == 8) return store(to, load<uint64_t>(from));
  if (bytes == 4) return store(to, load<uint32_t>(from));
  if (bytes == 2) return store(to, load<uint16_t>(from));
  store(to, load<uint8_t>(from));
}

FOVEAL_SHARED void move_stored_row(const StoredRows& s, MovePass pass, Slot slot, int head,
                                   std::byte* saved, Searcher lane) {
  for (int64_t n = lane.index; n < s.pieces; n += lane.count) {
    move_piece(pass, s.rows.row(slot, head) + n * s.piece_stride, saved + n * s.piece_bytes,
               s.piece_bytes);
  }
  saved += round_up(s.pieces * s.piece_bytes, 4);
  for (int n = lane.index; n < s.scales; n += lane.count) {
    move_piece(pass, s.rows.scale_at(slot, head, n), saved + int64_t{n} * s.scale_bytes(),
               s.scale_bytes());
  }
}

/// One pass over one of `p.row_count()` rows, which several lanes may share. An entry with a fault
/// is left out.
FOVEAL_SHARED void move_row(const MoveProblem& p, MovePass pass, int64_t row, Searcher lane = {}) {
  const int64_t token = row / p.heads;
  const auto entry = static_cast<int>(token / p.span);
  if (p.target(entry) == -1 || find_move_fault(p, entry)) return;
  const int named = (pass == MovePass::save ? p.sources : p.destinations).integer(entry);
  const Slot slot =
      p.span == 1 ? slot_numbered(p.k.rows, named) : Slot{named, static_cast<int>(token % p.span)};
  const auto head = static_cast<int>(row % p.heads);
  std::byte* saved = p.scratch + row * p.row_scratch_bytes();
  move_stored_row(p.k, pass, slot, head, saved, lane);
  move_stored_row(p.v, pass, slot, head, saved + p.k.scratch_bytes(), lane);
}

}  // namespace foveal
