#pragma once

#include "core/route.hpp"

namespace foveal {

/// A problem inside the passes that a route's wrappers put around it.
class Wrapped {
 public:
  /// Without a workspace it can only be asked.
  Wrapped(const Route& route, const Problem& problem, std::byte* workspace = nullptr)
      : route_(route), inner_(&problem), arena_(workspace) {
    for (const Wrapper& wrapper : route.wrappers) {
      if (std::unique_ptr<Passes> passes = wrapper.wrap(*inner_, arena_)) {
        inner_ = &passes->inner();
        layers_.push_back(std::move(passes));
      }
    }
  }

  [[nodiscard]] bool has_passes() const { return !layers_.empty(); }
  /// What the route's kernels get.
  [[nodiscard]] const Problem& inner() const { return *inner_; }

  [[nodiscard]] Bid bid(const Context& context) const {
    Bid bid = route_.bid(*inner_, context);
    for (size_t i = layers_.size(); i-- > 0;) bid.seconds = layers_[i]->seconds(bid.seconds);
    return bid;
  }

  [[nodiscard]] size_t workspace_bytes(Variant variant, const Context& context) const {
    return arena_.used() + route_.workspace_bytes(*inner_, variant, context);
  }

  void launch(Variant variant, const Context& context) const {
    for (const auto& passes : layers_) passes->queue_before(context);
    route_.launch(*inner_, variant, arena_.rest(), context);
    for (size_t i = layers_.size(); i-- > 0;) layers_[i]->queue_after(context);
  }

 private:
  const Route& route_;
  const Problem* inner_;
  Arena arena_;
  /// From the outermost to the innermost.
  std::vector<std::unique_ptr<Passes>> layers_;
};

}  // namespace foveal
