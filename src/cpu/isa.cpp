#include "cpu/isa.hpp"

#include <fmt/ranges.h>
#include <hwy/targets.h>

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

constexpr Candidate kCandidates[] = {{{"avx512", &kAvx512Kernels}, host_has<HWY_AVX3>},
                                     {{"avx2", &kAvx2Kernels}, host_has<HWY_AVX2>},
                                     {{"ssse3", &kBaselineKernels}, host_has<HWY_SSSE3>}};
#else
constexpr Candidate kCandidates[] = {
    {{HWY_ARCH_ARM_A64 ? "neon" : "portable", &kBaselineKernels}, [] { return true; }}};
#endif

std::atomic<const Isa*> current = nullptr;

/// An empty name is the best one.
const Isa& isa_named(std::string_view wanted) {
  const auto same_letter = [](unsigned char a, char b) { return std::tolower(a) == b; };
  std::vector<std::string_view> names;
  for (const auto& [isa, is_supported] : kCandidates) {
    if (!is_supported()) continue;
    if (wanted.empty() || std::ranges::equal(wanted, isa.name, same_letter)) return isa;
    names.push_back(isa.name);
  }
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
