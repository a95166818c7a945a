// Every kernel, for the instruction set that HWY_BASELINE_TARGETS names.
#pragma once

#include "cpu/isa.hpp"
#include "cpu/kernels/cache.hpp"
#include "cpu/kernels/decode.hpp"
#include "cpu/kernels/merge.hpp"
#include "cpu/kernels/prefill.hpp"
#include "cpu/kernels/short.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

template <class Engine>
void prefill(const Job& job, const Task& task, const Scratch& scratch) {
  // Decode steps that share a packed batch with prompts run on the decode engine.
  const Problem& p = *job.problem;
  const bool can_stream = !p.extra && !has_scale_bytes(p.k.dtype) && !has_scale_bytes(p.v.dtype);
  if (p.q_offsets && can_stream && !p.batch_invariant && task.rows_per_head() <= 2 * kStreamRows) {
    return attend<DecodeEngine>(job, task, scratch);
  }
  attend<Engine>(job, task, scratch);
}

inline constexpr Kernels kKernels{.prefill = prefill<PrefillEngine<FloatProducts>>,
                                  .decode = attend<DecodeEngine>,
                                  .short_keys = attend_short,
                                  .merge = merge_token,
                                  .convert = convert_token,
                                  .append = append_token,
                                  .measure = measure_token};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
