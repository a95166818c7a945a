#pragma once

#include "core/backend.hpp"
#include "cpu/kernels/formats.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

inline void merge_row(const MergeProblem& p, Slot slot, int head) {
  // flash_attn gives a row without keys an lse of +inf.
  const auto lse_of = [&](const MergePart& part) {
    const float lse = part.lse.number(slot.outer, slot.token, head);
    return lse == kInfinity ? -kInfinity : lse;
  };
  float top = -kInfinity;
  for (const MergePart& part : p.parts) top = std::max(top, lse_of(part));
  double total = 0;
  for (const MergePart& part : p.parts) {
    if (lse_of(part) != -kInfinity) total += std::exp(lse_of(part) - top);
  }
  store(p.merged.lse.at(slot.outer, slot.token, head), static_cast<float>(top + std::log(total)));

  // Unlike a head, a merged row has no limit on its size.
  constexpr int kChunk = 512;
  float sums[kChunk];
  float numbers[kChunk];
  for (int first = 0; first < p.dv; first += kChunk) {
    const int count = std::min(kChunk, p.dv - first);
    clear_vectors(sums, count);
    for (const MergePart& part : p.parts) {
      // An empty part's output may hold anything.
      if (lse_of(part) == -kInfinity) continue;
      const int64_t stride = part.out.channel_stride;
      read_numbers(part.out.row(slot, head) + first * stride, part.out.dtype, stride, count,
                   numbers);
      const float weight = std::exp(lse_of(part) - top);
      for (int c = 0; c < count; ++c) sums[c] += weight * numbers[c];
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
