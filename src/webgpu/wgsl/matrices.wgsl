// Matrices of 8 by 8 floats in `room`, each held by a subgroup. Strides are between rows.

#if NATIVE_MATRICES
enable wgpu_cooperative_matrix;

alias Left = coop_mat8x8<f32, A>;
alias Right = coop_mat8x8<f32, B>;
alias Sum = coop_mat8x8<f32, C>;

// The subgroup's number, and how many there are.
var<private> subgroup_place: vec2u;
fn own_subgroup() -> u32 { return subgroup_place.x; }
fn subgroup_count() -> u32 { return subgroup_place.y; }

// The plain forms are for matrices whose columns are adjacent, and those with a T for rows.
fn load_left(at: u32, stride: u32) -> Left { return coopLoadT<Left>(&room[at], stride); }
fn load_right(at: u32, stride: u32) -> Right { return coopLoadT<Right>(&room[at], stride); }
fn load_right_transposed(at: u32, stride: u32) -> Right {
  return coopLoad<Right>(&room[at], stride);
}
fn load_sum(at: u32, stride: u32) -> Sum { return coopLoadT<Sum>(&room[at], stride); }
fn store_sum(sum: Sum, at: u32, stride: u32) { coopStoreT(sum, &room[at], stride); }
fn multiply_add(a: Left, b: Right, sum: Sum) -> Sum { return coopMultiplyAdd(a, b, sum); }
#else
// The model: a subgroup is eight threads, with one row of a sum each. A factor is a place in
// `room`.
struct Left { at: u32, row_stride: u32, column_stride: u32 }
alias Right = Left;
alias Sum = Octet;

fn own_subgroup() -> u32 { return me / 8u; }
fn subgroup_count() -> u32 { return THREADS / 8u; }

fn load_left(at: u32, stride: u32) -> Left { return Left(at, stride, 1u); }
fn load_right(at: u32, stride: u32) -> Right { return Right(at, stride, 1u); }
fn load_right_transposed(at: u32, stride: u32) -> Right { return Right(at, 1u, stride); }

fn matrix_row(m: Left, row: u32) -> Octet {
  var x: Octet;
#for i 8
  x[i / 4u][i % 4u] = room[m.at + row * m.row_stride + i * m.column_stride];
#end
  return x;
}

fn load_sum(at: u32, stride: u32) -> Sum { return matrix_row(load_left(at, stride), me % 8u); }

fn store_sum(sum: Sum, at: u32, stride: u32) {
#for i 8
  room[at + me % 8u * stride + i] = sum[i / 4u][i % 4u];
#end
}

fn multiply_add(a: Left, b: Right, sum: Sum) -> Sum {
  var result = sum;
  // `p.step_keys` is above 8, and keeps the compiler from unrolling what is only a model.
  for (var k = 0u; k < min(8u, u32(p.step_keys)); k++) {
    result = add_scaled(result, room[a.at + me % 8u * a.row_stride + k], matrix_row(b, k));
  }
  return result;
}
#end
