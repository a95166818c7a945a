// How Hopper's routes see the scales of an fp8 cache.
#pragma once

#include "cuda/tma/wide_rules.hpp"

namespace foveal::cuda::sm90 {

/// Whether all of a sequence's rows of one head have the same scale, or none.
inline bool has_head_scale(const Problem& p, const Rows& rows) {
  const auto& strides = rows.scales.strides;
  return strides[1] == 0 && strides[3] == 0 && (!p.page_table || strides[0] == 0);
}

/// Whether rows of `channels` have one scale each, or one for each 128 channels.
inline bool has_row_scales(const Rows& rows, int channels) {
  return rows.scales &&
         (rows.channels_per_scale == channels || rows.channels_per_scale == kLatentScaleChannels);
}

/// Gives fp8_ds_mla its scales as if they were an array of their own, as fp8 has them.
inline Problem spelled_out(Problem p) {
  if (p.k.dtype != DType::fp8_ds_mla) return p;
  p.k.channels_per_scale = kLatentScaleChannels;
  p.k.scales = {.data = p.k.data == nullptr ? nullptr : p.k.data + ds_mla_offset(0),
                .strides = {p.k.outer_stride, p.k.token_stride, p.k.head_stride, sizeof(float)},
                .present = true};
  return p;
}

/// `misfit` for 16-bit queries over fp8 or fp8_ds_mla.
inline Refusal misfit_codes(Problem p) {
  if (p.q.dtype == DType::fp8) return "it needs q in f16 or bf16";
  if (p.k.dtype == DType::fp8_ds_mla) {
    if (p.q.dtype != DType::bf16) return "it reads fp8_ds_mla only for bf16 queries";
    p.k.dtype = DType::fp8;
  }
  return misfit(p, true);
}

/// Whether the values are the keys' first channels, and each has its key's scale.
inline bool shares_coded_values(const Problem& p) {
  return cuda::wide::shares_all_values(p) &&
         (p.k.scales.strides[3] == 0 || p.k.channels_per_scale == p.v.channels_per_scale);
}

}  // namespace foveal::cuda::sm90
