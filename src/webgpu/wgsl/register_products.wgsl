// The two products of a block, by multiply-adds in each thread's registers.

var<workgroup> room: array<vec4f, STAGED>;

fn put(at: u32, x: vec4f) { room[at] = x; }
fn staged(at: u32) -> vec4f { return room[at]; }

// The key in a row of `room`. The lanes' keys are four apart, but their rows are neighbours.
fn staged_key(row: u32) -> u32 { return row % (KEYS / 4u) * 4u + row / (KEYS / 4u); }

fn add_product(sum: vec4f, m: mat4x4f, x: vec4f) -> vec4f {
  return fma(m[3], x.wwww, fma(m[2], x.zzzz, fma(m[1], x.yyyy, fma(m[0], x.xxxx, sum))));
}

fn four_vectors(at: u32, stride: u32) -> mat4x4f {
  return mat4x4f(room[at], room[at + stride], room[at + 2u * stride], room[at + 3u * stride]);
}

fn clear_products() { block = array<vec4f, EACH * QUADS>(); }
fn collect_key_products() {}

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
