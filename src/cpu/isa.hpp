// The kernels are compiled once for each instruction set, and one set is chosen at run time: the
// best that the host has, or the one that FOVEAL_CPU_ISA names.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "core/backend.hpp"
#include "core/sequence.hpp"

#ifdef __x86_64__
#define FOVEAL_X86_UNITS
#endif
#if defined(__x86_64__) || defined(__aarch64__)
#define FOVEAL_BF16_UNITS
#endif

namespace foveal::cpu {

struct Cells;
struct Job;
struct Matrix;
struct Scratch;
struct Task;

using AttentionKernel = void (*)(const Job&, const Task&, const Scratch&);

struct Kernels {
  AttentionKernel prefill;
  AttentionKernel decode;
  AttentionKernel short_keys;
  /// Each of these serves all heads of one token.
  void (*merge)(const MergeProblem&, Slot);
  void (*convert)(const ConvertProblem&, Slot);
  void (*append)(const AppendProblem&, Slot);
  /// Raises each shared fp8 scale to the largest finite magnitude that it covers in the token.
  void (*measure)(const ConvertProblem&, Slot);
  /// Sorts the cells that hold some keys of a row of a mask or bias. Returns its top faint entry.
  float (*map_row)(const std::byte* row, DType, KeyRange, Cells* chunks);
  /// A bound on the squared length of each head of some tokens. It is +inf if one is not finite.
  float (*largest_square)(const Rows&, std::span<const Slot>, int heads, int channels);
  /// For scores that are kept in memory. Each rounds a row up to whole vectors.
  void (*multiply)(Matrix a, Matrix b, Matrix c, int rows, int columns, int depth);
  void (*cap)(float* scores, int count, float softcap);
  void (*normalize)(float* scores, int count, float sink);
};

/// Prefill on bf16 units.
struct UnitKernels {
  AttentionKernel dot;
  /// x86 only. By the bf16 terms that a number is split into, less 1.
  AttentionKernel tiles[3] = {};
};

/// The narrow products that a set has. Each includes the ones before it, though f16 is Arm's alone.
enum class Units { none, bytes, f16, bf16, amx };

struct Isa {
  std::string_view name;
  const Kernels* kernels;
  /// The floats in a vector.
  int lanes;
  Units units = Units::none;
};

/// The instruction sets of this build that the host can run, best first.
std::vector<Isa> host_isas();

/// The one in use. Throws if the host has none, or lacks the one that the setting names.
const Isa& current_isa();

/// For tests: later calls use this one of `host_isas()`. An empty name restores the default.
void use_isa(std::string_view name);

// Defined under isa/.
extern const UnitKernels kUnitKernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kBaselineKernels;

}  // namespace foveal::cpu
