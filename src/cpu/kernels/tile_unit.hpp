// AMX, beside AVX-512 vectors. It is assembly for the same reasons as dot_steps.hpp.
#pragma once

#include <array>
#include <optional>

#include "cpu/kernels/bf16_products.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// AMX has eight tiles of 16 x 16 words. A 32 x 32 block of the result takes four of them.
class TileUnit {
 public:
  static constexpr int kPanelRows = kMaxPanelRows;

  TileUnit() {
    struct alignas(64) Configuration {
      uint8_t palette[16] = {1};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Configuration kWholeTiles;
    asm volatile("ldtilecfg %0" : : "m"(kWholeTiles));
  }
  TileUnit(const TileUnit&) = delete;
  ~TileUnit() { asm volatile("tilerelease"); }

  template <int Terms, class Callback>
  void multiply(const WordProduct& product, int rows, int columns, Callback between_blocks) const {
    if (rows > kSide) return multiply_panel<Terms, true>(product, columns, between_blocks);
    multiply_panel<Terms, false>(product, columns, between_blocks);
  }

 private:
  static constexpr int kSide = 16;
  enum Tile { kC00, kC01, kC10, kC11, kA0, kA1, kB0, kB1 };

  template <Tile T>
  HWY_INLINE static void load(Matrix from) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2"
                 :
                 : "r"(from.data), "r"(from.stride), "i"(T)
                 : "memory");
  }
  /// For a tile that would only push others out of the level 1 cache.
  template <Tile T>
  HWY_INLINE static void stream(Matrix from) {
    asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2"
                 :
                 : "r"(from.data), "r"(from.stride), "i"(T)
                 : "memory");
  }
  template <Tile T>
  HWY_INLINE static void store(Matrix to) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)"
                 :
                 : "r"(to.data), "r"(to.stride), "i"(T)
                 : "memory");
  }
  template <Tile T>
  HWY_INLINE static void start(Matrix sums, bool accumulate) {
    if (accumulate) return load<T>(sums);
    asm volatile("tilezero %%tmm%c0" : : "i"(T));
  }
  template <Tile C, Tile A, Tile B>
  HWY_INLINE static void add_product() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(C), "i"(A), "i"(B));
  }

  /// Adds the products of A's tiles and B's. An operand left out is the last step's.
  template <bool IsTall>
  HWY_INLINE static void step(std::optional<Matrix> a, std::optional<Matrix> b) {
    if (a) load<kA0>(*a);
    if (b) stream<kB0>(*b);
    add_product<kC00, kA0, kB0>();
    if (b) stream<kB1>(b->from(0, kSide));
    add_product<kC01, kA0, kB1>();
    if constexpr (IsTall) {
      if (a) load<kA1>(a->from(kSide));
      add_product<kC10, kA1, kB0>();
      add_product<kC11, kA1, kB1>();
    }
  }

  /// The pairs of terms whose products are large enough to count. Neighbours share an operand.
  struct TermPair {
    int a;
    int b;
  };
  template <int Terms>
  static constexpr auto term_pairs() {
    if constexpr (Terms == 1)
      return std::to_array<TermPair>({{0, 0}});
    else if constexpr (Terms == 2)
      return std::to_array<TermPair>({{1, 0}, {0, 0}, {0, 1}});
    else
      return std::to_array<TermPair>({{2, 0}, {1, 0}, {1, 1}, {0, 1}, {0, 2}, {0, 0}});
  }

  template <int Terms, bool IsTall, class Callback>
  HWY_INLINE static void multiply_terms(const WordProduct& product, Matrix a, Matrix b,
                                        Callback between_blocks) {
    constexpr auto kPairs = term_pairs<Terms>();
    constexpr int kWork = (IsTall ? 2 : 1) * kSide * 2 * kSide * 2 * kSide;
    FOVEAL_UNROLL
    for (size_t i = 0; i < kPairs.size(); ++i) {
      std::optional<Matrix> new_a;
      std::optional<Matrix> new_b;
      if (i == 0 || kPairs[i].a != kPairs[i - 1].a)
        new_a = {a.data + kPairs[i].a * product.a_term, a.stride};
      if (i == 0 || kPairs[i].b != kPairs[i - 1].b)
        new_b = {b.data + kPairs[i].b * product.b_term, b.stride};
      step<IsTall>(new_a, new_b);
      between_blocks(kWork / kPairs.size());
    }
  }

  template <int Terms, bool IsTall, class Callback>
  static void multiply_panel(WordProduct product, int columns, Callback between_blocks) {
    for (int column = 0; column < columns; column += 2 * kSide) {
      const Matrix c = product.c.from(0, column);
      start<kC00>(c, product.accumulate);
      start<kC01>(c.from(0, kSide), product.accumulate);
      if constexpr (IsTall) {
        start<kC10>(c.from(kSide), product.accumulate);
        start<kC11>(c.from(kSide, kSide), product.accumulate);
      }
      for (int k = 0; k < product.depth; k += kSide) {
        multiply_terms<Terms, IsTall>(product, product.a.from(0, k), product.b.from(k, column),
                                      between_blocks);
      }
      store<kC00>(c);
      store<kC01>(c.from(0, kSide));
      if constexpr (IsTall) {
        store<kC10>(c.from(kSide));
        store<kC11>(c.from(kSide, kSide));
      }
    }
  }
};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
