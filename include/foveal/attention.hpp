#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "foveal/block_mask.hpp"
#include "foveal/cache.hpp"
#include "foveal/context.hpp"
#include "foveal/devices.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

/// A query at position p sees the keys from `p - before` to `p + after`.
struct FOVEAL_API Window {
  std::int64_t before = 0;
  std::int64_t after = 0;

  /// The keys closer than `width`: with `causal`, `width` keys, the query's own included.
  static Window of(std::int64_t width);
};

/// More keys under the same softmax, laid out as the call's own. A query sees those that it lists.
struct Segment {
  Cache k{};
  Cache v{};
  Tensor indices{};
};

/// A rotary embedding to undo on the output's last `r` channels. Both are [b, sq, r / 2].
struct OutRotary {
  Tensor cos{};
  Tensor sin{};
};

/// A projection's bias, to count as added to every token. Each is [heads, width], or absent.
struct QkvBias {
  std::optional<Tensor> q{};
  std::optional<Tensor> k{};
  std::optional<Tensor> v{};
};

/// One attention call. docs/guide/attention.md defines the fields.
struct Call {
  Tensor q{};
  Tensor k{};
  Tensor v{};
  /// Needed to compute; `explain`, `result_layout` and `workspace_bytes` do without.
  std::optional<Tensor> out{};
  /// Receives each row's log-sum-exp in f32.
  std::optional<Tensor> lse{};
  /// The scales of an fp8 `q`, shaped like a cache's. With an fp8 `q` the output is bf16.
  std::optional<Tensor> q_scales{};

  std::optional<double> scale{};
  bool causal = false;
  std::variant<std::monostate, std::int64_t, Tensor> q_start{};
  std::optional<Window> window{};
  std::optional<Tensor> key_ranges{};
  std::optional<Tensor> mask{};
  std::optional<Tensor> tree_mask{};
  std::optional<Tensor> bias{};
  std::optional<Tensor> alibi{};
  std::optional<double> softcap{};
  std::optional<Tensor> sinks{};

  std::optional<Tensor> kv_lengths{};
  std::optional<Tensor> q_offsets{};
  std::optional<Tensor> kv_offsets{};
  std::optional<Tensor> page_table{};
  std::optional<std::int64_t> max_q{};
  std::optional<Tensor> indices{};

  /// The scales of a quantized cache, as in `Cache`.
  std::optional<Tensor> k_scales{};
  std::optional<Tensor> v_scales{};
  std::optional<Tensor> k_global_scale{};
  std::optional<Tensor> v_global_scale{};
  std::optional<Segment> extra{};
  QkvBias qkv_bias{};

  std::optional<OutRotary> out_rotary{};
  /// fp8 or nvfp4. `out` then has that dtype, and `out_scales` receives its scales.
  std::optional<DType> out_format{};
  std::optional<Tensor> out_scales{};
  /// Read, not fitted.
  std::optional<Tensor> out_global_scale{};

  bool batch_invariant = false;
  /// Empty is the back end that holds the arrays.
  std::string backend{};
  /// Empty is the planner's choice.
  std::string route{};

  std::optional<BlockMask> block_mask{};

  /// The probability that a weight is dropped after the softmax.
  std::optional<double> dropout{};
  /// Decides which are: 64 bits, or int32 [2] with the low half first.
  std::variant<std::monostate, std::int64_t, Tensor> dropout_seed{};
};

struct Option {
  std::string_view name;
  /// The dtypes that its arrays may have, in words.
  const char* dtypes = "";
  /// It belongs to a quantized q, k or v, and a front end with a type for those takes it with them.
  bool is_scales = false;
};

/// The table of options, from which every front end takes its own: calls `visit(option, field...)`
/// with that field of each of `calls`. It has all of `Call` but q, k, v and the outputs.
template <class Visit, class... Calls>
void for_each_option(Visit&& visit, Calls&... calls) {
  constexpr const char* kFloats = "f32 or q's dtype";
  visit(Option{"scale"}, calls.scale...);
  visit(Option{"causal"}, calls.causal...);
  visit(Option{"q_start", "int32"}, calls.q_start...);
  visit(Option{"window"}, calls.window...);
  visit(Option{"key_ranges", "int32"}, calls.key_ranges...);
  visit(Option{"mask", "bool"}, calls.mask...);
  visit(Option{"tree_mask", "bool"}, calls.tree_mask...);
  visit(Option{"bias", kFloats}, calls.bias...);
  visit(Option{"alibi", kFloats}, calls.alibi...);
  visit(Option{"softcap"}, calls.softcap...);
  visit(Option{"sinks", kFloats}, calls.sinks...);
  visit(Option{"kv_lengths", "int32"}, calls.kv_lengths...);
  visit(Option{"q_offsets", "int32"}, calls.q_offsets...);
  visit(Option{"kv_offsets", "int32"}, calls.kv_offsets...);
  visit(Option{"page_table", "int32"}, calls.page_table...);
  visit(Option{"max_q"}, calls.max_q...);
  visit(Option{"indices", "int32"}, calls.indices...);
  visit(Option{"q_scales", "f32", true}, calls.q_scales...);
  visit(Option{"k_scales", "f32", true}, calls.k_scales...);
  visit(Option{"v_scales", "f32", true}, calls.v_scales...);
  visit(Option{"k_global_scale", "f32", true}, calls.k_global_scale...);
  visit(Option{"v_global_scale", "f32", true}, calls.v_global_scale...);
  visit(Option{"extra"}, calls.extra...);
  visit(Option{"qkv_bias", kFloats}, calls.qkv_bias...);
  visit(Option{"out_rotary", kFloats}, calls.out_rotary...);
  visit(Option{"out_format"}, calls.out_format...);
  visit(Option{"out_global_scale", "f32"}, calls.out_global_scale...);
  visit(Option{"batch_invariant"}, calls.batch_invariant...);
  visit(Option{"backend"}, calls.backend...);
  visit(Option{"route"}, calls.route...);
  visit(Option{"block_mask"}, calls.block_mask...);
  visit(Option{"dropout"}, calls.dropout...);
  visit(Option{"dropout_seed", "int32"}, calls.dropout_seed...);
}

/// Computes `call.out` and, if given, `call.lse`. On a GPU the work is queued, not awaited.
FOVEAL_API void attention(const Call& call, const Context& context = {});

/// The same function in float64, for checking: host arrays in, f64 `out` and `lse`. It stops
/// before `out_format` quantizes.
FOVEAL_API void reference(const Call& call, const Context& context = {});

/// The dtype, device and shape of a call's output, row-major and with null data.
FOVEAL_API Tensor result_layout(const Call& call);

/// The scratch memory that `attention` needs for this call.
FOVEAL_API std::size_t workspace_bytes(const Call& call, const Context& context = {});

struct Problem;

/// `result_layout` and then `attention`, for a caller that allocates the outputs in between. The
/// inputs are checked only once.
class FOVEAL_API CheckedCall {
 public:
  /// Keeps a reference. Only the call's outputs and their format may change from here on.
  explicit CheckedCall(const Call& call);
  ~CheckedCall();

  [[nodiscard]] Tensor result_layout() const;
  void attention(const Context& context = {}) &&;

 private:
  const Call& call_;
  std::unique_ptr<Problem> problem_;
};

struct Verdict {
  std::string route;
  Evidence evidence = Evidence::compiled;
  bool accepts = false;
  /// Why the route declined or lost. Empty for the chosen one.
  std::string reason;
};

struct Explanation {
  /// Empty if every route declined.
  std::string route;
  Device device;
  std::vector<Verdict> verdicts;
};

FOVEAL_API Explanation explain(const Call& call, const Context& context = {});

/// A result over some of the keys. `lse` has the shape of `out` without its last axis.
struct Part {
  Tensor out;
  Tensor lse;
};

/// Joins results over disjoint keys into the result over all of them.
FOVEAL_API void merge(std::span<const Part> parts, const Part& merged, const Context& context = {});

}  // namespace foveal
