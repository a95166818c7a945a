// Chooses the instructions of decode's products, and gives the queries the form that those need.
#pragma once

#include "cpu/isa.hpp"
#include "cpu/kernels/integer_values.hpp"
#include "cpu/kernels/rows.hpp"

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
  dot_keys<DType::f32, Rows, Step>(words, queries, scores);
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
