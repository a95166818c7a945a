// The bits that tell tcgen05.mma what to multiply, and the addresses of tensor memory.
#pragma once

#include "cuda/tma/layout.hpp"

namespace foveal::cuda::sm100 {

/// The length of the sums in one instruction.
inline constexpr int kProductDepth = 16;

/// Tensor memory is 128 lanes by 512 columns of 32 bits. Addresses add like vectors.
FOVEAL_SHARED constexpr uint32_t tensor_address(int lane, int column) {
  return lane << 16 | column;
}

/// What the right operand of a product is summed over.
enum class Summed { channels, tokens };

/// A product of 16-bit operands that sums in f32. The left operand is summed along its rows.
FOVEAL_SHARED constexpr uint32_t instruction_descriptor(bool is_bf16, int rows, int columns,
                                                        Summed right) {
  constexpr uint32_t kSumsInF32 = 1U << 4;
  const uint32_t formats = is_bf16 ? 1U << 7 | 1U << 10 : 0;
  const uint32_t is_transposed = right == Summed::tokens ? 1U << 16 : 0;
  return kSumsInF32 | formats | is_transposed | columns / 8 << 17 | rows / 16 << 24;
}

/// Panels in shared memory, as TMA's 128-byte swizzle leaves them. All fields count 16 bytes.
FOVEAL_SHARED constexpr uint64_t matrix_descriptor(uint32_t address, uint32_t leading_bytes) {
  constexpr uint32_t kEightRows = 8 * kPanelRowBytes / 16;
  constexpr uint32_t kVersion = 1U << 14;
  constexpr uint32_t kSwizzle = 2U << 29;
  const uint32_t low = address / 16 + (leading_bytes / 16 << 16);
  return uint64_t{kEightRows | kVersion | kSwizzle} << 32 | low;
}

/// All rows of the panel at `address`, and 16 channels from `channel` on.
FOVEAL_SHARED constexpr uint64_t channel_slice(uint32_t address, int channel) {
  return matrix_descriptor(address + channel * 2, 16);
}

/// All channels of the panels at `address`, and 16 rows from `token` on.
FOVEAL_SHARED constexpr uint64_t token_slice(uint32_t address, int token, int panel_bytes) {
  return matrix_descriptor(address + token * kPanelRowBytes, panel_bytes);
}

}  // namespace foveal::cuda::sm100
