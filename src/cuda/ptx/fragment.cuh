// A warp's 16 rows of a matrix, spread over its lanes as mma.sync and wgmma leave them.
#pragma once

#include "cuda/ptx/ptx.cuh"

namespace foveal::cuda {

/// Four adjacent lanes, a quad, share two rows: `lane / 4` and 8 further on. Of every 8 columns
/// each lane holds an adjacent pair.
template <int Columns>
struct Fragment {
  static_assert(Columns % 8 == 0);
  /// The elements that a lane holds of one row.
  static constexpr int kPerRow = Columns / 4;

  float values[Columns / 2];

  /// Element `n` of the lane's row 0 or 1.
  FOVEAL_DEVICE float& operator()(int row, int n) { return values[n / 2 * 4 + row * 2 + n % 2]; }
  FOVEAL_DEVICE float operator()(int row, int n) const {
    return values[n / 2 * 4 + row * 2 + n % 2];
  }

  /// The `index`th run of `Width` columns.
  template <int Width>
  FOVEAL_DEVICE Fragment<Width>& part(int index) {
    return reinterpret_cast<Fragment<Width>*>(this)[index];
  }

  /// Calls `visit(row, n, element)` on all that the lane holds.
  template <class Visit>
  FOVEAL_DEVICE void for_each(Visit visit) {
    FOVEAL_UNROLL
    for (int i = 0; i < Columns / 2; ++i) visit(i / 2 % 2, i / 4 * 2 + i % 2, values[i]);
  }

  FOVEAL_DEVICE void scale_rows(const float (&factors)[2]) {
    for_each([&](int row, int, float& x) { x *= factors[row]; });
  }

  FOVEAL_DEVICE void clear() {
    for_each([](int, int, float& x) { x = 0; });
  }
};

/// The column of a lane's element `n` is `first_column() + column_step(n)`.
FOVEAL_DEVICE int first_column() { return lane_register() % 4 * 2; }
FOVEAL_DEVICE constexpr int column_step(int n) { return n / 2 * 8 + n % 2; }

/// Which of the warp's 16 rows the lane's row 0 or 1 is.
FOVEAL_DEVICE int row_in_warp(int row) { return lane_register() / 4 + row * 8; }

/// The same matrix in 16 bits, as the left operand of a product: four registers per 16 columns.
template <class T, int Columns>
struct Operand {
  uint32_t pairs[Columns / 4];

  FOVEAL_DEVICE void assign(const Fragment<Columns>& from) {
    FOVEAL_UNROLL
    for (int i = 0; i < Columns / 4; ++i) {
      pairs[i] = pack<T>(from.values[2 * i], from.values[2 * i + 1]);
    }
  }
};

FOVEAL_DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 1));
  return fmaxf(x, __shfl_xor_sync(kWholeWarp, x, 2));
}

FOVEAL_DEVICE uint32_t quad_or(uint32_t x) {
  x |= __shfl_xor_sync(kWholeWarp, x, 1);
  return x | __shfl_xor_sync(kWholeWarp, x, 2);
}

FOVEAL_DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kWholeWarp, x, 1);
  return x + __shfl_xor_sync(kWholeWarp, x, 2);
}

/// Word `i` of the quad's lane `j` becomes word `j` of lane `i`. That turns four pairs, 8 columns
/// apart, into 8 adjacent columns, and back.
FOVEAL_DEVICE void quad_transpose(uint32_t (&words)[4]) {
  const auto trade = [](uint32_t& low, uint32_t& high, int distance) {
    const bool upper = (lane_register() & distance) != 0;
    const uint32_t received = __shfl_xor_sync(kWholeWarp, upper ? low : high, distance);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  trade(words[0], words[1], 1);
  trade(words[2], words[3], 1);
  trade(words[0], words[2], 2);
  trade(words[1], words[3], 2);
}

}  // namespace foveal::cuda
