// Q K^T by subgroup matrices. The queries stay in matrices throughout, unless their rows are WIDE
// and have to be taken WIDTH octets at a time.

const KEY_STEPS = 8 * WIDTH / MATRIX_K;
const KEY_COLUMNS = KEYS / MATRIX_N / COLUMN_SHARES;

// A scaled row drops what lies 2^39 below its largest element. That shows in a score once the
// largest elements of its query and key have too large a product, which this bounds as the product
// of their scales.
const MOST_SCALE = select(0x1p-4f, 0x1p-14f, SPLIT == 1);

alias Queries = array<Left, STRIPS * PARTS * KEY_STEPS>;
var<private> query_scales: array<f32, EACH>;

fn load_queries(t: Tile, first_octet: u32, queries: ptr<function, Queries>) {
  workgroupBarrier();
#loop i EACH
  var share: Share;
#loop c OCTETS
  share[c] = read_q(t, rows[own_row(i)], first_octet + lane + c * LANES);
#end
  query_scales[i] = stage_row(own_row(i), share);
#end
  workgroupBarrier();
#loop n STRIPS*PARTS*KEY_STEPS
  let row_at = strip_row(n / KEY_STEPS / PARTS) * STRIDE;
  (*queries)[n] = load_left(row_at + n / KEY_STEPS % PARTS * WIDTH + n % KEY_STEPS * STEP, STRIDE);
#end
  workgroupBarrier();
}

// Raw keys take so few registers that the next block's can be on their way.
const FETCHES_AHEAD = RAW == 1 && WIDE == 0;
var<private> fetched_keys: Fetched;

fn fetch_keys(t: Tile, first: i32, first_octet: u32) {
#loop n KEYS_EACH
  let slot = staged_slot(t, first, n);
#loop c OCTETS
  let octet = first_octet + lane + c * LANES;
#if RAW
  fetched_keys[n][c] = k_data[vector_index(p.k, slot, t.kv_head, octet, F16)];
#else
  fetched_keys[n][c] = read_k(t, slot, octet);
#end
#end
#end
}

fn hold_queries(t: Tile, queries: ptr<function, Queries>) {
  if (FETCHES_AHEAD) { fetch_keys(t, first_step(t.keys, KEYS), 0u); }
  if (WIDE == 0) { load_queries(t, 0u, queries); }
}

fn multiply_staged_keys(queries: ptr<function, Queries>) {
  var sums: array<Sum, KEY_COLUMNS * STRIPS>;
  // Under Dawn a declaration in a loop does not clear its matrices.
#loop n KEY_COLUMNS*STRIPS
  sums[n] = Sum();
#end
#loop term TERMS
#loop k KEY_STEPS
#loop column KEY_COLUMNS
  let keys = load_right_transposed(
      own_column(column) * STRIDE + right_part(term) * WIDTH + k * STEP, STRIDE);
#loop s STRIPS
  let left = (*queries)[(s * PARTS + left_part(term)) * KEY_STEPS + k];
  sums[column * STRIPS + s] = multiply_add(left, keys, sums[column * STRIPS + s]);
#end
#end
#end
#end
#if OVERLAYS
  workgroupBarrier();
#end
  if (owns_share()) {
#loop n KEY_COLUMNS*STRIPS
    store_sum(sums[n], dots_at(strip_row(n % STRIPS), own_column(n / STRIPS) / 4u), DOT_STRIDE);
#end
  }
}

fn collect_dots() {
#for j QUADS
#if SCALES_CACHES
  let scales = quad_scales(0u, j);
#for i EACH
  needs_care |= largest(scales) * (query_scales[i] * abs(p.scale)) > MOST_SCALE;
#end
#else
  let scales = vec4(1.0);
#end
#for i EACH
  let dots = floats(dots_at(own_row(i), own_quad(j))) * query_scales[i] * scales;
#if WIDE
  block[i * QUADS + j] += dots;
#else
  block[i * QUADS + j] = dots;
#end
#end
#end
}

// The careful way, in f32 and straight from memory. Each turn moves the registers up by one.
fn multiply_keys_plainly(t: Tile, first: i32) {
  for (var n = 0u; n < EACH * QUADS; n++) {
    var dots = vec4f();
    for (var key = 0u; key < 4u; key++) {
      let slot = key_slot(t, t.keys, first + i32(4u * own_quad(n % QUADS) + key));
      var sum = 0.0;
      for (var c = 0u; c < octet_count(p.q); c++) {
        sum = add_dot(sum, read_q(t, rows[own_row(n / QUADS)], c), read_k(t, slot, c));
      }
      dots = vec4(dots.yzw, sum);
    }
#for i EACH*QUADS-1
    block[i] = block[i + 1u];
#end
    block[EACH * QUADS - 1] = dots;
  }
}

fn multiply_keys(t: Tile, first: i32, queries: ptr<function, Queries>, is_careful: bool) {
#if GENERAL
  place_keys(t, first);
#end
  if (is_careful) {
    multiply_keys_plainly(t, first);
    return;
  }
#if WIDE
  block = array<vec4f, EACH * QUADS>();
  for (var first_octet = 0u; first_octet < octet_count(p.q); first_octet += WIDTH) {
    load_queries(t, first_octet, queries);
#else
  {
    const first_octet = 0u;
#end
    if (!FETCHES_AHEAD) { fetch_keys(t, first, first_octet); }
#if DEFERS
    // The last block's values may still be in use.
    workgroupBarrier();
#end
    stage_cache(t, first, &fetched_keys, p.k.channels - 8u * first_octet, 0u);
    workgroupBarrier();
    if (FETCHES_AHEAD) { fetch_keys(t, first + KEYS, 0u); }
    multiply_staged_keys(queries);
    workgroupBarrier();
    collect_dots();
  }
}
