// Subgroup matrices in the shape that the adapter offers, loaded from `room` and stored there.
// Places and strides count its vectors.
enable chromium_experimental_subgroup_matrix;
// Each subgroup works on a part of its own, which the compiler takes for divergence.
diagnostic(off, chromium.subgroup_matrix_uniformity);

#if F32_FACTORS
alias Factor = f32;
const FACTORS_PER_VECTOR = 4;
#else
enable f16;
alias Factor = f16;
const FACTORS_PER_VECTOR = 8;
#end

alias Left = subgroup_matrix_left<Factor, MATRIX_K, MATRIX_M>;
alias Right = subgroup_matrix_right<Factor, MATRIX_N, MATRIX_K>;
alias Sum = subgroup_matrix_result<f32, MATRIX_N, MATRIX_M>;

fn load_left(at: u32, stride: u32) -> Left {
  return subgroupMatrixLoad<Left, row_major>(&room, at, stride);
}

fn load_right(at: u32, stride: u32) -> Right {
  return subgroupMatrixLoad<Right, row_major>(&room, at, stride);
}

fn load_right_transposed(at: u32, stride: u32) -> Right {
  return subgroupMatrixLoad<Right, col_major>(&room, at, stride);
}

fn load_sum(at: u32, stride: u32) -> Sum {
  return subgroupMatrixLoad<Sum, row_major>(&room, at, stride);
}

fn store_sum(sum: Sum, at: u32, stride: u32) {
  subgroupMatrixStore<row_major>(&room, at, sum, stride);
}

fn multiply_add(a: Left, b: Right, sum: Sum) -> Sum {
  return subgroupMatrixMultiplyAccumulate(a, b, sum);
}
