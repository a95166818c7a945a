// Prefill on the bf16 dot products of AVX-512 or Arm.
#pragma once

#include "cpu/kernels/bf16_products.hpp"
#include "cpu/kernels/dot_steps.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// The f32 product's blocks, with two multiplications in each lane.
struct DotUnit {
  static constexpr int kPanelRows = 4 * kBlockRows;

  template <int Terms, class Callback>
  void multiply(const WordProduct& product, int rows, int columns, Callback between_blocks) const {
    static_assert(Terms == 1, "three products would be slower than one in f32");
    HWY_NAMESPACE::multiply<Bf16Step>(product, rows, columns,
                                      [&](int words) { between_blocks(2 * words); });
  }
};

using DotEngine = PrefillEngine<Bf16Products<DotUnit, 1>>;

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
