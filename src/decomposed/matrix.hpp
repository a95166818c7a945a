// The matrices in the workspace, and how kernels read and write them.
#pragma once

#include "core/problem.hpp"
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

/// Kernels move a run of eight adjacent elements at a time, in aligned 16-byte vectors.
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

/// The first `columns` of a matrix's `rows`, shared out among CTAs run by run.
struct Runs {
  static constexpr int kThreads = 256;
  static constexpr int kMostCtas = 2048;

  Matrix matrix;
  int rows = 0;
  int columns = 0;

  [[nodiscard]] FOVEAL_SHARED int per_row() const { return ceil_div(columns, kRun); }
  /// Short rows go together, so that a CTA has a run for each thread.
  [[nodiscard]] FOVEAL_SHARED int rows_at_once() const { return ceil_div(kThreads, per_row()); }
  [[nodiscard]] FOVEAL_SHARED int ctas() const {
    return clamp(ceil_div(rows, rows_at_once()), 1, kMostCtas);
  }
  [[nodiscard]] FOVEAL_SHARED static int threads() { return kThreads; }

  /// Calls `visit(row, column)` on this thread's runs.
  template <class AnyCta, class Visit>
  FOVEAL_SHARED void for_each(const AnyCta& cta, Visit visit) const {
    const int step = rows_at_once();
    for (int first = cta.index * step; first < rows; first += ctas() * step) {
      const int count = clamp(rows - first, 0, step) * per_row();
      for (int i = cta.thread; i < count; i += cta.threads) {
        visit(first + i / per_row(), i % per_row() * kRun);
      }
    }
  }
};

}  // namespace foveal::decomposed
