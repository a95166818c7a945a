#include "cpu/isa.hpp"

#include <fmt/ranges.h>
#include <hwy/targets.h>

#ifdef FOVEAL_X86_UNITS
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <atomic>
#include <cctype>
#include <cstdlib>

#include "core/fail.hpp"

namespace foveal::cpu {
namespace {

struct Candidate {
  Isa isa;
  bool (*is_supported)();
};

#if HWY_ARCH_X86_64
template <int64_t Target>
bool host_has() {
  return (hwy::SupportedTargets() & Target) != 0;
}

#ifdef FOVEAL_X86_UNITS
struct Features {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  explicit Features(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }
};

bool host_has_avx512bf16() { return host_has<HWY_AVX3>() && (Features(1).eax >> 5 & 1) != 0; }

bool host_has_amx() {
#ifdef __linux__
  constexpr unsigned kTilesAndBf16 = 1U << 24 | 1U << 22;
  // Linux saves the tiles' 8 KiB only for a process that has asked.
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  return host_has_avx512bf16() && (Features(0).edx & kTilesAndBf16) == kTilesAndBf16 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

constexpr Candidate kCandidates[] = {
#ifdef FOVEAL_X86_UNITS
    {{"amx", &kAvx512Kernels, 16, Units::amx}, host_has_amx},
    {{"avx512bf16", &kAvx512Kernels, 16, Units::avx512bf16}, host_has_avx512bf16},
#endif
    {{"avx512", &kAvx512Kernels, 16}, host_has<HWY_AVX3>},
    {{"avx2", &kAvx2Kernels, 8}, host_has<HWY_AVX2>},
    {{"ssse3", &kBaselineKernels, 4}, host_has<HWY_SSSE3>}};
#else
constexpr Candidate kCandidates[] = {
    {{HWY_ARCH_ARM_A64 ? "neon" : "portable", &kBaselineKernels, 4}, [] { return true; }}};
#endif

std::atomic<const Isa*> current = nullptr;

/// An empty name is the best one.
const Isa& isa_named(std::string_view wanted) {
  const auto same_letter = [](unsigned char a, char b) { return std::tolower(a) == b; };
  for (const auto& [isa, is_supported] : kCandidates) {
    const bool is_wanted = wanted.empty() || std::ranges::equal(wanted, isa.name, same_letter);
    if (is_wanted && is_supported()) return isa;
  }
  std::vector<std::string_view> names;
  for (const Isa& isa : host_isas()) names.push_back(isa.name);
  if (names.empty()) fail(ErrorKind::unsupported, "this CPU lacks SSSE3, which Foveal needs");
  bad_value("FOVEAL_CPU_ISA is '{}', expected one that this CPU has: {}", wanted,
            fmt::join(names, ", "));
}

}  // namespace

std::vector<Isa> host_isas() {
  std::vector<Isa> all;
  for (const auto& [isa, is_supported] : kCandidates) {
    if (is_supported()) all.push_back(isa);
  }
  return all;
}

const Isa& current_isa() {
  const Isa* isa = current;
  if (isa == nullptr) {
    const char* setting = std::getenv("FOVEAL_CPU_ISA");
    current = isa = &isa_named(setting == nullptr ? "" : setting);
  }
  return *isa;
}

void use_isa(std::string_view name) { current = name.empty() ? nullptr : &isa_named(name); }

}  // namespace foveal::cpu
