// The routes and variants that `tune` has measured, as the planner finds them.
#pragma once

#include "core/route.hpp"

namespace foveal::tuning {

struct Winner {
  const Route* route = nullptr;
  Variant variant;
};

/// The winner among `routes` for calls like this one. It has no route if the planner's own choice
/// stands. While nothing is stored it costs a few loads.
Winner stored_winner(std::span<const Route> routes, const Problem& problem,
                     std::string_view forced_route, const Context& context);

/// Whether it reached the disk too.
bool store_winner(const Problem& problem, std::string_view forced_route, const Context& context,
                  Winner winner);

/// The calls that share a winner with this one, in words.
std::string describe_bucket(const Problem& problem, const Context& context);

}  // namespace foveal::tuning
