// A problem in the words of a trace and of a workload table.
#include <fmt/format.h>

#include <algorithm>

#include "core/features.hpp"
#include "core/validate.hpp"
#include "trace/trace.hpp"

namespace foveal {
namespace {

void read_lengths(const Problem& p, TracedCall& call) {
  if (p.device.kind != DeviceKind::cpu) {
    const auto mean = [&](const Rows& rows) {
      return ceil_div(rows.token_count, std::max(p.batch, 1));
    };
    call.sq = p.q_offsets ? mean(p.q) : p.max_queries;
    call.sk = p.kv_offsets ? mean(p.k) : p.max_keys;
    return;
  }
  for (int index = 0; index < p.batch; ++index) {
    const Sequence s = sequence_of(p, index);
    call.sq = std::max<int64_t>(call.sq, s.queries);
    call.sk = std::max<int64_t>(call.sk, s.keys);
  }
}

bool has_window(const Problem& p) {
  return p.before != kUnbounded || (p.after != kUnbounded && p.after != 0);
}

std::vector<std::string> features_of(const Problem& p) {
  Features implied;
  if (!has_window(p)) implied = {Feature::window};
  // Adapters give a first position even where nothing depends on it.
  const bool has_positions = has_window(p) || p.after == 0 || p.alibi;
  const bool is_default = !p.is_ragged() && p.q_start == p.max_keys - p.max_queries;
  if (!has_positions || is_default) implied = implied | Features{Feature::q_start};
  std::vector<std::string> names = (Features::used_by(p) - implied).names();
  if (p.after == 0) names.insert(names.begin(), "causal");
  return names;
}

/// The nearest row that a table can have. Empty for a backward pass that is not dense.
std::string workload_of(const Problem& p, const TracedCall& call) {
  const bool is_dense = !p.q_offsets && !p.kv_offsets && !p.page_table;
  if (call.is_backward && !is_dense) return "";
  std::string fields = fmt::format(R"(dtype = "{}")", name(float_dtype(p.q.dtype)));
  const auto flag = [&](const char* field, bool is_set) {
    if (is_set) fields += fmt::format(", {} = true", field);
  };
  const auto number = [&](const char* field, int64_t value) {
    if (value > 0) fields += fmt::format(", {} = {}", field, value);
  };
  const auto text = [&](const char* field, std::string_view value) {
    fields += fmt::format(R"(, {} = "{}")", field, value);
  };
  const bool is_windowed = p.before < call.sk;
  if (!p.indices) {
    flag("causal", p.after == 0);
    number("window", is_windowed ? p.before + 1 : 0);
    flag("ragged", p.q_offsets && p.batch > 1);
  }
  if (p.bias && p.bias.strides[1] == 0) flag("bias", true);
  if (p.bias && p.bias.strides[1] != 0) text("bias", p.bias.strides[0] == 0 ? "heads" : "all");
  flag("sinks", p.sinks.present);
  flag("train", call.is_backward);
  if (call.is_backward) return fields;

  const bool masks_alone = p.mask && !p.bias && !p.indices && !is_windowed && p.after != 0;
  if (masks_alone && is_dense && call.sq == call.sk) text("pattern", "padded");
  number("page", p.page_table ? p.k.token_count : 0);
  if (is_quantized(p.k.dtype) && p.k.dtype == p.v.dtype) text("cache", name(p.k.dtype));
  flag("kv_shared", p.k.data == p.v.data && p.dv < p.d && !is_packed(p.k.dtype));
  flag("fp8_q", p.q.dtype == DType::fp8);
  number("out_rotary", int64_t{2} * p.out_rotation.pairs);
  if (is_quantized(p.out.dtype)) text("out_format", name(p.out.dtype));
  flag("batch_invariant", p.batch_invariant);
  return fields;
}

}  // namespace

TracedCall describe(const Problem& p, const Route& route) {
  TracedCall call{.is_backward = p.operation == Operation::backward,
                  .device = name(p.device),
                  .dtype = std::string(name(p.q.dtype)),
                  .b = p.batch,
                  .h = p.heads,
                  .hkv = p.kv_heads,
                  .d = p.d,
                  .dv = p.dv,
                  .features = features_of(p),
                  .route = std::string(route.name)};
  read_lengths(p, call);
  if (p.indices) call.topk = std::min<int64_t>(p.index_count, call.sk);
  call.workload = workload_of(p, call);
  return call;
}

}  // namespace foveal
