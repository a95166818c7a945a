// The two products of a block, by multiply-adds in each thread's registers.

// `room` holds CHUNK octets of every query and key, and later the probabilities P and VALUE_KEYS
// values. The odd strides spread the rows over the banks.
const CHUNK_STRIDE = 2 * CHUNK + 1;
const KEYS_AT = ROWS * CHUNK_STRIDE;
const P_STRIDE = KEYS / 4 + 1;
const VALUES_AT = ROWS * P_STRIDE;
const STAGED = max((ROWS + KEYS) * CHUNK_STRIDE, VALUES_AT + VALUE_KEYS * 2 * WIDTH);

var<workgroup> room: array<vec4f, STAGED>;
var<workgroup> exchanged: array<vec4f, THREADS * ROW_QUADS>;

struct Thread { @builtin(local_invocation_index) index: u32 }

// Each four neighbours are two groups by two lanes, so that they read two queries and two keys,
// which workgroup memory serves faster than one and four.
fn place_thread(thread: Thread) {
  me = thread.index;
  group = (me & 1u) | (me / (2u * LANES) * 2u);
  lane = (me >> 1u) % LANES;
}

fn own_quad(j: u32) -> u32 { return lane + j * LANES; }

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

fn stage(at: u32, second_half: u32, x: Octet) {
  room[at] = x[0];
  room[at + second_half] = x[1];
}

// The key in a row of `room`. The lanes' keys are four apart, but their rows are neighbours.
fn staged_key(row: u32) -> u32 { return row % (KEYS / 4u) * 4u + row / (KEYS / 4u); }

fn add_product(sum: vec4f, m: mat4x4f, x: vec4f) -> vec4f {
  return fma(m[3], x.wwww, fma(m[2], x.zzzz, fma(m[1], x.yyyy, fma(m[0], x.xxxx, sum))));
}

fn four_vectors(at: u32, stride: u32) -> mat4x4f {
  return mat4x4f(room[at], room[at + stride], room[at + 2u * stride], room[at + 3u * stride]);
}

fn add_key_products(octets: u32) {
  for (var c = 0u; c < octets; c++) {
#for half 2
    var queries: array<vec4f, EACH>;
#for i EACH
    queries[i] = room[own_row(i) * CHUNK_STRIDE + half * CHUNK + c];
#end
#for j QUADS
    let keys = transpose(four_vectors(KEYS_AT + own_quad(j) * CHUNK_STRIDE + half * CHUNK + c,
                                      KEYS / 4u * CHUNK_STRIDE));
#for i EACH
    block[i * QUADS + j] = add_product(block[i * QUADS + j], keys, queries[i]);
#end
#end
#end
  }
}

// Nothing is held in matrices from one block to the next.
alias Queries = u32;
alias Sums = u32;
fn clear_sums(sums: ptr<function, Sums>) {}
fn fetch_values(t: Tile, first: i32) {}
fn finish_values(sums: ptr<function, Sums>) {}
fn hold_queries(t: Tile, held: ptr<function, Queries>) {}

// Q K^T, a chunk of the channels at a time.
fn multiply_keys(t: Tile, first_key: i32, held: ptr<function, Queries>, is_careful: bool) {
  place_keys(t, first_key);
  block = array<vec4f, EACH * QUADS>();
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
}

fn add_value_products(first_quad: u32) {
  for (var quad = 0u; quad < VALUE_KEYS / 4u; quad++) {
    var probabilities: array<vec4f, EACH>;
#for i EACH
    probabilities[i] = room[own_row(i) * P_STRIDE + first_quad + quad];
#end
#for c OCTETS
#for half 2
    let values = four_vectors(VALUES_AT + (8u * quad + half) * WIDTH + c * LANES + lane,
                              2u * WIDTH);
#for i EACH
    outputs[i * OCTETS + c][half] =
        add_product(outputs[i * OCTETS + c][half], values, probabilities[i]);
#end
#end
#end
  }
}

// `add_value_products` a key at a time, leaving out those that are marked as hidden.
fn add_visible_values(first_key: u32) {
  for (var key = 0u; key < VALUE_KEYS; key++) {
#for n EACH*OCTETS
    let column = first_key + key;
    let probability = room[own_row(n / OCTETS) * P_STRIDE + column / 4u][column % 4u];
    let at = VALUES_AT + key * 2u * WIDTH + n % OCTETS * LANES + lane;
    if (!is_marked_hidden(probability)) {
      outputs[n] = add_scaled(outputs[n], probability, Octet(room[at], room[at + WIDTH]));
    }
#end
  }
}

// O += P V. Nobody may be reading `room`.
fn add_values(t: Tile, first_key: i32, sums: ptr<function, Sums>, is_careful: bool) {
  let count = u32(min(t.keys.y - first_key, KEYS));
#for n EACH*QUADS
  room[own_row(n / QUADS) * P_STRIDE + own_quad(n % QUADS)] = block[n];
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
