#include "cpu/isa.hpp"

#include <fmt/ranges.h>
#include <hwy/detect_compiler_arch.h>

#include <algorithm>
#include <atomic>
#include <cctype>

#include "core/fail.hpp"
#include "platform/arm.hpp"
#include "platform/environment.hpp"
#include "platform/x86.hpp"

namespace foveal::cpu {
namespace {

struct Candidate {
  Isa isa;
  bool (*is_supported)();
};

#if HWY_ARCH_X86_64
constexpr Candidate kCandidates[] = {
    {{"amx", &kAvx512Kernels, 16, Units::amx}, platform::has_amx},
    {{"avx512bf16", &kAvx512Kernels, 16, Units::bf16}, platform::has_avx512bf16},
    {{"avx512vnni", &kAvx512Kernels, 16, Units::bytes}, platform::has_avx512vnni},
    {{"avx512", &kAvx512Kernels, 16}, platform::has_avx512},
    {{"avxvnni", &kAvx2Kernels, 8, Units::bytes}, platform::has_avxvnni},
    {{"avx2", &kAvx2Kernels, 8}, platform::has_avx2},
    {{"ssse3", &kBaselineKernels, 4}, platform::has_ssse3}};
#elif HWY_ARCH_ARM_A64
constexpr Candidate kCandidates[] = {
    {{"neonbf16", &kBaselineKernels, 4, Units::bf16}, platform::has_arm_bf16},
    {{"neonf16", &kBaselineKernels, 4, Units::f16}, platform::has_arm_f16},
    {{"neondot", &kBaselineKernels, 4, Units::bytes}, platform::has_arm_dot},
    {{"neon", &kBaselineKernels, 4}, [] { return true; }}};
#else
constexpr Candidate kCandidates[] = {{{"portable", &kBaselineKernels, 4}, [] { return true; }}};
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
  if (isa == nullptr) current = isa = &isa_named(platform::variable("FOVEAL_CPU_ISA"));
  return *isa;
}

void use_isa(std::string_view name) { current = name.empty() ? nullptr : &isa_named(name); }

}  // namespace foveal::cpu
