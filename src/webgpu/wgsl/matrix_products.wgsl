// The two products of a block, by subgroup matrices. No thread can name the elements of a matrix,
// so each product passes through workgroup memory on its way to the threads' registers.
#include matrices

// In floats, after what is staged.
const PRODUCTS_AT = 4 * STAGED;
const PRODUCT_COLUMNS = max(KEYS, 8 * WIDTH);

var<workgroup> room: array<f32, PRODUCTS_AT + ROWS * PRODUCT_COLUMNS>;

fn put(at: u32, x: vec4f) {
#for i 4
  room[4u * at + i] = x[i];
#end
}

fn staged(at: u32) -> vec4f {
  return vec4(room[4u * at], room[4u * at + 1u], room[4u * at + 2u], room[4u * at + 3u]);
}

fn product_at(row: u32, quad: u32) -> vec4f { return staged(square_at(row, 0u) / 4u + quad); }

fn staged_key(row: u32) -> u32 { return row; }

// Where a square of the products is. The subgroups take the squares in turn.
fn square_at(row: u32, column: u32) -> u32 { return PRODUCTS_AT + row * PRODUCT_COLUMNS + column; }

fn clear_products() {
  for (var n = me; n < ROWS * PRODUCT_COLUMNS; n += THREADS) { room[PRODUCTS_AT + n] = 0.0; }
}

// An octet's halves are staged CHUNK vectors apart, so a square holds halves of two octets. That is
// fine, since queries and keys have the same order of channels, and those past the row are 0.
fn add_key_products(octets: u32) {
  for (var square = own_subgroup(); square < ROWS * KEYS / 64u; square += subgroup_count()) {
    let row = square / (KEYS / 8u) * 8u;
    let key = square % (KEYS / 8u) * 8u;
    var sum = load_sum(square_at(row, key), PRODUCT_COLUMNS);
    for (var c = 0u; c < 8u * CHUNK; c += 8u) {
      sum = multiply_add(load_left(4u * row * CHUNK_STRIDE + c, 4u * CHUNK_STRIDE),
                         load_right_transposed(4u * (KEYS_AT + key * CHUNK_STRIDE) + c,
                                               4u * CHUNK_STRIDE), sum);
    }
    store_sum(sum, square_at(row, key), PRODUCT_COLUMNS);
  }
}

fn collect_key_products() {
  workgroupBarrier();
#for n EACH*QUADS
  block[n] = product_at(own_row(n / QUADS), own_quad(n % QUADS));
#end
}

fn add_value_products(first_quad: u32) {
  for (var square = own_subgroup(); square < ROWS * WIDTH / 8u; square += subgroup_count()) {
    let row = square / WIDTH * 8u;
    let column = square % WIDTH * 8u;
    var sum = Sum();
    for (var key = 0u; key < VALUE_KEYS; key += 8u) {
      sum = multiply_add(load_left(4u * (row * P_STRIDE + first_quad) + key, 4u * P_STRIDE),
                         load_right(4u * VALUES_AT + key * 8u * WIDTH + column, 8u * WIDTH), sum);
    }
    store_sum(sum, square_at(row, column), PRODUCT_COLUMNS);
  }
  workgroupBarrier();
#for n EACH*OCTETS
  let row = own_row(n / OCTETS);
  let octet = lane + n % OCTETS * LANES;
  outputs[n] += Octet(product_at(row, octet), product_at(row, WIDTH + octet));
#end
  workgroupBarrier();
}
