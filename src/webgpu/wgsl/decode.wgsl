// A few rows over many keys, each read once and straight from memory. A step of KEYS keys has
// three phases:
//   1. TEAM threads share each key's channels and leave their parts of its dot products.
//   2. One thread a key adds those up and leaves the scores.
//   3. Groups of `lanes` threads, one lane an octet, take BATCH values at a time. Each group keeps
//      a softmax of its own, and the groups are joined at the end.
#include join

const QUADS = ROWS / 4;
const TEAMS = THREADS / TEAM;
const EACH = KEYS / TEAMS;

var<workgroup> room: array<vec4f, max(3 * THREADS, QUADS * KEYS * TEAM)>;
var<workgroup> queries: array<vec4f, 2 * ROWS * OCTETS>;
var<workgroup> key_scores: array<vec4f, QUADS * KEYS>;
var<workgroup> slots: array<Slot, KEYS>;
var<workgroup> rows: array<Row, ROWS>;

var<private> tops: array<vec4f, QUADS>;
var<private> totals: array<vec4f, QUADS>;
var<private> sums: array<Octet, ROWS>;

fn multiply_keys(t: Tile, thread: u32, first: i32) {
  let team = thread / TEAM;
  let lane = thread % TEAM;
  var own: array<Slot, EACH>;
  var dots: array<vec4f, QUADS * EACH>;
#for n EACH
  own[n] = key_slot(t, t.keys, first + i32(team + n * TEAMS));
#end
  for (var c = lane; c < octet_count(p.q); c += TEAM) {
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
#for lane TEAM
    dots += room[n * TEAM + (lane + n * TEAM / 8u) % TEAM];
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
  var top = tops[quad];
#for n BATCH
  scores[n] = key_scores[quad * KEYS + first + n];
  top = max(top, scores[n]);
#end
  let kept = weights_of(tops[quad], top);
  tops[quad] = top;
  var total = vec4f();
#for r 4
  sums[4u * quad + r] *= kept[r];
#end
#for n BATCH
  let weights = weights_of(scores[n], top);
  total += weights;
#for r 4
  sums[4u * quad + r] = add_weighted(sums[4u * quad + r], weights[r], values[n]);
#end
#end
  totals[quad] = fma(totals[quad], kept, total);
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
  tops[quad] = vec4(LEAST);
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
    var part: Part;
#for own ROWS
    if (r == own) { part = Part(tops[own / 4u][own % 4u], totals[own / 4u][own % 4u], sums[own]); }
#end
    part = join_threads(thread, part, select(1u, groups, group == 0u), p.lanes);
    if (group == 0u) { finish(t, rows[r], octet, part); }
  }
}
