#include "platform/x86.hpp"

#ifdef __x86_64__

#include <cpuid.h>

#include <cstdint>
#include <initializer_list>

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(_WIN32)
#include "platform/shared_library.hpp"
#endif

namespace foveal::platform {
namespace {

/// All zero on a CPU that lacks the leaf.
struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit Cpuid(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

bool has_all(uint64_t bits, std::initializer_list<uint64_t> masks) {
  for (const uint64_t mask : masks) {
    if ((bits & mask) != mask) return false;
  }
  return true;
}

/// Masks of XCR0: the registers that the system saves when it switches threads.
constexpr uint64_t kYmmState = 0x6;
constexpr uint64_t kZmmState = 0xE0;
[[maybe_unused]] constexpr uint64_t kTileState = 0x60000;

uint64_t saved_state() {
  if (!has_all(Cpuid(1).ecx, {bit_OSXSAVE})) return 0;
  unsigned low = 0;
  asm volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
}

bool may_use_tiles() {
#ifdef __linux__
  // Linux saves the tiles' 8 KiB only for a process that has asked.
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#elif defined(_WIN32)
  uint64_t (*const enabled_state)() = SharedLibrary("kernel32.dll")["GetEnabledXStateFeatures"];
  return has_all(enabled_state(), {kTileState});
#else
  return false;
#endif
}

}  // namespace

bool has_ssse3() { return has_all(Cpuid(1).ecx, {bit_SSE3, bit_SSSE3}); }

bool has_avx2() {
  return has_ssse3() && has_all(saved_state(), {kYmmState}) &&
         has_all(Cpuid(1).ecx,
                 {bit_SSE4_1, bit_SSE4_2, bit_PCLMUL, bit_AES, bit_AVX, bit_FMA, bit_F16C}) &&
         has_all(Cpuid(7).ebx, {bit_AVX2, bit_BMI, bit_BMI2});
}

bool has_avx512() {
  return has_avx2() && has_all(saved_state(), {kZmmState}) &&
         has_all(Cpuid(7).ebx,
                 {bit_AVX512F, bit_AVX512VL, bit_AVX512DQ, bit_AVX512BW, bit_AVX512CD});
}

bool has_avxvnni() { return has_avx2() && has_all(Cpuid(7, 1).eax, {bit_AVXVNNI}); }

bool has_avx512vbmi() {
  static const bool vbmi = has_avx512() && has_all(Cpuid(7).ecx, {bit_AVX512VBMI});
  return vbmi;
}

bool has_avx512vnni() { return has_avx512() && has_all(Cpuid(7).ecx, {bit_AVX512VNNI}); }

bool has_avx512bf16() { return has_avx512vnni() && has_all(Cpuid(7, 1).eax, {bit_AVX512BF16}); }

bool has_amx() {
  // GCC and clang have different names for these.
  constexpr unsigned kAmxBf16 = 1U << 22;
  constexpr unsigned kAmxTiles = 1U << 24;
  return has_avx512bf16() && has_all(Cpuid(7).edx, {kAmxBf16, kAmxTiles}) && may_use_tiles();
}

bool is_amd() {
  static const bool amd = Cpuid(0).ebx == signature_AMD_ebx;
  return amd;
}

}  // namespace foveal::platform

#endif
