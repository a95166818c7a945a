// Kernels as WGSL, put together from the pieces in wgsl/. A piece may have these lines:
//
//   #include NAME               the piece NAME.wgsl, unless it is there already
//   #if X, #elif X, #else, #end where X is not 0
//   #for i COUNT ... #end       COUNT copies, with a constant `i`, so that arrays stay in registers
//   #loop i COUNT ... #end      the same if UNROLLS, and otherwise a loop, which compiles faster
//
// X and COUNT are constants and numbers joined by + - * /, taken from left to right. Constants are
// the kernel's, and the pieces' own `const NAME = ...;` lines of that kind.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace foveal::webgpu {

struct Constant {
  std::string_view name;
  int value = 0;
};

struct Kernel {
  /// The piece that has its entry point.
  std::string_view name;
  /// One that is not listed counts as 0 in `#if`.
  std::vector<Constant> constants{};
  bool uses_subgroups = false;

  /// Different for any two kernels that differ.
  [[nodiscard]] std::string label() const;
};

/// All but the `Params` structure.
std::string source_of(const Kernel& kernel);

struct Piece {
  std::string_view name;
  std::string_view text;
};

/// The build generates this from wgsl/.
std::span<const Piece> pieces();

}  // namespace foveal::webgpu
