// Split-KV decoding: a few rows over many keys, each read once and straight from memory. A step of
// KEYS keys has three phases:
//   1. Q K^T: KEY_THREADS threads share each key's channels, and leave their terms of its products.
//   2. S: one thread a key adds those up and leaves the scores.
//   3. O += P V: groups of `lanes` threads, one lane an octet, take BATCH values at a time. Each
//      group keeps an online softmax of its own, and the groups are joined at the end.
#include join

const QUADS = ROWS / 4;
const KEYS_AT_ONCE = THREADS / KEY_THREADS;
const EACH = KEYS / KEYS_AT_ONCE;

var<workgroup> room: array<vec4f, max(3 * THREADS, QUADS * KEYS * KEY_THREADS)>;
var<workgroup> queries: array<vec4f, 2 * ROWS * OCTETS>;
var<workgroup> key_scores: array<vec4f, QUADS * KEYS>;
var<workgroup> slots: array<Slot, KEYS>;
var<workgroup> rows: array<Row, ROWS>;

var<private> row_maxes: array<vec4f, QUADS>;
var<private> row_sums: array<vec4f, QUADS>;
var<private> outputs: array<Octet, ROWS>;

fn multiply_keys(t: Tile, thread: u32, first: i32) {
  let first_own = thread / KEY_THREADS;
  let lane = thread % KEY_THREADS;
  var own: array<Slot, EACH>;
  var dots: array<vec4f, QUADS * EACH>;
#for n EACH
  own[n] = key_slot(t, t.keys, first + i32(first_own + n * KEYS_AT_ONCE));
#end
  for (var c = lane; c < octet_count(p.q); c += KEY_THREADS) {
    var keys: array<Octet, EACH>;
#loop n EACH
    keys[n] = read_k(t, own[n], c);
#end
#for r ROWS
    let q = Octet(queries[2u * r * OCTETS + c], queries[(2u * r + 1u) * OCTETS + c]);
#for n EACH
    dots[r / 4u * EACH + n][r % 4u] = add_dot(dots[r / 4u * EACH + n][r % 4u], q, keys[n]);
#end
#end
  }
#for i QUADS*EACH
  room[i * THREADS + thread] = dots[i];
#end
}

fn score_keys(t: Tile, thread: u32, first: i32) {
  for (var n = thread; n < QUADS * KEYS; n += THREADS) {
    let key = first + i32(n % KEYS);
    let slot = key_slot(t, t.keys, key);
    var dots = vec4f();
    // Starting at different places keeps neighbours out of each other's banks.
#for lane KEY_THREADS
    dots += room[n * KEY_THREADS + (lane + n * KEY_THREADS / 8u) % KEY_THREADS];
#end
    let r = n / KEYS * 4u;
    let four = four_rows(rows[r], rows[r + 1u], rows[r + 2u], rows[r + 3u]);
    key_scores[n] = scores_of(t, four, vec4(key), vec4(slot.x >= 0), dots);
    if (n < KEYS) { slots[n] = slot; }
  }
}

fn add_values(t: Tile, first: u32, octet: u32) {
  var values: array<Octet, BATCH>;
#loop n BATCH
  values[n] = read_v(t, slots[first + n], octet);
#end
#for quad QUADS
  var scores: array<vec4f, BATCH>;
  var row_max = row_maxes[quad];
#for n BATCH
  scores[n] = key_scores[quad * KEYS + first + n];
  row_max = max(row_max, scores[n]);
#end
  // m' = max(m, max(S)), and l and O are multiplied by exp(m - m').
  let rescale = relative_exps(row_maxes[quad], row_max);
  row_maxes[quad] = row_max;
  var row_sum = vec4f();
#for r 4
  outputs[4u * quad + r] *= rescale[r];
#end
  // P = exp(S - m'), l += sum(P), O += P V
#for n BATCH
  let probabilities = relative_exps(scores[n], row_max);
  row_sum += probabilities;
#for r 4
  // A value that only other rows see may be NaN, and so is left out, not multiplied by 0.
  if (ROWS_DIFFER == 0 || !is_hidden(scores[n][r])) {
    outputs[4u * quad + r] = add_scaled(outputs[4u * quad + r], probabilities[r], values[n]);
  }
#end
#end
  row_sums[quad] = fma(row_sums[quad], rescale, row_sum);
#end
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) thread: u32) {
  let t = tile_of(id);
  if (t.is_empty) { return; }
  if (thread < ROWS) { rows[thread] = row_of(t, thread); }
  for (var n = thread; n < ROWS * OCTETS; n += THREADS) {
    let r = n / OCTETS;
    let q = read_q(t, place_of(t, r), n % OCTETS);
    queries[n + r * OCTETS] = q[0];
    queries[n + (r + 1u) * OCTETS] = q[1];
  }
  workgroupBarrier();
  let groups = THREADS / p.lanes;
  let group = thread / p.lanes;
  let octet = thread % p.lanes;
#for quad QUADS
  row_maxes[quad] = vec4(LEAST);
#end

  for (var first = first_step(t.keys, KEYS); first < t.keys.y; first += KEYS) {
    multiply_keys(t, thread, first);
    workgroupBarrier();
    score_keys(t, thread, first);
    workgroupBarrier();
    for (var n = group * BATCH; n < u32(min(t.keys.y - first, KEYS)); n += groups * BATCH) {
      add_values(t, n, octet);
    }
  }

  for (var r = 0u; r < ROWS; r++) {
    var result: Partial;
#for own ROWS
    let stats = RowStats(row_maxes[own / 4u][own % 4u], row_sums[own / 4u][own % 4u]);
    if (r == own) { result = Partial(stats, outputs[own]); }
#end
    result = join_threads(thread, result, select(1u, groups, group == 0u), p.lanes);
    if (group == 0u) { finish(t, rows[r], octet, result); }
  }
}
