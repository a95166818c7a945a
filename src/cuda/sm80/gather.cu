// Attention over the keys that `indices` or `extra` lists. Queries share no keys, so a warp takes
// one row, on the ordinary cores.
#include "core/masked.hpp"
#include "cuda/ops/row_kernel.cuh"
#include "cuda/runtime/faults.hpp"
#include "cuda/schedule/faults.cuh"
#include "cuda/schedule/tiles.cuh"
#include "cuda/sm80/gather.hpp"
#include "cuda/softmax/row_stats.cuh"

namespace foveal::cuda::sm80 {
namespace {

/// The sequence whose queries hold `slot`, if any does.
FOVEAL_DEVICE Sequence sequence_at(const Problem& p, Slot slot) {
  int index = slot.outer;
  for (int end = p.q_offsets ? p.batch : 0; end - index > 1;) {
    const int middle = index + (end - index) / 2;
    (p.q_offsets.integer(middle) <= slot.token ? index : end) = middle;
  }
  return sequence_of(p, index);
}

class GatheredRow {
 public:
  FOVEAL_DEVICE GatheredRow(const Problem& p, const Sequence& s, int query, int head,
                            FaultCode* fault_flag)
      : p_(p),
        s_(s),
        fault_flag_(fault_flag),
        query_(query),
        head_(head),
        kv_head_(head / p.group()) {}

  /// `q` and `output` are the warp's own rows in shared memory.
  FOVEAL_DEVICE void attend(float* q, float* output) const {
    const Slot slot = query_slot(p_, s_, query_);
    for_each_channel(p_.d, [&](int c) { q[c] = p_.q.number(slot, head_, c); });
    for_each_channel(p_.dv, [&](int c) { output[c] = 0; });
    if (head_ == 0)
      report(find_listed_fault(p_, s_, query_, {lane_index(), kWarpSize}), fault_flag_);
    RowStats stats;
    const KeyRange visible = visible_keys(p_, s_, query_);
    const KeyRange entries = p_.indices ? KeyRange{0, p_.index_count} : visible;
    for (int first = entries.lo; first < entries.hi; first += kWarpSize) {
      int key = first + lane_index();
      if (p_.indices) key = key < entries.hi ? p_.indices.integer(slot.outer, slot.token, key) : -1;
      if (!visible.contains(key) || is_masked(p_, s_.index, head_, query_, key)) key = -1;
      stats = add_keys(p_.k, p_.v, key, key < 0 ? Slot{} : key_slot(p_, s_, key), q, output, stats);
    }
    const Extra& extra = p_.extra;
    for (int first = 0; first < extra.index_count; first += kWarpSize) {
      const int entry = first + lane_index();
      const int key = entry < extra.index_count ? extra_key(extra, slot, entry) : -1;
      const Slot own = key < 0 ? Slot{} : extra_slot(extra, s_, key);
      stats = add_keys(extra.k, extra.v, key, own, q, output, stats);
    }
    const Normalizer normalizer(p_, head_, stats);
    for_each_channel(p_.dv, [&](int c) {
      store_number(p_.out.row(slot, head_) + c * p_.out.channel_stride, p_.out.dtype,
                   output[c] * normalizer.factor);
    });
    if (p_.lse && lane_index() == 0)
      store(p_.lse.at(slot.outer, slot.token, head_), normalizer.lse());
  }

 private:
  /// Joins one key from each lane into the row. -1 is none.
  FOVEAL_DEVICE RowStats add_keys(const Rows& k, const Rows& v, int key, Slot own, const float* q,
                                  float* output, RowStats earlier) const {
    const bool is_visible = key >= 0;
    const uint32_t visible_lanes = __ballot_sync(kWholeWarp, is_visible);
    const auto for_each_key = [&](auto visit) {
      for (uint32_t left = visible_lanes; left != 0; left &= left - 1) {
        const int lane = __ffs(static_cast<int>(left)) - 1;
        visit(lane, Slot{__shfl_sync(kWholeWarp, own.outer, lane),
                         __shfl_sync(kWholeWarp, own.token, lane)});
      }
    };

    float dot = 0;
    for_each_key([&](int lane, Slot slot) {
      float part = 0;
      for_each_channel(p_.d, [&](int c) { part += q[c] * k.number(slot, kv_head_, c); });
      part = warp_sum(part);
      if (lane == lane_index()) dot = part;
    });
    const float score = is_visible ? score_of(dot, key) : -kInfinity;
    const float top = across_warp(score, [](float a, float b) { return fmaxf(a, b); });
    const float share = score == -kInfinity ? 0 : expf(score - top);
    const Join join(earlier, {top, warp_sum(share)});

    for (int first = 0; first < p_.dv; first += kWarpSize) {
      const int c = min(first + lane_index(), p_.dv - 1);
      float sum = 0;
      for_each_key([&](int lane, Slot slot) {
        sum += __shfl_sync(kWholeWarp, share, lane) * v.number(slot, kv_head_, c);
      });
      if (c == first + lane_index()) output[c] = join(output[c], sum);
    }
    return join.stats;
  }

  FOVEAL_DEVICE float score_of(float dot, int key) const {
    if (const View<3>& key_dots = p_.qkv_bias.key_dots) {
      const Slot slot = query_slot(p_, s_, query_);
      dot += key_dots.number(slot.outer, slot.token, head_);
    }
    float score = dot * p_.scale;
    if (p_.softcap != 0) score = p_.softcap * tanhf(score / p_.softcap);
    if (p_.alibi) score -= p_.alibi.number(head_) * fabsf(__ll2float_rn(s_.q_start + query_ - key));
    return p_.bias ? score + p_.bias.number(s_.index, head_, query_, key) : score;
  }

  const Problem& p_;
  const Sequence& s_;
  FaultCode* fault_flag_;
  int query_;
  int head_;
  int kv_head_;
};

__global__ void __launch_bounds__(kRowThreads)
    gather_kernel(const __grid_constant__ ScheduledProblem args) {
  const Problem& p = args.problem;
  FaultCode* const fault_flag = args.schedule.fault_flag;
  __shared__ float rows[kRowWarps][2][kMaxHeadSize];
  await_previous_kernel();
  report_layout_faults(p, row_warp(), row_warps(), fault_flag);
  for_each_row(p.q, p.heads, [&](Slot slot, int head) {
    const Sequence s = sequence_at(p, slot);
    const int query = slot.token - s.first_query;
    if (query < 0 || query >= s.queries) return;
    GatheredRow(p, s, query, head, fault_flag).attend(rows[warp_index()][0], rows[warp_index()][1]);
  });
}

}  // namespace

void launch_gather(const Problem& p, const Context& context) {
  const DeviceScope scope(p.device);
  const Schedule schedule{.tiling = {}, .fault_flag = fault_flag(p.device)};
  if (p.batch > 0) {
    launch(gather_kernel, {p, schedule}, grid_for_rows(row_count(p.q, p.heads), p.device), p.device,
           context);
  }
  // With no split keys this only zeroes the padding.
  finish_schedule(p, schedule, context);
}

}  // namespace foveal::cuda::sm80
