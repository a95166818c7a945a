// How a route serves what its kernels do not know: with passes before and after them, and a simpler
// problem in between.
#pragma once

#include <memory>

#include "core/arena.hpp"
#include "core/features.hpp"
#include "foveal/context.hpp"

namespace foveal {

/// The passes around one problem, which outlives them.
class Passes {
 public:
  virtual ~Passes() = default;

  /// What is left to compute between the passes.
  [[nodiscard]] virtual const Problem& inner() const = 0;
  /// The estimated time of all, given that of the inner problem.
  [[nodiscard]] virtual double seconds(double inner_seconds) const = 0;
  virtual void queue_before(const Context&) const {}
  virtual void queue_after(const Context&) const {}
};

struct Wrapper {
  /// What the inner problem no longer uses.
  Features serves;
  /// Null if the problem needs no passes. They take their scratch memory from the arena, which has
  /// none while a call is only planned.
  std::unique_ptr<Passes> (*wrap)(const Problem&, Arena&);
};

/// Has the kernels write a plain output to the workspace, and then rotates and quantizes it.
std::unique_ptr<Passes> output_pass(const Problem& p, Arena& arena);
inline constexpr Wrapper kOutputPass{kOutputTransforms, output_pass};

}  // namespace foveal
