// The last kernel: out = O / l, where O = P V and l is the row sum.
//
// The GEMM multiplies hidden values by a probability of 0, and 0 * NaN is NaN. So where its sums
// are not finite, this kernel computes them again over only the keys that each row sees.
#pragma once

#include "core/masked.hpp"
#include "decomposed/row_block.hpp"

namespace foveal::decomposed {

struct Finish {
  /// A thread takes one run of this many rows of a matrix, which share each read of a value.
  static constexpr int kRows = 2;
  /// Sums restart after this many keys, which keeps long rows accurate.
  static constexpr int kKeysPerSum = 256;

  Problem p;
  RowBlock block;
  /// The keys of the columns of `probabilities`, and of `values`.
  KeyRange keys;
  Matrix probabilities;
  /// In the dtype of `probabilities`.
  Operand values;
  Matrix sums;
  /// For each row, what normalizes its sums. It is 0 if the row sees no key.
  const float* factors = nullptr;

  [[nodiscard]] FOVEAL_SHARED int ctas() const { return grid().ctas(); }
  [[nodiscard]] FOVEAL_SHARED static int threads() { return Runs::threads(); }

  template <class AnyCta>
  FOVEAL_SHARED void run(const AnyCta& cta) const {
    grid().for_each(cta, [&](int index, int column) {
      const int matrix = index / tiles_per_matrix();
      const int within = index % tiles_per_matrix() * kRows;
      const Tile tile{matrix, matrix * block.matrix_rows() + within,
                      clamp(block.matrix_rows() - within, 1, kRows), column};
      if (!keys.empty() && !has_finite_sums(tile)) sum_visible_values(tile);
      for (int r = 0; r < tile.rows; ++r) write(tile.first_row + r, column);
    });
  }

 private:
  struct Tile {
    int matrix;
    int first_row;
    int rows;
    int column;

    /// A short tile repeats its last row, so that loops over rows have a constant length.
    [[nodiscard]] FOVEAL_SHARED int row(int r) const { return first_row + clamp(r, 0, rows - 1); }
  };

  [[nodiscard]] FOVEAL_SHARED int tiles_per_matrix() const {
    return ceil_div(block.matrix_rows(), kRows);
  }
  [[nodiscard]] FOVEAL_SHARED Runs grid() const {
    return {sums, block.matrices * tiles_per_matrix(), p.dv};
  }

  /// Whether the run's sum is finite. If so, so is each element.
  FOVEAL_SHARED static bool has_finite_sum(const Run& run) {
    float sum = 0;
    FOVEAL_UNROLLED
    for (const float x : run.x) sum += x;
    return magnitude(sum) < kInfinity;
  }

  [[nodiscard]] FOVEAL_SHARED bool has_finite_sums(const Tile& tile) const {
    bool is_finite = true;
    FOVEAL_UNROLLED
    for (int r = 0; r < kRows; ++r) {
      is_finite &= has_finite_sum(load_run(sums.at(tile.row(r), tile.column), DType::f32));
    }
    return is_finite;
  }

  FOVEAL_SHARED void write(int row, int column) const {
    const Place at = block.place(row);
    const float factor = factors[row];
    Run run = load_run(sums.at(row, column), DType::f32);
    // Without keys no GEMM has run, and the sums hold anything.
    FOVEAL_UNROLLED
    for (float& x : run.x) x = factor == 0 ? 0 : x * factor;
    const Rows& out = p.out;
    std::byte* to = out.row(at.slot(), at.head) + column * out.channel_stride;
    if (has_aligned_runs(out, p.dv)) return store_run(to, out.dtype, run);
    FOVEAL_UNROLLED
    for (int i = 0; i < kRun; ++i) {
      if (column + i < p.dv) store_number(to + i * out.channel_stride, out.dtype, run.x[i]);
    }
  }

  [[nodiscard]] FOVEAL_SHARED KeyRange visible_to(Place at) const {
    return visible_keys(p, sequence_of(p, at.sequence), at.token);
  }

  /// A bit for each of the tile's rows that sees the key.
  [[nodiscard]] FOVEAL_SHARED unsigned rows_seeing(const Tile& tile, int key) const {
    unsigned bits = 0;
    FOVEAL_AS_LOOP
    for (int r = 0; r < tile.rows; ++r) {
      const Place at = block.place(tile.row(r));
      const bool sees =
          visible_to(at).contains(key) && !is_masked(p, at.sequence, at.head, at.token, key);
      bits |= (sees ? 1U : 0U) << r;
    }
    return bits;
  }

  /// Replaces the GEMM's sums.
  FOVEAL_SHARED void sum_visible_values(const Tile& tile) const {
    KeyRange seen{keys.hi, keys.lo};
    for (int r = 0; r < tile.rows; ++r) {
      store_run(sums.at(tile.row(r), tile.column), DType::f32, {});
      const KeyRange own = visible_to(block.place(tile.row(r)));
      if (own.empty()) continue;
      seen = {own.lo < seen.lo ? own.lo : seen.lo, own.hi > seen.hi ? own.hi : seen.hi};
    }
    for (int first = seen.lo; first < seen.hi; first += kKeysPerSum) {
      const KeyRange part{first, clamp(first + kKeysPerSum, 0, seen.hi)};
      // With a constant dtype the loop over keys has no branches on it.
      if (probabilities.dtype == DType::f32) add_values(tile, part, DType::f32);
      if (probabilities.dtype == DType::f16) add_values(tile, part, DType::f16);
      if (probabilities.dtype == DType::bf16) add_values(tile, part, DType::bf16);
    }
  }

  /// O += P V over the keys in `part`.
  FOVEAL_SHARED void add_values(const Tile& tile, KeyRange part, DType dtype) const {
    const int element = stride_bytes(dtype);
    const std::byte* first_value =
        values.first_key + (tile.matrix * values.matrix_stride + tile.column) * element;
    Run outs[kRows] = {};
    FOVEAL_AS_LOOP
    for (int64_t j = part.lo - keys.lo; j < part.hi - keys.lo; ++j) {
      const Run value = load_run(first_value + j * values.key_stride * element, dtype);
      const unsigned takers =
          has_finite_sum(value) ? ~0U : rows_seeing(tile, keys.lo + static_cast<int>(j));
      FOVEAL_UNROLLED
      for (int r = 0; r < kRows; ++r) {
        if ((takers >> r & 1) == 0) continue;
        const float probability =
            load_number(probabilities.at(tile.row(r), 0) + j * element, dtype);
        FOVEAL_UNROLLED
        for (int i = 0; i < kRun; ++i) outs[r].x[i] += probability * value.x[i];
      }
    }
    FOVEAL_UNROLLED
    for (int r = 0; r < kRows; ++r) {
      if (r >= tile.rows) continue;
      std::byte* to = sums.at(tile.row(r), tile.column);
      const Run earlier = load_run(to, DType::f32);
      FOVEAL_UNROLLED
      for (int i = 0; i < kRun; ++i) outs[r].x[i] += earlier.x[i];
      store_run(to, DType::f32, outs[r]);
    }
  }
};

}  // namespace foveal::decomposed
