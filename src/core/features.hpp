// Sets of features: those that a problem uses, and those that a route serves.
#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include "core/problem.hpp"

namespace foveal {

class Features {
 public:
  constexpr Features() = default;
  constexpr Features(std::initializer_list<Feature> features) {
    for (const Feature feature : features) bits_ |= uint64_t{1} << static_cast<int>(feature);
  }
  static Features used_by(const Problem& p);

  [[nodiscard]] constexpr bool empty() const { return bits_ == 0; }
  [[nodiscard]] constexpr bool has(Feature feature) const {
    return (Features{feature} - *this).empty();
  }
  [[nodiscard]] std::vector<std::string> names() const;

  friend constexpr Features operator|(Features a, Features b) {
    a.bits_ |= b.bits_;
    return a;
  }
  friend constexpr Features operator-(Features a, Features b) {
    a.bits_ &= ~b.bits_;
    return a;
  }

 private:
  uint64_t bits_ = 0;
};

// Groups that routes tend to serve together. A feature joins one only when all its users serve it.
inline constexpr Features kMasksAndScores{Feature::window,  Feature::q_start, Feature::key_ranges,
                                          Feature::mask,    Feature::bias,    Feature::alibi,
                                          Feature::softcap, Feature::sinks};
inline constexpr Features kRaggedBatches{Feature::q_offsets, Feature::kv_offsets,
                                         Feature::kv_lengths, Feature::page_table};
inline constexpr Features kFp8{Feature::fp8_queries, Feature::fp8_cache};
inline constexpr Features kGgmlCaches{Feature::q8_0, Feature::q4_0};
inline constexpr Features kEveryFormat =
    kFp8 | kGgmlCaches | Features{Feature::nvfp4, Feature::fp8_bf16};
inline constexpr Features kListedKeys{Feature::indices, Feature::extra};
inline constexpr Features kQkvBias{Feature::qkv_bias, Feature::capped_key_bias};
inline constexpr Features kOutputTransforms{Feature::out_rotary, Feature::out_format};
inline constexpr Features kTreeMask{Feature::tree_mask};
inline constexpr Features kDsMlaCache{Feature::fp8_ds_mla};
inline constexpr Features kBatchInvariance{Feature::batch_invariant};
inline constexpr Features kBlockMask{Feature::block_mask};
inline constexpr Features kDropout{Feature::dropout};

}  // namespace foveal
