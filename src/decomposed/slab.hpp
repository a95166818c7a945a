// What one round of the route covers, and how its kernels read and write matrices.
//
// A kernel is a job: `teams()` teams of `threads()` threads each call `run(team)`. A team has an
// `index`, a `size` and each thread's `rank`; `max`, `sum` and `sync` wait for all of its threads.
// Jobs work with teams of any size.
#pragma once

#include "core/sequence.hpp"
#include "decomposed/functions.hpp"

#if defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__)
#define FOVEAL_UNROLLED _Pragma("unroll")
#define FOVEAL_AS_LOOP _Pragma("unroll 1")
#else
#define FOVEAL_UNROLLED
#define FOVEAL_AS_LOOP
#endif

namespace foveal::decomposed {

inline constexpr int kMostThreads = 1024;
/// Whole waves on every GPU.
inline constexpr int kThreadMultiple = 64;

/// A row of a slab's matrices, as a place in the call's arrays.
struct Place {
  int sequence = 0;
  int token = 0;
  int head = 0;

  [[nodiscard]] FOVEAL_SHARED Slot slot() const { return {sequence, token}; }
};

/// Some tokens and heads of `units` key heads, as the rows [unit, token, head]. The units are the
/// batch of a GEMM: neighbouring key heads of one sequence, or one key head of several sequences.
struct Slab {
  Place first;
  int units = 1;
  int tokens = 0;
  int heads = 1;
  /// From one unit to the next.
  int sequence_step = 0;
  int head_step = 0;

  [[nodiscard]] FOVEAL_SHARED int unit_rows() const { return tokens * heads; }
  [[nodiscard]] FOVEAL_SHARED int rows() const { return units * unit_rows(); }
  [[nodiscard]] FOVEAL_SHARED Place place(int row) const {
    const int unit = row / unit_rows();
    const int within = row % unit_rows();
    return {first.sequence + unit * sequence_step, first.token + within / heads,
            first.head + unit * head_step + within % heads};
  }
};

/// Kernels move eight neighbours at a time, at addresses that are multiples of 16.
inline constexpr int kRun = 8;
struct Run {
  float x[kRun];
};
struct alignas(16) Words {
  uint32_t at[4];
};

FOVEAL_SHARED Run load_run(const std::byte* from, DType dtype) {
  Run run;
  const auto low = load<Words>(from);
  if (dtype == DType::f32) {
    const auto high = load<Words>(from + sizeof(Words));
    FOVEAL_UNROLLED
    for (int i = 0; i < 4; ++i) {
      run.x[i] = same_bits<float>(low.at[i]);
      run.x[i + 4] = same_bits<float>(high.at[i]);
    }
    return run;
  }
  FOVEAL_UNROLLED
  for (int i = 0; i < kRun; ++i) {
    const auto bits = static_cast<uint16_t>(low.at[i / 2] >> i % 2 * 16);
    run.x[i] = dtype == DType::f16 ? from_f16(bits) : from_bf16(bits);
  }
  return run;
}

FOVEAL_SHARED uint32_t to_bf16_pair(float low, float high) {
#ifdef __CUDA_ARCH__
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return to_bf16(low) | uint32_t{to_bf16(high)} << 16;
#endif
}

FOVEAL_SHARED void store_run(std::byte* to, DType dtype, const Run& run) {
  const auto store_words = [](std::byte* at, auto word) {
    store(at, Words{{word(0), word(1), word(2), word(3)}});
  };
  const float* x = run.x;
  if (dtype == DType::f32) {
    store_words(to, [&](int i) { return same_bits<uint32_t>(x[i]); });
    store_words(to + sizeof(Words), [&](int i) { return same_bits<uint32_t>(x[i + 4]); });
  } else if (dtype == DType::f16) {
    store_words(to, [&](int i) { return to_f16(x[2 * i]) | uint32_t{to_f16(x[2 * i + 1])} << 16; });
  } else {
    store_words(to, [&](int i) { return to_bf16_pair(x[2 * i], x[2 * i + 1]); });
  }
}

/// Whether whole runs of these rows can be loaded and stored.
FOVEAL_SHARED bool has_aligned_runs(const Rows& rows, int channels) {
  const auto bits = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(rows.data)) |
                    rows.outer_stride | rows.token_stride | rows.head_stride;
  return is_float(rows.dtype) && rows.has_adjacent_channels() && channels % kRun == 0 &&
         bits % alignof(Words) == 0;
}

/// Row-major, in the workspace.
struct Matrix {
  std::byte* data = nullptr;
  DType dtype = DType::f32;
  /// The elements from one row to the next: a multiple of `kRun`.
  int64_t pitch = 0;

  [[nodiscard]] FOVEAL_SHARED std::byte* at(int64_t row, int64_t column) const {
    return data + (row * pitch + column) * stride_bytes(dtype);
  }
};

/// The first `columns` of a matrix's `rows`, shared out among teams run by run.
struct Runs {
  static constexpr int kThreads = 256;
  static constexpr int kMostTeams = 2048;

  Matrix matrix;
  int rows = 0;
  int columns = 0;

  [[nodiscard]] FOVEAL_SHARED int per_row() const { return ceil_div(columns, kRun); }
  /// Short rows go together, so that a team has a run for each thread.
  [[nodiscard]] FOVEAL_SHARED int rows_at_once() const { return ceil_div(kThreads, per_row()); }
  [[nodiscard]] FOVEAL_SHARED int teams() const {
    return clamp(ceil_div(rows, rows_at_once()), 1, kMostTeams);
  }
  [[nodiscard]] FOVEAL_SHARED static int threads() { return kThreads; }

  /// Calls `visit(row, column)` on this thread's runs.
  template <class Team, class Visit>
  FOVEAL_SHARED void for_each(const Team& team, Visit visit) const {
    const int step = rows_at_once();
    for (int first = team.index * step; first < rows; first += teams() * step) {
      const int count = clamp(rows - first, 0, step) * per_row();
      for (int i = team.rank; i < count; i += team.size) {
        visit(first + i / per_row(), i % per_row() * kRun);
      }
    }
  }
};

/// A slab's keys or values as a GEMM's left operand.
struct Operand {
  const std::byte* first_key = nullptr;
  /// In elements.
  int64_t key_stride = 0;
  int64_t unit_stride = 0;
};

}  // namespace foveal::decomposed
