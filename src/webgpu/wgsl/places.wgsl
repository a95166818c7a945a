// Where the new tokens of `append` stand.
#include arrays

struct Place { sequence: i32, position: i32 }

// As `place_of` in core/cache_problem.hpp. Padding and a token without room stand at -1.
fn place_of(source: Slot) -> Place {
  var sequence = source.x;
  var index = source.y;
  if (p.q_offsets.bank != 0u) {
    if (index >= integer(p.q_offsets, entry(p.batch))) { return Place(0, -1); }
    for (var end = p.batch; end - sequence > 1;) {
      let middle = sequence + (end - sequence) / 2;
      if (integer(p.q_offsets, entry(middle)) <= index) { sequence = middle; } else { end = middle; }
    }
    index -= clamp(integer(p.q_offsets, entry(sequence)), -(1 << 30), 1 << 30);
  }
  let held = integer(p.kv_lengths, entry(sequence));
  let has_room = held >= 0 && index >= 0 && index < p.capacity - held;
  return Place(sequence, select(-1, held + index, has_room));
}
