// Chooses the instructions of decode's products, and gives the queries the form that those need.
#pragma once

#include "cpu/isa.hpp"
#include "cpu/kernels/fp8_words.hpp"
#include "cpu/kernels/integer_values.hpp"
#include "cpu/kernels/stream_reader.hpp"
#include "platform/x86.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// With neither, queries are f32 and keys are widened.
struct KeyDots {
  void (*integers)(const Stream&, Matrix queries, int rows, float* scores) = nullptr;
  /// By number of rows less 1.
  const StreamKernel* words = nullptr;
};

#if HWY_ARCH_ARM_A64
/// Queries and keys as they are stored, two channels in each lane.
template <class Step, int Rows>
void dot_words(const Stream& keys, Matrix queries, float* scores) {
  Stream words = keys;
  words.channels /= 2;
  dot_keys<DType::f32, Rows, stream_pair<DType::f32>, Step>(words, queries, scores);
}

template <class Step>
inline constexpr StreamKernel kWordKernels[] = {dot_words<Step, 1>, dot_words<Step, 2>,
                                                dot_words<Step, 3>, dot_words<Step, 4>};

inline const StreamKernel* word_kernels(const Problem& p) {
  if (p.q.dtype != p.k.dtype || !is_plain(p.q, p.d) || !is_plain(p.k, p.d) || p.qkv_bias.q ||
      p.d % (2 * kPairChannels) != 0) {
    return nullptr;
  }
  const Units units = current_isa().units;
  if (p.k.dtype == DType::f16 && units >= Units::f16) return kWordKernels<F16Step>;
  return p.k.dtype == DType::bf16 && units >= Units::bf16 ? kWordKernels<Bf16Step> : nullptr;
}
#endif

#ifdef FOVEAL_FP8_WORDS
/// Intel's bf16 dot products are slower than its products in f32.
inline bool takes_fp8_words(const Problem& p, const Rows& cache, int channels) {
  return p.q.dtype == DType::bf16 && has_fp8_row_scales(cache, channels) &&
         current_isa().units >= Units::bf16 && platform::is_amd() && platform::has_avx512vbmi();
}

/// Whether each scale is a bf16, so that one term can hold a scaled probability. Other scales would
/// round that of a row's strongest key, which is usually 1, and alike in every row.
inline bool has_bf16_scales(const Rows& cache, Span heads) {
  if (!cache.scales) return true;
  if (!has_shared_scales(cache)) return false;
  for (int head = heads.first; head < heads.end(); ++head) {
    if ((load<uint32_t>(cache.scales.at(0, 0, head, 0)) & 0xFFFF) != 0) return false;
  }
  return true;
}
#endif

/// To transpose q8_0's codes pays from two rows on.
inline bool are_integers_faster(const Job& job, const Task& task, const Row& row) {
  const Problem& p = *job.problem;
  const int keys = p.indices ? p.index_count : row.visible.size();
  return is_blocked(p.k.dtype) && current_isa().units >= Units::bytes &&
         keys / job.schedule.splits >= kKeysWorthIntegers &&
         (p.k.dtype == DType::q4_0 || task.rows_per_head() > 1);
}

inline KeyDots load_stream_queries(const Job& job, const Task& task, const Scratch& scratch) {
  const Problem& p = *job.problem;
#if HWY_ARCH_ARM_A64
  if (const StreamKernel* words = word_kernels(p)) {
    for_each_query(p, task, scratch.rows, {0, task.rows()}, [&](int r, Slot slot, int head) {
      memcpy(scratch.queries[r], p.q.row(slot, head), row_bytes(p.q.dtype, p.d));
    });
    return {.words = words};
  }
#endif
  read_queries(p, task, scratch, {0, task.rows()});
#ifdef FOVEAL_FP8_WORDS
  if (takes_fp8_words(p, p.k, p.d) && p.d % kLookupCodes == 0 && !p.qkv_bias.q) {
    static constexpr StreamKernel kKernels[] = {dot_fp8_words<1>, dot_fp8_words<2>,
                                                dot_fp8_words<3>, dot_fp8_words<4>};
    for (int r = 0; r < task.rows(); ++r) narrow_query(scratch.queries[r], p.d);
    return {.words = kKernels};
  }
#endif
#ifdef FOVEAL_BYTE_STEP
  using enum DType;
  if (!are_integers_faster(job, task, scratch.rows[0])) return {};
  if (const int digits = make_integers(scratch.queries, task.rows(), p.d, p.k.dtype)) {
    if (digits == 2 && p.q.dtype != f32) {
      return {.integers = p.k.dtype == q8_0 ? dot_integers<q8_0, 2> : dot_integers<q4_0, 2>};
    }
    return {.integers = p.k.dtype == q8_0 ? dot_integers<q8_0, 3> : dot_integers<q4_0, 3>};
  }
#endif
  return {};
}

/// O += P V on bf16 words. Without `split`, values are widened to f32.
struct ValueWords {
  void (*split)(float* probabilities, int keys) = nullptr;
  /// By number of rows less 1.
  const StreamKernel* add = nullptr;
  const StreamKernel* add_without_nan = nullptr;
};

inline ValueWords value_words_of([[maybe_unused]] const Problem& p,
                                 [[maybe_unused]] const Task& task) {
#ifdef FOVEAL_FP8_WORDS
  if (!takes_fp8_words(p, p.v, p.dv)) return {};
  if (has_bf16_scales(p.v, task.kv_heads)) {
    return {split_probabilities<1>, kAddFp8Words<1, false>, kAddFp8Words<1, true>};
  }
  return {split_probabilities<2>, kAddFp8Words<2, false>, kAddFp8Words<2, true>};
#else
  return {};
#endif
}

using IntegerValueKernel = void (*)(const Stream&, Matrix outs, const float* probabilities,
                                    int keys, bool clears_non_finite);

/// By number of rows less 1, or null where values are widened to f32.
inline const IntegerValueKernel* integer_value_kernels([[maybe_unused]] const Problem& p,
                                                       [[maybe_unused]] const Task& task) {
#ifdef FOVEAL_INTEGER_VALUES
  using enum DType;
  static constexpr IntegerValueKernel kKernels[][kStreamRows] = {
      {add_integers<q8_0, 1>, add_integers<q8_0, 2>, add_integers<q8_0, 3>, add_integers<q8_0, 4>},
      {add_integers<q4_0, 1>, add_integers<q4_0, 2>, add_integers<q4_0, 3>, add_integers<q4_0, 4>}};
  if (is_blocked(p.v.dtype) && p.q.dtype != f32 && task.rows_per_head() > 2 &&
      current_isa().units >= Units::bytes) {
    return kKernels[p.v.dtype == q8_0 ? 0 : 1];
  }
#endif
  return nullptr;
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
