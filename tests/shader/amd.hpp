// The builtins of an AMD GPU, on the model. Define the compiler's macros for one: `__GFX11__`,
// `__GFX12__`, or `__GFX9__` with `__gfx90a__`, `__gfx942__` or `__gfx950__`.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/numbers.hpp"
#include "shader/amd_layouts.hpp"
#include "shader/module.hpp"

#define FOVEAL_HIP_KERNEL(name, Arguments, arguments) \
  FOVEAL_MODULE_EXPORT void name(const Arguments& arguments)
#define foveal_shared_memory foveal::model::current.shared
#define __hip_atomic_fetch_max(at, x, order, scope) (*(at) = std::max(*(at), x))
#define __hip_atomic_exchange(at, x, order, scope) std::exchange(*(at), x)

namespace foveal::model {

inline float widen(float x) { return x; }

/// The MI200's matrix instructions flush subnormal operands of 16 bits.
inline float as_operand(float x, [[maybe_unused]] float least_normal) {
#ifdef __gfx90a__
  if (std::abs(x) < least_normal) return 0;
#endif
  return x;
}
inline float widen(_Float16 x) { return as_operand(x, 0x1p-14F); }
inline float widen(short bf16) {
  return as_operand(from_bf16(static_cast<uint16_t>(bf16)), 0x1p-126F);
}

/// One lane's registers in a matrix instruction with the lane layout `L`.
template <class L, class Element, class Sums>
struct Product {
  std::array<Element, L::kTerms> a;
  std::array<Element, L::kTerms> b;
  Sums sums;

  static void apply(const auto& lane) {
    std::array<std::array<float, L::kDepth>, 16> left;
    std::array<std::array<float, 16>, L::kDepth> right;
    std::array<std::array<float, 16>, 16> result;
    for (int l = 0; l < L::kLanes; ++l) {
      const Product& own = lane(l);
      for (int i = 0; i < L::kSums; ++i) result[L::row(l, i)][l % 16] = own.sums[i];
      if (L::kTerms == 16 && l >= 16) {
        if (std::memcmp(&own, &lane(l - 16), sizeof(a) + sizeof(b)) != 0) {
          fault("the halves of a wave differ in WMMA's operands");
        }
        continue;
      }
      for (int i = 0; i < L::kTerms; ++i) left[l % 16][L::term(l, i)] = widen(own.a[i]);
      for (int i = 0; i < L::kTerms; ++i) right[L::term(l, i)][l % 16] = widen(own.b[i]);
    }
    for (int row = 0; row < 16; ++row) {
      for (int k = 0; k < L::kDepth; ++k) {
        for (int c = 0; c < 16; ++c)
          result[row][c] = std::fma(left[row][k], right[k][c], result[row][c]);
      }
    }
    for (int l = 0; l < L::kLanes; ++l) {
      for (int i = 0; i < L::kSums; ++i) lane(l).sums[i] = result[L::row(l, i)][l % 16];
    }
  }
};

template <class L, class Element, class Operand, class Sums>
[[gnu::noinline]] Sums multiply(Operand a, Operand b, Sums sums) {
  static_assert(sizeof(Sums) == L::kSums * sizeof(float));
  using Terms = std::array<Element, L::kTerms>;
  Product<L, Element, Sums> own{std::bit_cast<Terms>(a), std::bit_cast<Terms>(b), sums};
  collective({"a matrix product", 0}, own);
  return own.sums;
}

}  // namespace foveal::model

#define FOVEAL_MODEL_PRODUCT(builtin, Layout, Element)                          \
  template <class Operand, class Sums, class... Modifiers>                      \
  Sums __builtin_amdgcn_##builtin(Operand a, Operand b, Sums c, Modifiers...) { \
    return foveal::model::multiply<foveal::model::Layout, Element>(a, b, c);    \
  }

FOVEAL_MODEL_PRODUCT(wmma_f32_16x16x16_f16_w32, Rdna3, _Float16)
FOVEAL_MODEL_PRODUCT(wmma_f32_16x16x16_bf16_w32, Rdna3, short)
FOVEAL_MODEL_PRODUCT(wmma_f32_16x16x16_f16_w32_gfx12, Rdna4, _Float16)
FOVEAL_MODEL_PRODUCT(wmma_f32_16x16x16_bf16_w32_gfx12, Rdna4, short)
FOVEAL_MODEL_PRODUCT(mfma_f32_16x16x16f16, Cdna3, _Float16)
FOVEAL_MODEL_PRODUCT(mfma_f32_16x16x16bf16_1k, Cdna3, short)
FOVEAL_MODEL_PRODUCT(mfma_f32_16x16x4f32, Cdna3F32, float)

inline unsigned __builtin_amdgcn_workitem_id_x() { return foveal::model::current.thread; }
inline unsigned __builtin_amdgcn_workgroup_id_x() { return foveal::model::current.group; }
inline int __builtin_amdgcn_workgroup_size_x() { return foveal::model::current.threads; }
inline void __builtin_amdgcn_fence(int /*order*/, const char* /*scope*/) {}
inline void __builtin_amdgcn_s_barrier() { foveal::model::barrier(0); }

inline int __builtin_amdgcn_ds_bpermute(int byte_address, int x) {
  return static_cast<int>(foveal::model::shuffle(x, byte_address / 4, 0));
}
inline int __builtin_amdgcn_readfirstlane(int x) { return __builtin_amdgcn_ds_bpermute(0, x); }

/// Each lane of a row of 16 has four bits that pick a lane of the other row.
inline int __builtin_amdgcn_permlanex16(int /*old*/, int x, unsigned low, unsigned high, bool,
                                        bool) {
  const int lane = foveal::model::current.lane;
  const unsigned picked = (lane % 16 < 8 ? low : high) >> lane % 8 * 4 & 15;
  return __builtin_amdgcn_ds_bpermute(4 * ((~lane & 16) + static_cast<int>(picked)), x);
}

inline uint64_t __builtin_amdgcn_ballot_w64(bool x) { return foveal::model::ballot(x, 0); }
inline uint32_t __builtin_amdgcn_ballot_w32(bool x) { return foveal::model::ballot(x, 0); }

/// The instructions flush subnormal numbers.
inline float __builtin_amdgcn_exp2f(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float __builtin_amdgcn_logf(float x) { return std::log2(x < 0x1p-126F ? 0 : x); }
