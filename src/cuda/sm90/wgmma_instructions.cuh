// wgmma.mma_async for each width. Inline PTX has to name every accumulator, hence the macros.
#pragma once

#include "cuda/ptx/fragment.cuh"

namespace foveal::cuda::sm90 {

/// `sum = a * b`, plus `sum` if `Adds`: 64 x 16 times 16 x Columns. `a` is a shared-memory
/// descriptor or four registers, and `b` a descriptor. `BIsRowMajor` says that b's columns are
/// adjacent.
template <class T, int Columns>
struct Wgmma;

struct E4m3;

// clang-format off
#define FOVEAL_EIGHT(i)                                                                       \
  "+f"(sum.values[(i)]), "+f"(sum.values[(i) + 1]), "+f"(sum.values[(i) + 2]),                \
  "+f"(sum.values[(i) + 3]), "+f"(sum.values[(i) + 4]), "+f"(sum.values[(i) + 5]),            \
  "+f"(sum.values[(i) + 6]), "+f"(sum.values[(i) + 7])
#define FOVEAL_SUMS_16 FOVEAL_EIGHT(0)
#define FOVEAL_SUMS_32 FOVEAL_SUMS_16, FOVEAL_EIGHT(8)
#define FOVEAL_SUMS_48 FOVEAL_SUMS_32, FOVEAL_EIGHT(16)
#define FOVEAL_SUMS_64 FOVEAL_SUMS_48, FOVEAL_EIGHT(24)
#define FOVEAL_SUMS_80 FOVEAL_SUMS_64, FOVEAL_EIGHT(32)
#define FOVEAL_SUMS_96 FOVEAL_SUMS_80, FOVEAL_EIGHT(40)
#define FOVEAL_SUMS_112 FOVEAL_SUMS_96, FOVEAL_EIGHT(48)
#define FOVEAL_SUMS_128 FOVEAL_SUMS_112, FOVEAL_EIGHT(56)
#define FOVEAL_SUMS_144 FOVEAL_SUMS_128, FOVEAL_EIGHT(64)
#define FOVEAL_SUMS_160 FOVEAL_SUMS_144, FOVEAL_EIGHT(72)
#define FOVEAL_SUMS_176 FOVEAL_SUMS_160, FOVEAL_EIGHT(80)
#define FOVEAL_SUMS_192 FOVEAL_SUMS_176, FOVEAL_EIGHT(88)
#define FOVEAL_SUMS_208 FOVEAL_SUMS_192, FOVEAL_EIGHT(96)
#define FOVEAL_SUMS_224 FOVEAL_SUMS_208, FOVEAL_EIGHT(104)
#define FOVEAL_SUMS_240 FOVEAL_SUMS_224, FOVEAL_EIGHT(112)
#define FOVEAL_SUMS_256 FOVEAL_SUMS_240, FOVEAL_EIGHT(120)

#define FOVEAL_SLOTS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FOVEAL_SLOTS_32 FOVEAL_SLOTS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FOVEAL_SLOTS_48 FOVEAL_SLOTS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FOVEAL_SLOTS_64 FOVEAL_SLOTS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FOVEAL_SLOTS_80 FOVEAL_SLOTS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FOVEAL_SLOTS_96 FOVEAL_SLOTS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FOVEAL_SLOTS_112 FOVEAL_SLOTS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define FOVEAL_SLOTS_128 FOVEAL_SLOTS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define FOVEAL_SLOTS_144 FOVEAL_SLOTS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define FOVEAL_SLOTS_160 FOVEAL_SLOTS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define FOVEAL_SLOTS_176 FOVEAL_SLOTS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define FOVEAL_SLOTS_192 FOVEAL_SLOTS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define FOVEAL_SLOTS_208 FOVEAL_SLOTS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define FOVEAL_SLOTS_224 FOVEAL_SLOTS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define FOVEAL_SLOTS_240 FOVEAL_SLOTS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define FOVEAL_SLOTS_256 FOVEAL_SLOTS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

// I0 to I6 are the numbers of the operands that follow the accumulators.
#define FOVEAL_WGMMA_OF(T, TYPE, N, I0, I1, I2, I3, I4, I5, I6)                               \
  template <>                                                                                 \
  struct Wgmma<T, N> {                                                                        \
    template <bool BIsRowMajor, bool Adds>                                                    \
    FOVEAL_DEVICE static void issue(Fragment<N>& sum, uint64_t a, uint64_t b) {               \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE            \
                   " {" FOVEAL_SLOTS_##N "}, %" #I0 ", %" #I1 ", %" #I2 ", 1, 1, 0, %" #I3 ";" \
                   : FOVEAL_SUMS_##N                                                          \
                   : "l"(a), "l"(b), "n"(int{Adds}), "n"(int{BIsRowMajor}));                  \
    }                                                                                         \
    template <bool BIsRowMajor, bool Adds>                                                    \
    FOVEAL_DEVICE static void issue(Fragment<N>& sum, const uint32_t* a, uint64_t b) {        \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE            \
                   " {" FOVEAL_SLOTS_##N "}, {%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4 \
                   ", %" #I5 ", 1, 1, %" #I6 ";"                                              \
                   : FOVEAL_SUMS_##N                                                          \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{Adds}),      \
                     "n"(int{BIsRowMajor}));                                                  \
    }                                                                                         \
  };
#define FOVEAL_WGMMA(...) \
  FOVEAL_WGMMA_OF(Half, "f16", __VA_ARGS__) FOVEAL_WGMMA_OF(BFloat, "bf16", __VA_ARGS__)

FOVEAL_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
FOVEAL_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
FOVEAL_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
FOVEAL_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
FOVEAL_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
FOVEAL_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
FOVEAL_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
FOVEAL_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
FOVEAL_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
FOVEAL_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

// A step is 32 bytes here too, and `b` cannot be transposed.
template <>
struct Wgmma<E4m3, 128> {
  template <bool BIsRowMajor, bool Adds> requires(!BIsRowMajor)
  FOVEAL_DEVICE static void issue(Fragment<128>& sum, uint64_t a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3"
                 " {" FOVEAL_SLOTS_128 "}, %64, %65, %66, 1, 1;"
                 : FOVEAL_SUMS_128
                 : "l"(a), "l"(b), "n"(int{Adds}));
  }
};

template <>
struct Wgmma<E4m3, 136> {
  template <bool BIsRowMajor, bool Adds> requires(!BIsRowMajor)
  FOVEAL_DEVICE static void issue(Fragment<136>& sum, const uint32_t* a, uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 {" FOVEAL_SLOTS_128
                 ", %64, %65, %66, %67}, {%68, %69, %70, %71}, %72, %73, 1, 1;"
                 : FOVEAL_SUMS_128, "+f"(sum.values[64]), "+f"(sum.values[65]),
                   "+f"(sum.values[66]), "+f"(sum.values[67])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{Adds}));
  }
};
// clang-format on

}  // namespace foveal::cuda::sm90
