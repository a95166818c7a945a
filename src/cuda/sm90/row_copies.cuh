// What gathering fp8 rows needs beside the copies of their codes.
#pragma once

#include "cuda/ptx/ptx.cuh"

namespace foveal::cuda::sm90 {

/// Starts a copy of 4 bytes, or writes zeros if they do not exist.
FOVEAL_DEVICE void copy_word(uint32_t to, const std::byte* from, bool exists) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(exists ? 4 : 0)
               : "memory");
}

/// The address and the size are multiples of 16.
FOVEAL_DEVICE void prefetch_row(const std::byte* row, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row), "r"(bytes));
}

}  // namespace foveal::cuda::sm90
