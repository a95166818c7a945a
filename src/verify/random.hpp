#pragma once

#include <array>
#include <cmath>
#include <initializer_list>
#include <iterator>
#include <numbers>

#include "core/portable.hpp"

namespace foveal::verify {

/// SplitMix64. The distributions of <random> differ between standard libraries, and a seed has to
/// name the same case everywhere.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  uint64_t bits() {
    uint64_t x = state_ += 0x9E3779B97F4A7C15U;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9U;
    x = (x ^ x >> 27) * 0x94D049BB133111EBU;
    return x ^ x >> 31;
  }
  /// Both ends included.
  int between(int low, int high) {
    return static_cast<int>(low + static_cast<int64_t>(bits() % (int64_t{high} - low + 1)));
  }
  float uniform(float low, float high) {
    return low + (high - low) * static_cast<float>(bits() >> 40) * 0x1p-24F;
  }
  bool chance(float probability) { return uniform(0, 1) < probability; }

  template <class Choices>
  auto pick(const Choices& choices) {
    return std::data(choices)[bits() % std::size(choices)];
  }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return pick<std::initializer_list<T>>(choices);
  }

  /// From a table, since large cases draw many millions.
  float normal() {
    static const auto table = [] {
      std::array<float, 8192> numbers{};
      Random source(1);
      for (size_t i = 0; i < numbers.size(); i += 2) {
        const float radius = std::sqrt(-2 * std::log(1 - source.uniform(0, 1)));
        numbers[i] = radius * std::cos(source.uniform(0, std::numbers::pi_v<float>));
        numbers[i + 1] = -numbers[i];
      }
      return numbers;
    }();
    return pick(table);
  }

 private:
  uint64_t state_;
};

}  // namespace foveal::verify
