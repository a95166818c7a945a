// Where AMD's 16x16 matrix instructions have each element, by AMD's Matrix Instruction Calculator
// (github.com/ROCm/amd_matrix_instruction_calculator, 1.3.2).
//
// In all of them `lane % 16` is the row of A and the column of B and D. A lane's `i`th element of A
// and B is the dot products' `term(lane, i)`, and its `i`th sum lies in `row(lane, i)` of D.
#pragma once

namespace foveal::model {

/// v_wmma_f32_16x16x16 in waves of 32. Both halves of a wave must hold the same A and B.
struct Rdna3 {
  static constexpr int kLanes = 32, kDepth = 16, kTerms = 16, kSums = 8;
  static constexpr int term(int /*lane*/, int i) { return i; }
  static constexpr int row(int lane, int i) { return 2 * i + lane / 16; }
};

/// v_wmma_f32_16x16x16 in waves of 32.
struct Rdna4 {
  static constexpr int kLanes = 32, kDepth = 16, kTerms = 8, kSums = 8;
  static constexpr int term(int lane, int i) { return i / 4 * 8 + lane / 16 * 4 + i % 4; }
  static constexpr int row(int lane, int i) { return lane / 16 * 8 + i; }
};

/// v_mfma_f32_16x16x16.
struct Cdna3 {
  static constexpr int kLanes = 64, kDepth = 16, kTerms = 4, kSums = 4;
  static constexpr int term(int lane, int i) { return lane / 16 * 4 + i; }
  static constexpr int row(int lane, int i) { return lane / 16 * 4 + i; }
};

/// v_mfma_f32_16x16x4_f32.
struct Cdna3F32 {
  static constexpr int kLanes = 64, kDepth = 4, kTerms = 1, kSums = 4;
  static constexpr int term(int lane, int /*i*/) { return lane / 16; }
  static constexpr int row(int lane, int i) { return Cdna3::row(lane, i); }
};

}  // namespace foveal::model
