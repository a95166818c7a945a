// A block of ROWS by KEYS scores in registers, which the flash kernel and the passes over
// materialized scores share. The threads are GROUPS of LANES. A thread has EACH rows, and of each
// QUADS times four keys and OCTETS octets of the output. The two products are a piece of their own.
#include results

const GROUPS = THREADS / LANES;
const EACH = ROWS / GROUPS;
const QUADS = KEYS / 4 / LANES;
// The octets of the output that one workgroup computes.
const WIDTH = LANES * OCTETS;

const PADDED_EACH = EACH + 3;
const ROW_QUADS = PADDED_EACH / 4;
alias PerRow = array<f32, 4 * ROW_QUADS>;

struct Vote { cast_by_any: atomic<u32>, outcome: u32 }

var<workgroup> rows: array<Row, ROWS>;
var<workgroup> slots: array<Slot, KEYS>;
var<workgroup> vote: Vote;

// The thread's place.
var<private> me: u32;
var<private> group: u32;
var<private> lane: u32;
// Dot products, then scores S, then probabilities P.
var<private> block: array<vec4f, EACH * QUADS>;
// The online softmax's state: the unnormalized output O, the row max m and the row sum l.
var<private> outputs: array<Octet, EACH * OCTETS>;
var<private> row_maxes: PerRow;
// Over this thread's keys alone, until `finish_tile`.
var<private> row_sums: PerRow;
// Whether the thread has met a number that only the careful way can take.
var<private> needs_care: bool;

#if MATRICES
#include matrix_products
#else
#include register_products
#end

fn own_row(i: u32) -> u32 { return group + i * GROUPS; }

fn begin_tile(t: Tile, thread: Thread) {
  place_thread(thread);
  for (var r = me; r < ROWS; r += THREADS) { rows[r] = row_of(t, r); }
  // Workgroup memory is not zeroed natively, and a leftover vote would redo every tile.
  if (me == 0u) { atomicStore(&vote.cast_by_any, 0u); }
  reset_maxes();
}

fn reset_maxes() {
#for i EACH
  row_maxes[i] = LEAST;
#end
}

fn place_keys(t: Tile, first: i32) {
  for (var n = me; n < KEYS; n += THREADS) { slots[n] = key_slot(t, t.keys, first + i32(n)); }
  workgroupBarrier();
}

fn own_keys(first: i32, j: u32) -> vec4i { return four_keys(first + i32(4u * own_quad(j))); }

#if GENERAL
#if QUADS/2
const QUADS_AT_ONCE = 2;
#else
const QUADS_AT_ONCE = 1;
#end

// A loop cannot index registers, and unrolling it would repeat the long code of general scores. So
// each turn scores the first registers, and moves all others up.
fn score_block(t: Tile, first: i32) {
  for (var n = 0u; n < EACH * QUADS; n += QUADS_AT_ONCE) {
    let row = one_row(rows[own_row(n / QUADS)]);
    var scores: array<vec4f, QUADS_AT_ONCE>;
#for j QUADS_AT_ONCE
    let at = 4u * own_quad(n % QUADS + j);
    let placed = are_placed(slots[at], slots[at + 1u], slots[at + 2u], slots[at + 3u]);
    scores[j] = scores_of(t, row, own_keys(first, n % QUADS + j), placed, block[j]);
#end
#for i EACH*QUADS-QUADS_AT_ONCE
    block[i] = block[i + QUADS_AT_ONCE];
#end
#for j QUADS_AT_ONCE
    block[EACH * QUADS - QUADS_AT_ONCE + j] = scores[j];
#end
  }
}
#else
fn score_block(t: Tile, first: i32) {
  var sees_all = true;
#for i EACH
  let row = rows[own_row(i)];
  let seen = intersection(row.keys, t.keys);
  sees_all &= seen.x <= first && first + KEYS <= seen.y;
#for j QUADS
  block[i * QUADS + j] *= p.scale;
#if BIAS_VECTORS
  block[i * QUADS + j] = biased(block[i * QUADS + j], bias_quad(t, row, own_keys(first, j).x));
#end
#end
#end
  if (!sees_all) {
#for n EACH*QUADS
    let visible = are_in_range(t, one_row(rows[own_row(n / QUADS)]), own_keys(first, n % QUADS));
    block[n] = select(vec4(HIDDEN), block[n], visible);
#end
  }
}
#end

// The larger of `row_maxes` and each row's scores in this block.
fn raised_maxes() -> PerRow {
  var best = row_maxes;
#for n EACH*QUADS
  best[n / QUADS] = max(best[n / QUADS], largest(block[n]));
#end
  return across_lanes(best, false);
}

// P = exp(S - m)
fn exponentiate_block(is_careful: bool) {
  if (is_careful) {
#for n EACH*QUADS
    block[n] = marked_exps(block[n], vec4(row_maxes[n / QUADS]));
#end
  } else {
#for n EACH*QUADS
    // Whatever a device makes of an overflow here is 0, or is not finite and gets care.
    block[n] = exp2((block[n] - row_maxes[n / QUADS]) * LOG2_E);
#end
  }
}

// l += sum(P)
fn add_row_sums() {
#for n EACH*QUADS
  row_sums[n / QUADS] += sum_of(block[n]);
#end
}

// A hidden key has a probability of 0, but 0 times a NaN or an infinite value is NaN. So a tile
// whose output is not finite starts again, and takes care to leave the hidden keys out. This
// returns whether it has to, and then clears the output and the row sums. Every thread calls it.
fn starts_again() -> bool {
  var bits = 0u;
#for n EACH*OCTETS
  bits = max(bits, largest_magnitude_bits(outputs[n]));
#end
#for i EACH
  bits = max(bits, magnitude_bits(row_sums[i]));
#end
  if (needs_care || bits >= INFINITY_BITS) { atomicStore(&vote.cast_by_any, 1u); }
  workgroupBarrier();
  if (me == 0u) { vote.outcome = atomicLoad(&vote.cast_by_any); }
  if (workgroupUniformLoad(&vote.outcome) == 0u) { return false; }
  outputs = array<Octet, EACH * OCTETS>();
  row_sums = PerRow();
  return true;
}

fn finish_tile(t: Tile) {
  workgroupBarrier();
  row_sums = across_lanes(row_sums, true);
  // As in `score_block`, each turn takes the first registers and moves the others up.
  for (var n = 0u; n < EACH * OCTETS; n++) {
    let octet = t.slice * WIDTH + lane + n % OCTETS * LANES;
    finish(t, rows[own_row(n / OCTETS)], octet,
           Partial(RowStats(row_maxes[0], row_sums[0]), outputs[0]));
#for i EACH*OCTETS-1
    outputs[i] = outputs[i + 1u];
#end
    if (n % OCTETS == OCTETS - 1u) {
#for i EACH-1
      row_maxes[i] = row_maxes[i + 1u];
      row_sums[i] = row_sums[i + 1u];
#end
    }
  }
}
