#pragma once

#include "core/backend.hpp"
#include "cpu/kernels/formats.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// out = sum(exp(lse_i - lse) * out_i), with lse = log(sum(exp(lse_i))) over the parts i.
inline void merge_row(const MergeProblem& p, Slot slot, int head) {
  // flash_attn gives a row without keys an lse of +inf.
  const auto lse_of = [&](const MergePart& part) {
    const float lse = part.lse.number(slot.outer, slot.token, head);
    return lse == kInfinity ? -kInfinity : lse;
  };
  float max_lse = -kInfinity;
  for (const MergePart& part : p.parts) max_lse = std::max(max_lse, lse_of(part));
  double total = 0;
  for (const MergePart& part : p.parts) {
    if (lse_of(part) != -kInfinity) total += std::exp(lse_of(part) - max_lse);
  }
  store(p.merged.lse.at(slot.outer, slot.token, head),
        static_cast<float>(max_lse + std::log(total)));

  // Unlike a head, a merged row has no limit on its size.
  constexpr int kChannelsAtOnce = 512;
  float sums[kChannelsAtOnce];
  float numbers[kChannelsAtOnce];
  for (int first = 0; first < p.dv; first += kChannelsAtOnce) {
    const int count = std::min(kChannelsAtOnce, p.dv - first);
    clear_vectors(sums, count);
    for (const MergePart& part : p.parts) {
      // An empty part's output may hold anything.
      if (lse_of(part) == -kInfinity) continue;
      const int64_t stride = part.out.channel_stride;
      read_numbers(part.out.row(slot, head) + first * stride, part.out.dtype, stride, count,
                   numbers);
      const float share = std::exp(lse_of(part) - max_lse);
      for (int c = 0; c < count; ++c) sums[c] += share * numbers[c];
    }
    const Rows& out = p.merged.out;
    write_numbers(sums, total == 0 ? 0 : static_cast<float>(1 / total), count,
                  out.row(slot, head) + first * out.channel_stride, out.dtype, out.channel_stride);
  }
}

inline void merge_token(const MergeProblem& p, Slot slot) {
  for (int head = 0; head < p.heads; ++head) merge_row(p, slot, head);
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
