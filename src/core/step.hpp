// What a back end sees of a step.
#pragma once

#include <map>
#include <optional>
#include <vector>

#include "core/route.hpp"
#include "foveal/step.hpp"

namespace foveal {

struct Step::State {
  /// Every fact that a plan or a schedule depends on, other than the contents of arrays.
  using Kind = std::vector<std::int64_t>;

  struct HeldMask {
    Device device;
    View<4> view;
    std::array<int, 4> shape;
  };

  std::span<std::byte> memory;
  /// Bytes taken from the half for direct calls and from the half for captured ones. A graph
  /// rewrites its schedules at each replay, long after `reset`, so the two never share bytes.
  std::size_t used_directly = 0, used_by_graphs = 0;
  /// The schedules whose work is queued.
  std::map<Kind, std::byte*> schedules{};
  std::vector<std::pair<Kind, Plan>> plans{};
  std::vector<HeldMask> masks{};

  /// Aligned room for a new schedule, or null.
  std::byte* take(std::size_t bytes, bool is_captured);
  /// Which hold covers all that the problem reads of its mask or bias, if any does. A mask that is
  /// held again has another number.
  [[nodiscard]] std::optional<int> hold_of(const Problem& p, const View<4>& array) const;
};

}  // namespace foveal
