// Every kernel, for the instruction set that HWY_BASELINE_TARGETS names.
#pragma once

#include "cpu/isa.hpp"
#include "cpu/kernels/cache.hpp"
#include "cpu/kernels/decode.hpp"
#include "cpu/kernels/merge.hpp"
#include "cpu/kernels/prefill.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

inline void prefill(const Job& job, const Task& task, const Scratch& scratch) {
  // Single tokens that share a packed batch with prompts.
  const Problem& p = *job.problem;
  if (p.q_offsets && !p.batch_invariant && task.rows() <= kDecodeRows) {
    return attend<DecodeEngine>(job, task, scratch);
  }
  attend<PrefillEngine>(job, task, scratch);
}

inline constexpr Kernels kKernels{prefill,       attend<DecodeEngine>, merge_token,
                                  convert_token, append_token,         measure_token};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
