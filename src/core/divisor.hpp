#pragma once

#include <bit>

#include "core/portable.hpp"

namespace foveal {

/// Divides numbers below 2^31 by multiplying.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value)
      : value_(value), shift_(31 + static_cast<int>(std::bit_width(value - 1U))) {
    multiplier_ = static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << shift_, value));
  }

  [[nodiscard]] FOVEAL_SHARED int value() const { return value_; }
  [[nodiscard]] FOVEAL_SHARED int quotient(int n) const {
    return static_cast<int>(static_cast<uint64_t>(static_cast<uint32_t>(n)) * multiplier_ >>
                            shift_);
  }
  [[nodiscard]] FOVEAL_SHARED int remainder(int n) const { return n - quotient(n) * value_; }

 private:
  int value_ = 1;
  uint32_t multiplier_ = 1;
  int shift_ = 0;
};

}  // namespace foveal
