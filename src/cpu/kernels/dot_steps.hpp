// Instructions that multiply several narrow numbers in each lane, and add them to its sum. Highway
// 1.0 has none of them, and as assembly they need no compiler flags that could leak them into code
// for CPUs without them. `Isa::units` says which may run.
#pragma once

#include "cpu/kernels/simd.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

#if HWY_ARCH_ARM_A64
#define FOVEAL_BYTE_STEP

/// An instruction on three vectors by its encoding, since GCC's and clang's assemblers have no
/// common way to allow an extension for one statement.
template <uint32_t Opcode, class V>
HWY_INLINE V encoded(V sum, V a, V b) {
  asm(".irp "
      "n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
      ".set Lfoveal_v\\n, \\n\n"
      ".endr\n"
      ".inst %c3 + Lfoveal_%0 + Lfoveal_%1 * 32 + Lfoveal_%2 * 65536"
      : "+w"(sum.raw)
      : "w"(a.raw), "w"(b.raw), "i"(Opcode));
  return sum;
}

/// SDOT.
struct ByteStep {
  static constexpr bool kTakesSignedCodes = true;

  /// The operand for the `Word`th four of some signed bytes.
  template <int Word>
  HWY_INLINE static IntVec digits(const std::byte* from) {
    return get_as<int32_t>(from + Word / kLanes * sizeof(IntVec));
  }
  /// Adds those four times the four bytes in each lane of `codes`.
  template <int Word>
  HWY_INLINE static IntVec multiply_add(IntVec codes, IntVec digits, IntVec sum) {
    return encoded<0x4F80E000 | (Word & 1) << 21 | (Word & 2) << 10>(sum, codes, digits);
  }
};

/// FMLAL and FMLAL2, whose products of f16 are exact.
struct F16Step {
  HWY_INLINE static Vec multiply_add(Vec a, Vec b, Vec sum) {
    return encoded<0x6E20CC00>(encoded<0x4E20EC00>(sum, a, b), a, b);
  }
};

/// BFDOT.
struct Bf16Step {
  HWY_INLINE static Vec multiply_add(Vec a, Vec b, Vec sum) {
    return encoded<0x6E40FC00>(sum, a, b);
  }
};

#elif HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
#define FOVEAL_BYTE_STEP

/// VNNI.
struct ByteStep {
  static constexpr bool kTakesSignedCodes = false;

  template <int Word>
  HWY_INLINE static IntVec digits(const std::byte* from) {
    return splat_int(load<int32_t>(from + Word * sizeof(int32_t)));
  }
  template <int Word>
  HWY_INLINE static IntVec multiply_add(IntVec codes, IntVec digits, IntVec sum) {
#if HWY_TARGET == HWY_AVX3
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(codes.raw), "v"(digits.raw));
#else
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(codes.raw), "x"(digits.raw));
#endif
    return sum;
  }
};

#if HWY_TARGET == HWY_AVX3
struct ShortStep {
  HWY_INLINE static IntVec multiply_add(IntVec a, IntVec b, IntVec sum) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
};

struct Bf16Step {
  HWY_INLINE static Vec multiply_add(Vec a, Vec b, Vec sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
  }
};
#endif
#endif

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
