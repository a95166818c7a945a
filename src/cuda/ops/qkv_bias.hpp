// `qkv_bias` for routes whose kernels do not know it. One pass before them adds the queries' part,
// and one after them accounts for the keys' and the values' parts. Neither reads K or V.
#pragma once

#include "core/route.hpp"

namespace foveal::cuda {

class BiasPasses {
 public:
  /// With null `workspace` it only measures.
  explicit BiasPasses(const Problem& p, std::byte* workspace = nullptr);

  /// What the route computes between the passes. If it has a cap that needs the keys' part, that
  /// is in `qkv_bias.key_dots`.
  [[nodiscard]] const Problem& inner() const { return inner_; }
  [[nodiscard]] size_t bytes() const { return bytes_; }
  [[nodiscard]] double seconds() const;

  void queue_before(const Context& context) const;
  void queue_after(const Context& context) const;

 private:
  const Problem& p_;
  Problem inner_;
  View<3> key_dots_;
  bool has_pass_after_;
  size_t bytes_ = 0;
};

/// Whether a route's kernels add `qkv_bias.key_dots` to the dot products that they cap.
enum class KeyDots { unknown, added };

/// The route that `Make` returns, taking `qkv_bias` too. Other calls reach it unchanged.
template <Route (*Make)(), KeyDots Dots = KeyDots::unknown>
Route with_qkv_bias() {
  static const Route plain = Make();
  Route route = plain;
  route.adds_qkv_bias = true;
  route.declines = [](const Problem& p) -> Refusal {
    if (!p.qkv_bias) return plain.declines(p);
    const BiasPasses passes(p);
    if (Dots == KeyDots::unknown && passes.inner().qkv_bias.key_dots) {
      return "it takes no bias of the keys under a softcap";
    }
    return plain.declines(passes.inner());
  };
  route.cost = [](const Problem& p, const Context& context) {
    if (!p.qkv_bias) return plain.cost(p, context);
    const BiasPasses passes(p);
    return plain.cost(passes.inner(), context) + passes.seconds();
  };
  route.choose = [](const Problem& p, const Context& context) {
    return p.qkv_bias ? plain.choose(BiasPasses(p).inner(), context) : plain.choose(p, context);
  };
  route.variants = [](const Problem& p, const Context& context) {
    return plain.variants(BiasPasses(p).inner(), context);
  };
  route.workspace_bytes = [](const Problem& p, Variant variant, const Context& context) {
    if (!p.qkv_bias) return plain.workspace_bytes(p, variant, context);
    const BiasPasses passes(p);
    return passes.bytes() + plain.workspace_bytes(passes.inner(), variant, context);
  };
  route.launch = [](const Problem& p, Variant variant, std::byte* workspace,
                    const Context& context) {
    if (!p.qkv_bias) return plain.launch(p, variant, workspace, context);
    const BiasPasses passes(p, workspace);
    passes.queue_before(context);
    plain.launch(passes.inner(), variant, workspace + passes.bytes(), context);
    passes.queue_after(context);
  };
  route.transforms_output = [](const Problem& p) {
    return !p.qkv_bias && plain.transforms_output != nullptr && plain.transforms_output(p);
  };
  return route;
}

}  // namespace foveal::cuda
