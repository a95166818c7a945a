// tcgen05.mma in software: the issuing warp decodes the descriptors and multiplies with mma.sync.
#pragma once

#include "cuda/ptx/fragment.cuh"
#include "machine.cuh"

namespace foveal::model {

/// The sum's columns that are in registers at once.
inline constexpr int kStripColumns = 64;

/// Adds 16 x 16 by 16 x 8.
FOVEAL_DEVICE void multiply_add(float* sum, const uint32_t* left, const uint32_t* right,
                                bool is_bf16) {
#define FOVEAL_MMA(TYPE)                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
  if (is_bf16) {
    FOVEAL_MMA("bf16");
  } else {
    FOVEAL_MMA("f16");
  }
#undef FOVEAL_MMA
}

/// 16 rows of a step's left operand, as mma.sync takes them.
FOVEAL_DEVICE void fetch_left(uint32_t (&to)[4], const Chain& chain, int step, int first_row) {
  const int lane = lane_index();
  if (!chain.left_is_in_tensor_memory) {
    const Matrix left{chain.left[step]};
    return cuda::load_matrices(to, left.address(false, first_row + lane % 16, lane / 16 * 8));
  }
  const Cell first = Cell::at(chain.left[step]);
  FOVEAL_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int row = first_row + cuda::row_in_warp(i % 2);
    to[i] = machine()[first + cell_of_left(chain.instruction.rows(), row,
                                           cuda::first_column() + i / 2 * 8)];
  }
}

/// 16 columns of a right operand, as two instructions take them.
FOVEAL_DEVICE void fetch_right(uint32_t (&to)[4], Matrix right, bool is_mn_major,
                               int first_column) {
  const int lane = lane_index();
  if (is_mn_major) {
    cuda::load_transposed(to, right.address(true, first_column + lane / 16 * 8, lane % 16));
  } else {
    cuda::load_matrices(
        to, right.address(false, first_column + lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8));
  }
}

template <bool IsBFloat>
FOVEAL_DEVICE void run_strip(const Chain& chain, int first_row, int first_column) {
  const Instruction instruction = chain.instruction;
  const auto cells_of = [&](int row) {
    const Cell own = cell_of_sum(instruction.rows(), first_row + cuda::row_in_warp(row),
                                 first_column + cuda::first_column());
    return reinterpret_cast<float*>(&machine()[Cell::at(chain.sum) + own]);
  };
  float* const cells[2] = {cells_of(0), cells_of(1)};
  const bool adds = chain.adds;
  cuda::Fragment<kStripColumns> sum;
  sum.for_each([&](int row, int n, float& x) { x = adds ? cells[row][cuda::column_step(n)] : 0; });
  uint32_t next[4];
  fetch_left(next, chain, 0, first_row);
#pragma unroll 1
  for (int step = 0; step < chain.steps; ++step) {
    const uint32_t left[4] = {next[0], next[1], next[2], next[3]};
    if (step + 1 < chain.steps) fetch_left(next, chain, step + 1, first_row);
    const Matrix matrix = chain.right[step];
    uint32_t right[kStripColumns / 16][4];
    FOVEAL_UNROLL
    for (int n = 0; n < kStripColumns / 16; ++n) {
      fetch_right(right[n], matrix, instruction.right_is_mn_major(), first_column + n * 16);
    }
    FOVEAL_UNROLL
    for (int n = 0; n < kStripColumns / 8; ++n) {
      multiply_add(&sum.values[n * 4], left, &right[n / 2][n % 2 * 2], IsBFloat);
    }
  }
  sum.for_each([&](int row, int n, float& x) { cells[row][cuda::column_step(n)] = x; });
}

inline __device__ __noinline__ void run_chain() {
  Chain& chain = mailbox().chain;
  if (chain.steps == 0) return;
#pragma unroll 1
  for (int row = 0; row < chain.instruction.rows(); row += 16) {
#pragma unroll 1
    for (int column = 0; column < chain.instruction.columns(); column += kStripColumns) {
      if (chain.instruction.is_bf16()) {
        run_strip<true>(chain, row, column);
      } else {
        run_strip<false>(chain, row, column);
      }
    }
  }
  __syncwarp();
  chain.steps = 0;
  __syncwarp();
}

template <class Visit>
FOVEAL_DEVICE void for_each_patch_of(uint32_t address, int rows, int columns, Visit visit) {
  const Cell first = Cell::at(address);
  require(first.lane == 0 || (first.lane == 16 && rows == 64),
          "a product whose first lane is not 0, or 16 with 64 rows", address);
  for_each_patch(first, rows / 16, cell_of_sum(rows, 16, 0).lane, columns, visit);
}

/// Two products keep their order if they have the same sum and shape, or if the second overwrites
/// the left operand of the first.
FOVEAL_DEVICE void note_sum(uint32_t sum, Instruction instruction, bool adds) {
  for_each_patch_of(sum, instruction.rows(), instruction.columns(),
                    [&](Patch& kept, uint32_t address) {
                      const Patch patch = kept;
                      require_after_access(patch, address);
                      if (patch.sum != sum || patch.instruction != instruction.bits)
                        require_after_sum(patch, address);
                      require(!adds || patch.is_written != 0,
                              "a product that adds to unwritten columns", address);
                      kept.summed = mailbox().commits + 1;
                      kept.sum = sum;
                      kept.instruction = instruction.bits;
                      kept.is_written = 1;
                    });
}

FOVEAL_DEVICE void note_left(uint32_t left, uint32_t sum, Instruction instruction) {
  require(Cell::at(left).lane == Cell::at(sum).lane, "a left operand in other lanes than its sum",
          left);
  for_each_patch_of(left, instruction.rows(), 8, [&](Patch& kept, uint32_t address) {
    const Patch patch = kept;
    require_after_access(patch, address);
    require_after_sum(patch, address);
    kept.multiplied = mailbox().commits + 1;
  });
}

FOVEAL_DEVICE void check_matrix(Matrix matrix, bool is_mn_major, int extent) {
  require(matrix.is_modelled(), "a matrix descriptor that is invalid or not modelled", matrix.bits);
  uint32_t bytes = 0;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  const uint32_t first = cuda::shared_address(&mailbox());
  require(matrix.address(is_mn_major, 0, 0) - first < bytes &&
              matrix.address(is_mn_major, extent - 1, 15) - first < bytes,
          "a matrix outside shared memory", matrix.bits);
}

/// A commit covers only its own warp's products, and the model has one stream of them.
FOVEAL_DEVICE void require_issuing_warp() {
  if (mailbox().issuing_warp < 0) mailbox().issuing_warp = warp_number();
  require(mailbox().issuing_warp == warp_number(), "products or commits from a second warp");
}

inline __device__ __noinline__ void start_product(uint32_t sum, uint64_t left,
                                                  bool left_is_in_tensor_memory, Matrix right,
                                                  Instruction instruction, bool adds) {
  require_issuing_warp();
  require(instruction.is_modelled(), "an instruction descriptor that is invalid or not modelled",
          instruction.bits);
  check_matrix(right, instruction.right_is_mn_major(), instruction.columns());
  if (left_is_in_tensor_memory) {
    note_left(left, sum, instruction);
  } else {
    check_matrix({left}, false, instruction.rows());
  }

  Chain& chain = mailbox().chain;
  const bool continues = adds && chain.steps > 0 && chain.steps < Chain::kMostSteps &&
                         chain.sum == sum && chain.instruction.bits == instruction.bits &&
                         chain.left_is_in_tensor_memory == left_is_in_tensor_memory;
  if (!continues) {
    run_chain();
    note_sum(sum, instruction, adds);
    chain.sum = sum;
    chain.instruction = instruction;
    chain.adds = adds;
    chain.left_is_in_tensor_memory = left_is_in_tensor_memory;
  }
  __syncwarp();
  if (lane_index() == 0) {
    chain.left[chain.steps] = left;
    chain.right[chain.steps++] = right;
  }
  __syncwarp();
}

}  // namespace foveal::model
