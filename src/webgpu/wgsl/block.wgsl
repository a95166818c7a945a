// A block of ROWS by KEYS scores in registers, which the flash kernel and the passes over
// materialized scores share. The threads are GROUPS of LANES. A thread has EACH rows, and of each
// QUADS times four keys and OCTETS octets of the output.
#include results

const GROUPS = THREADS / LANES;
const EACH = ROWS / GROUPS;
const QUADS = KEYS / 4 / LANES;
// The octets of the output that one workgroup computes.
const WIDTH = LANES * OCTETS;

// `room` holds CHUNK octets of every query and key, and later the probabilities P and VALUE_KEYS
// values. The odd strides spread the rows over the banks.
const CHUNK_STRIDE = 2 * CHUNK + 1;
const KEYS_AT = ROWS * CHUNK_STRIDE;
const P_STRIDE = KEYS / 4 + 1;
const VALUES_AT = ROWS * P_STRIDE;
const STAGED = max((ROWS + KEYS) * CHUNK_STRIDE, VALUES_AT + VALUE_KEYS * 2 * WIDTH);

const PADDED_EACH = EACH + 3;
const ROW_QUADS = PADDED_EACH / 4;
alias PerRow = array<f32, 4 * ROW_QUADS>;

struct Vote { cast_by_any: atomic<u32>, outcome: u32 }

var<workgroup> rows: array<Row, ROWS>;
var<workgroup> slots: array<Slot, KEYS>;
var<workgroup> exchanged: array<vec4f, THREADS * ROW_QUADS>;
var<workgroup> vote: Vote;

// The thread's place. Each four neighbours are two groups by two lanes, so that they read two
// queries and two keys, which workgroup memory serves faster than one and four.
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

#if MATRICES
#include matrix_products
#else
#include register_products
#end

fn own_row(i: u32) -> u32 { return group + i * GROUPS; }
fn own_quad(j: u32) -> u32 { return lane + j * LANES; }

fn begin_tile(t: Tile, thread: u32) {
  me = thread;
  group = (thread & 1u) | (thread / (2u * LANES) * 2u);
  lane = (thread >> 1u) % LANES;
  for (var r = thread; r < ROWS; r += THREADS) { rows[r] = row_of(t, r); }
  // wgpu-native does not zero workgroup memory, and a leftover vote would redo every tile.
  if (thread == 0u) { atomicStore(&vote.cast_by_any, 0u); }
  reset_maxes();
}

fn reset_maxes() {
#for i EACH
  row_maxes[i] = LEAST;
#end
}

// Each row's largest value, or its sum, over all lanes.
fn across_lanes(own: PerRow, adds: bool) -> PerRow {
#for q ROW_QUADS
  exchanged[(q * LANES + lane) * GROUPS + group] =
      vec4(own[4u * q], own[4u * q + 1u], own[4u * q + 2u], own[4u * q + 3u]);
#end
  workgroupBarrier();
  var result: PerRow;
#for q ROW_QUADS
  var x = vec4(select(LEAST, 0.0, adds));
#for other LANES
  let y = exchanged[(q * LANES + other) * GROUPS + group];
  x = select(max(x, y), x + y, adds);
#end
#for i 4
  result[4u * q + i] = x[i];
#end
#end
  return result;
}

fn place_keys(t: Tile, first: i32) {
  for (var n = me; n < KEYS; n += THREADS) { slots[n] = key_slot(t, t.keys, first + i32(n)); }
  workgroupBarrier();
}

// Q K^T, a chunk of the channels at a time.
fn multiply_keys(t: Tile) {
  clear_products();
  for (var first = 0u; first < octet_count(p.q); first += CHUNK) {
    let octet = first + me % CHUNK;
    var queries: array<Octet, ROWS * CHUNK / THREADS>;
    var keys: array<Octet, KEYS * CHUNK / THREADS>;
#loop n ROWS*CHUNK/THREADS
    queries[n] = read_q(t, rows[(me + n * THREADS) / CHUNK], octet);
#end
#loop n KEYS*CHUNK/THREADS
    keys[n] = read_k(t, slots[staged_key((me + n * THREADS) / CHUNK)], octet);
#end
    if (first > 0u) { workgroupBarrier(); }
#for n ROWS*CHUNK/THREADS
    stage((me + n * THREADS) / CHUNK * CHUNK_STRIDE + me % CHUNK, CHUNK, queries[n]);
#end
#for n KEYS*CHUNK/THREADS
    stage(KEYS_AT + (me + n * THREADS) / CHUNK * CHUNK_STRIDE + me % CHUNK, CHUNK, keys[n]);
#end
    workgroupBarrier();
    add_key_products(min(octet_count(p.q) - first, CHUNK));
  }
  collect_key_products();
}

fn quad_scores(t: Tile, row: Rows, first: i32, j: u32, dots: vec4f) -> vec4f {
  let n = 4u * own_quad(j);
  let placed = are_placed(slots[n], slots[n + 1u], slots[n + 2u], slots[n + 3u]);
  return scores_of(t, row, four_keys(first + i32(n)), placed, dots);
}

fn score_block(t: Tile, first: i32) {
#if GENERAL
  // A loop cannot index registers, and unrolling it would repeat the long code of general scores.
  // So each turn scores the first row's registers, and moves all rows up by one.
  for (var i = 0u; i < EACH; i++) {
    let row = one_row(rows[own_row(i)]);
    var scores: array<vec4f, QUADS>;
#for j QUADS
    scores[j] = quad_scores(t, row, first, j, block[j]);
#end
#for n EACH*QUADS-QUADS
    block[n] = block[n + QUADS];
#end
#for j QUADS
    block[(EACH - 1u) * QUADS + j] = scores[j];
#end
  }
#else
#for n EACH*QUADS
  block[n] = quad_scores(t, one_row(rows[own_row(n / QUADS)]), first, n % QUADS, block[n]);
#end
#end
}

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
    block[n] = relative_exps(block[n], vec4(row_maxes[n / QUADS]));
#end
  }
}

// `add_value_products` a key at a time, leaving out those that are marked as hidden.
fn add_visible_values(first_key: u32) {
  for (var key = 0u; key < VALUE_KEYS; key++) {
#for n EACH*OCTETS
    let column = first_key + key;
    let probability = staged(own_row(n / OCTETS) * P_STRIDE + column / 4u)[column % 4u];
    let at = VALUES_AT + key * 2u * WIDTH + n % OCTETS * LANES + lane;
    if (!is_marked_hidden(probability)) {
      outputs[n] = add_scaled(outputs[n], probability, Octet(staged(at), staged(at + WIDTH)));
    }
#end
  }
}

// l += sum(P) and O += P V, over the block's first `count` keys. Nobody may be reading `room`.
fn add_values(t: Tile, count: u32, is_careful: bool) {
#for n EACH*QUADS
  row_sums[n / QUADS] += sum_of(block[n]);
  put(own_row(n / QUADS) * P_STRIDE + own_quad(n % QUADS), block[n]);
#end
  for (var first = 0u; first < count; first += VALUE_KEYS) {
    var values: array<Octet, VALUE_KEYS * WIDTH / THREADS>;
#loop n VALUE_KEYS*WIDTH/THREADS
    values[n] = read_v(t, slots[first + (me + n * THREADS) / WIDTH], t.slice * WIDTH + me % WIDTH);
#end
    if (first > 0u) { workgroupBarrier(); }
#for n VALUE_KEYS*WIDTH/THREADS
    stage(VALUES_AT + (me + n * THREADS) / WIDTH * 2u * WIDTH + me % WIDTH, WIDTH, values[n]);
#end
    workgroupBarrier();
    if (is_careful) { add_visible_values(first); } else { add_value_products(first / 4u); }
  }
}

// A hidden key has a probability of 0, but 0 times a NaN or an infinite value is NaN. So a tile
// whose output is not finite starts again, and takes care to leave the hidden keys out. This
// returns whether it has to, and then clears the output and the row sums. Every thread calls it.
fn starts_again() -> bool {
  var is_finite = true;
#for n EACH*OCTETS
  is_finite &= is_finite_octet(outputs[n]);
#end
  if (!is_finite) { atomicStore(&vote.cast_by_any, 1u); }
  workgroupBarrier();
  if (me == 0u) { vote.outcome = atomicLoad(&vote.cast_by_any); }
  if (workgroupUniformLoad(&vote.outcome) == 0u) { return false; }
  outputs = array<Octet, EACH * OCTETS>();
  row_sums = PerRow();
  return true;
}

fn stage(at: u32, second_half: u32, x: Octet) {
  put(at, x[0]);
  put(at + second_half, x[1]);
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
