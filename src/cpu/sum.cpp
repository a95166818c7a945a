#include "cpu/sum.hpp"

#include <algorithm>

#include "cpu/thread_pool.hpp"

namespace foveal::cpu {
namespace {

constexpr double kSecondsPerElement = 0.4e-9;
constexpr int kElementsPerTask = 1 << 14;

bool has_adjacent(const View<4>& view, DType dtype) {
  return view && view.dtype == dtype && view.strides[3] == stride_bytes(dtype);
}

/// Whether `pad_row` serves: an f32 array and one kind of padding.
bool is_padded_copy(const SumProblem& p) {
  return has_adjacent(p.out, DType::f32) && has_adjacent(p.a, DType::f32) && !p.b &&
         (p.lengths ? !p.keeps : has_adjacent(p.keeps, DType::i32));
}

void pad_row(const SumProblem& p, int i, int j, int k) {
  const auto pad = [out = p.out.at(i, j, k, 0), a = p.a.at(i, j, k, 0), width = p.shape[3],
                    term = p.padding_term](auto is_kept) {
    for (int l = 0; l < width; ++l) {
      const size_t at = l * sizeof(float);
      store(out + at, load<float>(a + at) + (is_kept(l) ? 0 : term));
    }
  };
  if (p.lengths) return pad([length = p.lengths.integer(i)](int l) { return l < length; });
  pad([keeps = p.keeps.at(i, j, k, 0)](int l) { return load<int>(keeps + l * sizeof(int)) > 0; });
}

/// The rows from `first` to `end` of the third axis.
void sum_rows(const SumProblem& p, int i, int j, int first, int end) {
  const int width = p.shape[3];
  const DType dtype = p.out.dtype;
  const int64_t bytes = int64_t{width} * stride_bytes(dtype);
  const bool is_unpadded = has_adjacent(p.out, dtype) && !p.keeps && !p.lengths;
  const bool is_zero = is_unpadded && !p.a && !p.b;
  const bool is_plain = is_unpadded && has_adjacent(p.a, dtype);
  if (is_plain && !p.b && p.out.strides[2] == bytes && p.a.strides[2] == bytes) {
    std::memcpy(p.out.at(i, j, first, 0), p.a.at(i, j, first, 0), (end - first) * bytes);
    return;
  }
  for (int k = first; k < end; ++k) {
    std::byte* out = p.out.at(i, j, k, 0);
    if (is_zero) {
      std::memset(out, 0, bytes);
    } else if (is_plain && !p.b) {
      std::memcpy(out, p.a.at(i, j, k, 0), bytes);
    } else if (is_plain && dtype == DType::f32 && has_adjacent(p.b, dtype)) {
      const std::byte* a = p.a.at(i, j, k, 0);
      const std::byte* b = p.b.at(i, j, k, 0);
      for (int64_t at = 0; at < bytes; at += sizeof(float)) {
        store(out + at, load<float>(a + at) + load<float>(b + at));
      }
    } else if (is_padded_copy(p)) {
      pad_row(p, i, j, k);
    } else {
      for (int l = 0; l < width; ++l) p.compute(i, j, k, l);
    }
  }
}

}  // namespace

void sum(const SumProblem& p, const Context& context) {
  const int rows = std::max(kElementsPerTask / p.shape[3], 1);
  const int blocks = ceil_div(p.shape[2], rows);
  const int64_t tasks = int64_t{p.shape[0]} * p.shape[1] * blocks;
  ThreadPool& pool = pool_of(context);
  const double seconds = kSecondsPerElement * static_cast<double>(p.rows()) * p.shape[3];
  parallel_for(pool, threads_worth(seconds, pool.size()), tasks, 1, [&](int, int64_t task) {
    const int64_t plane = task / blocks;
    const int first = static_cast<int>(task % blocks) * rows;
    sum_rows(p, static_cast<int>(plane / p.shape[1]), static_cast<int>(plane % p.shape[1]), first,
             std::min(first + rows, p.shape[2]));
  });
}

}  // namespace foveal::cpu
