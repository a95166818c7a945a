#include "cpu/tables.hpp"

#include "core/numbers.hpp"

namespace foveal::cpu {
namespace {

/// Made in place, since a worker's stack may be smaller than the table.
template <class Entry, size_t Size>
struct Table : std::array<Entry, Size> {
  template <class Function>
  explicit Table(Function entry_of) {
    for (size_t bits = 0; bits < Size; ++bits) (*this)[bits] = entry_of(bits);
  }
};

}  // namespace

const std::array<float, 1 << 16>& f16_values() {
  static const Table<float, 1 << 16> table(from_f16);
  return table;
}

const std::array<std::array<float, 2>, 1 << 8>& fp4_pairs() {
  static const Table<std::array<float, 2>, 1 << 8> table([](uint8_t bits) {
    return std::array{from_fp4(bits), from_fp4(bits >> 4)};
  });
  return table;
}

}  // namespace foveal::cpu
