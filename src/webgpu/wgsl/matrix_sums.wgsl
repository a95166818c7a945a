// The matrices in which P V is summed. They cannot be rescaled by rows, so each row has a scale
// beside them. A precise result takes them into its registers after each block, which keeps the
// matrix units from truncating a long sum. Any other DEFERS that to the end of the tile.

// The sums pass through `room` in rounds of COLUMNS columns.
const ROUNDS = 8 * WIDTH / COLUMNS;
const ROUND_SUMS = COLUMNS / MATRIX_N / COLUMN_SHARES * STRIPS;
const ROUND_OCTETS = OCTETS / ROUNDS;
const SUM_STRIDE = COLUMNS / 4 + 1;

alias Sums = array<Sum, ROUNDS * ROUND_SUMS>;

// What turns each row of the sums into a term of the output. Weights are divided by it.
var<private> sum_scales: array<f32, EACH>;

fn clear_sums(sums: ptr<function, Sums>) {
#loop n ROUNDS*ROUND_SUMS
  (*sums)[n] = Sum();
#end
}

fn sum_at(n: u32) -> u32 {
  return WEIGHTS_AT + strip_row(n % STRIPS) * SUM_STRIDE + own_column(n / STRIPS) / 4u;
}

fn own_sums_at(i: u32, c: u32) -> u32 {
  return WEIGHTS_AT + own_row(i) * SUM_STRIDE + 2u * (lane + c * LANES);
}

fn show_sums(sums: ptr<function, Sums>, round: u32) {
  workgroupBarrier();
  if (owns_share()) {
#loop n ROUND_SUMS
    store_sum((*sums)[round * ROUND_SUMS + n], sum_at(n), SUM_STRIDE);
#end
  }
  workgroupBarrier();
}

// Adds the sums to the output, and clears them.
fn collect_sums(sums: ptr<function, Sums>) {
#for round ROUNDS
  show_sums(sums, round);
#for i EACH
#for c ROUND_OCTETS
  const n = i * OCTETS + round * ROUND_OCTETS + c;
  let at = own_sums_at(i, c);
  outputs[n] = add_scaled(outputs[n], sum_scales[i], Octet(floats(at), floats(at + 1u)));
#end
#end
#end
  clear_sums(sums);
}

#if DEFERS
// Each row's largest weight so far.
var<private> peaks: array<f32, EACH>;
// A weight below this share of the peak cannot show in the result.
const NEGLIGIBLE = 0x1p-60f;

fn finish_values(sums: ptr<function, Sums>) { collect_sums(sums); }

fn multiply_rows(sums: ptr<function, Sums>, factors: array<f32, EACH>) {
#loop round ROUNDS
  show_sums(sums, round);
#for i EACH
#for n 2*ROUND_OCTETS
  let at = own_sums_at(i, n / 2u) + n % 2u;
  room[at] = bitcast<vec4u>(floats(at) * factors[i]);
#end
#end
  workgroupBarrier();
#loop n ROUND_SUMS
  (*sums)[round * ROUND_SUMS + n] = load_sum(sum_at(n), SUM_STRIDE);
#end
#end
  workgroupBarrier();
}

// The scales stay until some row's weights would overflow f16, or come near its subnormals. A new
// scale brings the row's peak to about 2^10, which leaves room to grow. For a block far below the
// peak it is that block's own, so that the keys beside a dominant one keep their bits.
fn fit_scales(t: Tile, first: i32, heaviest: PerRow, sums: ptr<function, Sums>) {
  var fits = true;
#for i EACH
  // Among tiny values a rescaling can make a scale underflow while its sums still count.
  needs_care |= sum_scales[i] < 0x1p-126f && peaks[i] > 0x1p-30f * heaviest[i];
  peaks[i] = max(peaks[i], heaviest[i]);
  fits &= heaviest[i] <= 60000.0 * sum_scales[i] &&
          (heaviest[i] >= 0x1p-8f * sum_scales[i] || heaviest[i] <= NEGLIGIBLE * peaks[i]);
#end
  if (!fits) { atomicStore(&unfit_block, first); }
  if (workgroupUniformLoad(&unfit_block) == first) {
    var factors: array<f32, EACH>;
#for i EACH
    let is_far_below = heaviest[i] < 0x1p-17f * peaks[i] && heaviest[i] > NEGLIGIBLE * peaks[i];
    let scale = 16.0 * scaling_for(select(peaks[i], heaviest[i], is_far_below)).y;
    factors[i] = sum_scales[i] / scale;
    sum_scales[i] = scale;
#end
    if (first != first_step(t.keys, KEYS)) { multiply_rows(sums, factors); }
  }
}

fn weight_factor(i: u32) -> f32 { return 1.0 / max(sum_scales[i], 0x1p-126f); }
#else
fn finish_values(sums: ptr<function, Sums>) {}

fn fit_scales(t: Tile, first: i32, heaviest: PerRow, sums: ptr<function, Sums>) {
#for i EACH
  sum_scales[i] = select(1.0, scaling_for(heaviest[i]).y, SCALES == 1);
#end
}

// The exact reciprocal of a power of two.
fn weight_factor(i: u32) -> f32 {
  return bitcast<f32>((254u << 23u) - bitcast<u32>(sum_scales[i]));
}
#end
