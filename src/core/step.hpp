// What a back end sees of a step.
#pragma once

#include <map>
#include <vector>

#include "core/route.hpp"
#include "foveal/step.hpp"

namespace foveal {

struct Step::State {
  /// Every fact that a plan or a schedule depends on, other than the contents of arrays.
  using Kind = std::vector<std::int64_t>;

  std::span<std::byte> memory;
  std::size_t used = 0;
  /// The schedules whose work is queued.
  std::map<Kind, std::byte*> schedules{};
  std::vector<std::pair<Kind, Plan>> plans{};

  /// Aligned room for a new schedule, or null.
  std::byte* take(std::size_t bytes);
};

}  // namespace foveal
