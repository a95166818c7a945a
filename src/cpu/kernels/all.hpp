// Every kernel, for the instruction set that HWY_BASELINE_TARGETS names.
#pragma once

#include "cpu/isa.hpp"
#include "cpu/kernels/cache.hpp"
#include "cpu/kernels/decode.hpp"
#include "cpu/kernels/map_row.hpp"
#include "cpu/kernels/merge.hpp"
#include "cpu/kernels/prefill.hpp"
#include "cpu/kernels/short.hpp"
#include "cpu/kernels/unfused.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Whether `key_ranges` spread a task's queries over so many keys that they would share few tiles.
inline bool is_scattered(const Problem& p, const Task& task) {
  if (!p.key_ranges) return false;
  KeyRange all;
  KeyRange last;
  int64_t seen = 0;
  int64_t shared = 0;
  for (int query = task.queries.first; query < task.queries.end(); ++query) {
    const KeyRange keys = visible_keys(p, task.sequence, query);
    all = hull(all, keys);
    seen += keys.size();
    shared += overlap(keys, std::exchange(last, keys)).size();
  }
  return all.size() > 4 * kChunkKeys && seen < int64_t{2} * all.size() && 2 * shared < seen;
}

template <class Engine>
void prefill(const Job& job, const Task& task, const Scratch& scratch) {
  const Problem& p = *job.problem;
  const auto is_streamable = [](DType dtype) {
    return !is_packed(dtype) || is_blocked(dtype) || dtype == DType::nvfp4;
  };
  const bool can_stream =
      !p.extra && !p.dropout && is_streamable(p.k.dtype) && is_streamable(p.v.dtype);
  const auto kernel_for = [&](int rows) {
    const bool streams = can_stream && !p.batch_invariant && rows <= 2 * kStreamRows;
    return streams ? attend<DecodeEngine> : attend<Engine>;
  };
  if (job.schedule.splits == 1 && is_scattered(p, task)) {
    Task one = task;
    for (one.queries.count = 1; one.queries.first < task.queries.end(); ++one.queries.first) {
      kernel_for(one.rows_per_head())(job, one, scratch);
    }
    return;
  }
  // Decode steps that share a packed batch with prompts run on the decode engine.
  (p.q_offsets ? kernel_for(task.rows_per_head()) : attend<Engine>)(job, task, scratch);
}

inline constexpr Kernels kKernels{.prefill = prefill<PrefillEngine<FloatProducts>>,
                                  .decode = attend<DecodeEngine>,
                                  .short_keys = attend_short,
                                  .merge = merge_token,
                                  .convert = convert_token,
                                  .append = append_token,
                                  .measure = measure_token,
                                  .map_row = map_row,
                                  .largest_square = largest_square,
                                  .multiply = multiply_matrices,
                                  .cap = cap_scores,
                                  .normalize = normalize_scores};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
