// Matrices of 8 by 8 floats in `room`, each held by a team of threads. Strides are between rows.

#if NATIVE_MATRICES
enable wgpu_cooperative_matrix;

alias Left = coop_mat8x8<f32, A>;
alias Right = coop_mat8x8<f32, B>;
alias Sum = coop_mat8x8<f32, C>;

// A team is a subgroup: its number, and how many there are.
var<private> subgroup_place: vec2u;
fn team() -> u32 { return subgroup_place.x; }
fn teams() -> u32 { return subgroup_place.y; }

// The plain forms are for matrices whose columns are adjacent, and those with a T for rows.
fn load_left(at: u32, stride: u32) -> Left { return coopLoadT<Left>(&room[at], stride); }
fn load_right(at: u32, stride: u32) -> Right { return coopLoadT<Right>(&room[at], stride); }
fn load_right_transposed(at: u32, stride: u32) -> Right { return coopLoad<Right>(&room[at], stride); }
fn load_sum(at: u32, stride: u32) -> Sum { return coopLoadT<Sum>(&room[at], stride); }
fn store_sum(sum: Sum, at: u32, stride: u32) { coopStoreT(sum, &room[at], stride); }
fn multiply_add(a: Left, b: Right, sum: Sum) -> Sum { return coopMultiplyAdd(a, b, sum); }
#else
// The model: a team is eight threads, with one row each.
alias Left = array<f32, 8>;
alias Sum = array<f32, 8>;
struct Right { at: u32, row_stride: u32, column_stride: u32 }

fn team() -> u32 { return me / 8u; }
fn teams() -> u32 { return THREADS / 8u; }

fn load_left(at: u32, stride: u32) -> Left {
  var row: Left;
#for i 8
  row[i] = room[at + me % 8u * stride + i];
#end
  return row;
}

fn load_right(at: u32, stride: u32) -> Right { return Right(at, stride, 1u); }
fn load_right_transposed(at: u32, stride: u32) -> Right { return Right(at, 1u, stride); }
fn load_sum(at: u32, stride: u32) -> Sum { return load_left(at, stride); }

fn store_sum(sum: Sum, at: u32, stride: u32) {
#for i 8
  room[at + me % 8u * stride + i] = sum[i];
#end
}

fn multiply_add(a: Left, b: Right, sum: Sum) -> Sum {
  var result = sum;
#for n 64
  result[n % 8u] += a[n / 8u] * room[b.at + n / 8u * b.row_stride + n % 8u * b.column_stride];
#end
  return result;
}
#end
