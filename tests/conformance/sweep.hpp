// The sizes at which kernels change their behaviour, and lists of cases around them.
#pragma once

#include "conformance/suite.hpp"

namespace foveal::verify {

inline constexpr std::array kRowTiles{4, 8, 16, 32, 48, 64, 128, 192, 256, 384};
inline constexpr std::array kKeyTiles{8, 16, 32, 48, 64, 80, 96, 112, 128, 176, 192, 256, 512};
inline constexpr std::array kPageSizes{1, 3, 8, 16, 48, 64, 256};
/// The query counts of decoding, of speculative decoding and of a prompt.
inline constexpr std::array kQueryCounts{1, 5, 150};

/// Gives each case that it collects a seed and, unless told, a dtype and a causality.
class Sweep {
 public:
  explicit Sweep(uint64_t seed) : random(seed), seed_(seed * 10'000) {}

  Case& add(Case c) {
    using enum DType;
    c.seed = seed_++;
    c.dtype = random.pick({f16, f16, bf16, bf16, f32});
    if (!is_quantized(c.k_dtype)) c.k_dtype = c.dtype;
    if (!is_quantized(c.v_dtype)) c.v_dtype = c.dtype;
    c.causal = c.causal || random.chance(0.5F);
    return cases.emplace_back(std::move(c));
  }
  template <class Tiles>
  int near(const Tiles& tiles) {
    return random.pick(tiles) + random.between(-1, 1);
  }
  int head_size() { return random.pick({64, 64, 128, 128, 256}); }
  std::vector<int> lengths(int count, int low, int high) {
    std::vector<int> all(count);
    for (int& length : all) length = random.between(low, high);
    return all;
  }

  Random random;
  Cases cases;

 private:
  uint64_t seed_;
};

}  // namespace foveal::verify
