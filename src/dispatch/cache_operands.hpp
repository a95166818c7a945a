// The arrays of a call that writes into a cache.
#pragma once

#include <vector>

#include "core/argument.hpp"
#include "foveal/cache.hpp"

namespace foveal {

class CacheOperands {
 public:
  enum class Use { read, written };

  /// `k_cache` is the first operand, and decides the device.
  explicit CacheOperands(const Tensor& k_cache) : k_cache_(&k_cache) {}

  Argument note(std::string_view name, const Tensor& tensor, Use use = Use::read) {
    operands_.push_back({name, Argument(name, tensor, k_cache_->device, "k_cache"), use});
    return operands_.back().argument;
  }

  /// The data of `k_cache` or `v_cache`.
  Argument note_cache(std::string_view name, const Tensor& data) {
    using enum DType;
    constexpr int64_t kAny = Argument::kAny;
    const Argument cache = note(name, data, Use::written);
    if (&data == k_cache_) {
      cache.expect_shape({kAny, kAny, kAny, kAny},
                         "[b, capacity, hkv, d] or [pages, page, hkv, d]");
    } else {
      std::array shape = k_cache_->shape;
      shape[3] = kAny;
      cache.expect_shape(shape, "k_cache's shape up to the last axis");
    }
    return cache.expect_dtype({f32, f16, bf16, fp8, q8_0, q4_0, nvfp4, fp8_bf16, fp8_ds_mla});
  }

  void expect_outputs_apart() const {
    for (const Operand& output : operands_) {
      if (output.use != Use::written) continue;
      output.argument.expect_distinct_elements();
      for (const Operand& other : operands_) {
        if (&other != &output)
          output.argument.expect_apart_from(other.name, other.argument.tensor());
      }
    }
  }

 private:
  struct Operand {
    std::string_view name;
    Argument argument;
    Use use;
  };

  const Tensor* k_cache_;
  std::vector<Operand> operands_;
};

}  // namespace foveal
