// O += P V by subgroup matrices.
#include matrix_sums

const VALUE_STEPS = KEYS / MATRIX_K;
const WEIGHT_STRIDE = VECTORS * KEYS / 8 + 1;

var<private> fetched_values: Fetched;

// Starts the loads, which `add_values` needs only later.
fn fetch_values(t: Tile, first: i32) {
#loop n KEYS_EACH
  let slot = staged_slot(t, first, n);
#loop c OCTETS
  let octet = t.slice * WIDTH + lane + c * LANES;
#if RAW
  fetched_values[n][c] = v_data[vector_index(p.v, slot, t.kv_head, octet, F16)];
#else
  fetched_values[n][c] = read_v(t, slot, octet);
#end
#end
#end
}

// Turns the probabilities into the weights of the scaled values, and returns each row's largest.
fn weigh_block() -> PerRow {
  var heaviest = PerRow();
#for n EACH*QUADS
#if SCALES_CACHES
  block[n] *= quad_scales(KEYS, n % QUADS);
#end
  heaviest[n / QUADS] = max(heaviest[n / QUADS], largest(block[n]));
#end
  return across_lanes(heaviest, false);
}

fn stage_weights() {
#for i EACH
  let factor = weight_factor(i);
#for c QUADS/2
  const n = i * QUADS + 2u * c;
  stage_octet(WEIGHTS_AT + own_row(i) * WEIGHT_STRIDE, KEYS / 8, lane + c * LANES,
              Octet(block[n], block[n + 1u]) * factor);
#end
#end
}

fn multiply_staged_values(sums: ptr<function, Sums>) {
#loop term TERMS
#loop k VALUE_STEPS
  var weights: array<Left, STRIPS>;
#loop s STRIPS
  let row_at = WEIGHTS_AT + strip_row(s) * WEIGHT_STRIDE;
  weights[s] = load_left(row_at + left_part(term) * (KEYS / 8) + k * STEP, WEIGHT_STRIDE);
#end
#loop n ROUNDS*ROUND_SUMS/STRIPS
  let at = k * MATRIX_K * STRIDE + right_part(term) * WIDTH + own_column(n) / FACTORS_PER_VECTOR;
  let values = load_right(at, STRIDE);
#loop s STRIPS
  (*sums)[n * STRIPS + s] = multiply_add(weights[s], values, (*sums)[n * STRIPS + s]);
#end
#end
#end
#end
}

// The careful way, in f32 and straight from memory, leaving out the keys that are marked as hidden.
// Each turn moves the registers up by one.
fn add_visible_values(t: Tile, first: i32) {
#for n EACH*QUADS
  room[dots_at(own_row(n / QUADS), own_quad(n % QUADS))] = bitcast<vec4u>(block[n]);
#end
  workgroupBarrier();
  for (var n = 0u; n < EACH * OCTETS; n++) {
    var sum = outputs[0];
    for (var key = 0u; key < KEYS; key++) {
      let probability = floats(dots_at(own_row(n / OCTETS), key / 4u))[key % 4u];
      if (is_marked_hidden(probability)) { continue; }
      let slot = key_slot(t, t.keys, first + i32(key));
      sum = add_scaled(sum, probability,
                       read_v(t, slot, t.slice * WIDTH + lane + n % OCTETS * LANES));
    }
#for i EACH*OCTETS-1
    outputs[i] = outputs[i + 1u];
#end
    outputs[EACH * OCTETS - 1] = sum;
  }
  workgroupBarrier();
}

fn add_values(t: Tile, first: i32, sums: ptr<function, Sums>, is_careful: bool) {
  if (is_careful) {
    add_visible_values(t, first);
    return;
  }
#if OVERLAYS
  workgroupBarrier();
#end
  stage_cache(t, first, &fetched_values, p.v.channels - 8u * WIDTH * t.slice, KEYS);
  // For the values' scales, and until everybody has read the dot products.
  if (RAW * DEFERS == 0) { workgroupBarrier(); }
  fit_scales(t, first, weigh_block(), sums);
  stage_weights();
  workgroupBarrier();
  multiply_staged_values(sums);
  if (DEFERS == 0) { collect_sums(sums); }
}
