// The standard Attention operator as a `Call`.
#include <algorithm>
#include <cmath>
#include <limits>

#include "core/fail.hpp"
#include "onnx/attention_function.hpp"

namespace foveal::onnx {
namespace {

using enum DType;

/// Whether ONNX Runtime has a kernel of its own for the node. For the others it runs the operator's
/// function. They differ at the edges, and a model has to keep its result with either.
bool has_kernel(const Attention& node) {
  const DType dtype = node.q.dtype;
  const DType mask = node.attn_mask ? node.attn_mask->dtype : boolean;
  return node.opset <= 24 && (dtype == f32 || dtype == f16) && node.v.dtype == dtype &&
         (mask == boolean || mask == dtype);
}

Operands operands_of(const Attention& node) {
  const auto by_token = [&](std::string_view name, const Tensor& t, std::string_view attribute,
                            int64_t heads) {
    const Argument input(name, t, {});
    if (node.q.rank == 4) {
      input.expect_shape({kAny, kAny, kAny, kAny}, "[b, heads, tokens, head size] like Q");
      return swap_heads(t);
    }
    input.expect_shape({kAny, kAny, kAny}, "three axes in Q, K and V, or four");
    return split_heads(name, t, attribute, heads);
  };
  return {by_token("Q", node.q, "q_num_heads", node.q_num_heads),
          by_token("K", node.k, "kv_num_heads", node.kv_num_heads),
          by_token("V", node.v, "kv_num_heads", node.kv_num_heads), node.past_key, node.past_value};
}

Outputs layouts_of(const Attention& node, const Operands& operands) {
  operands.check();
  const int64_t keys = operands.past_capacity() + operands.new_keys();
  Outputs layouts = operands.layouts(keys, keys);
  if (node.q.rank == 4) {
    layouts.output = Tensor::contiguous(
        nullptr, node.q.dtype,
        {operands.batch(), operands.heads(), operands.queries(), operands.v.shape[3]});
  }
  return layouts;
}

Tensor output_by_token(const Attention& node, const Tensor& output, int64_t heads) {
  return node.q.rank == 4 ? swap_heads(output) : split_heads("Y", output, "q_num_heads", heads);
}

int64_t window_side(std::string_view name, int64_t size) {
  if (size < -1) bad_value("{} is {}, expected -1 or more", name, size);
  return size == -1 ? kUnbounded : size;
}

/// A mask in a dtype that a call on queries of `dtype` takes.
Tensor mask_for(DType dtype, const Tensor& mask, Workbench& bench) {
  if (mask.dtype == boolean || mask.dtype == f32 || mask.dtype == dtype) return mask;
  const Tensor copy = bench.output_or_scratch({}, Tensor::contiguous(nullptr, f32, mask.sizes()));
  cast_mask(mask, copy);
  return copy;
}

/// From opset 24 on, a mask whose last axis is short hides the keys beyond it.
void add_mask(const Tensor& mask, int opset, Call& call) {
  const Argument given("attn_mask", mask, {});
  const bool broadcasts = mask.rank == 0 || (opset < 24 && given.size(-1) == 1);
  const int64_t keys = std::min<int64_t>(broadcasts ? kMaxCount : given.size(-1), call.k.shape[1]);
  given.expect_broadcast(std::array{call.q.shape[0], call.q.shape[2], call.q.shape[1], keys},
                         "[b, heads, s, total keys]");
  call.k = slice(call.k, 1, 0, keys);
  call.v = slice(call.v, 1, 0, keys);
  (mask.dtype == boolean ? call.mask : call.bias) = mask;
}

/// An outside cache: the queries are the last of each sequence's keys in use.
class UsedKeys {
 public:
  void add(std::span<const int64_t> counts, const Operands& operands, Call& call) {
    if (operands.past_key) bad_value("nonpad_kv_seqlen is given with past_key, expected only one");
    if (std::ssize(counts) != operands.batch()) {
      bad_value("nonpad_kv_seqlen has {} entries, expected {}", counts.size(), operands.batch());
    }
    for (const int64_t count : counts) {
      if (count < 0 || count > operands.new_keys()) {
        bad_value("nonpad_kv_seqlen holds {}, expected 0 to {}", count, operands.new_keys());
      }
      lengths_.push_back(static_cast<int>(std::min(count, call.k.shape[1])));
      starts_.push_back(static_cast<int>(count - operands.queries()));
    }
    call.kv_lengths = Tensor::contiguous(lengths_.data(), i32, {operands.batch()});
    call.q_start = Tensor::contiguous(starts_.data(), i32, {operands.batch()});
  }

 private:
  std::vector<int> lengths_;
  std::vector<int> starts_;
};

float lowest_of(DType dtype) {
  if (dtype == f16) return -0x1.FFCp15F;
  return dtype == bf16 ? -0x1.FEp127F : std::numeric_limits<float>::lowest();
}

/// Whether a query's float mask is above its lowest value at a key that the query sees.
bool shows_a_key(const Call& call, const View<4>& mask, int64_t sequence, int64_t head,
                 int64_t query) {
  const auto own = [&](const Tensor& t) { return static_cast<const int*>(t.data)[sequence]; };
  const Tensor* starts = std::get_if<Tensor>(&call.q_start);
  const int64_t position =
      query + (starts != nullptr ? own(*starts) : std::get<int64_t>(call.q_start));
  int64_t keys = call.kv_lengths ? own(*call.kv_lengths) : call.k.shape[1];
  if (call.causal) keys = std::min(keys, position + 1);
  const auto shows = [&](int64_t key) {
    return !(mask.number(sequence, head, query, key) <= lowest_of(mask.dtype));
  };
  // Nearly every query sees itself or the first key, so few rows are read further.
  if (position >= 0 && position < keys && shows(position)) return true;
  for (int64_t key = 0; key < keys; ++key) {
    if (shows(key)) return true;
  }
  return false;
}

/// The kernel gives 0 for a row whose mask is the lowest value throughout. `rows` is [b, heads, s,
/// n].
void clear_masked_rows(const Call& call, const Tensor& rows) {
  const View<4> mask = Argument("attn_mask", *call.bias, {}).view<4>();
  const View<4> out = Argument("output", rows, {}).view<4>();
  for (int64_t sequence = 0; sequence < rows.shape[0]; ++sequence) {
    for (int64_t query = 0; query < rows.shape[2]; ++query) {
      bool is_shown = true;
      for (int64_t head = 0; head < rows.shape[1]; ++head) {
        if (head == 0 || mask.strides[1] != 0)
          is_shown = shows_a_key(call, mask, sequence, head, query);
        for (int64_t n = 0; !is_shown && n < rows.shape[3]; ++n) {
          store_number(out.at(sequence, head, query, n), out.dtype, 0);
        }
      }
    }
  }
}

void run_fused(const Attention& node, const Outputs& outputs, const Context& context) {
  const int64_t stage = node.qk_matmul_output_mode;
  if (stage < kScaled || stage > kNormalized) {
    bad_value("qk_matmul_output_mode is {}, expected 0 to 3", stage);
  }
  const Operands operands = operands_of(node);
  const Outputs layouts = layouts_of(node, operands);
  operands.check(outputs, layouts);

  Workbench bench({}, context);
  const auto with_past = [&](const std::optional<Tensor>& past, const Tensor& fresh,
                             const std::optional<Tensor>& output,
                             const std::optional<Tensor>& layout) {
    if (!past && !output) return fresh;
    const Tensor present = bench.output_or_scratch(output, layout);
    bench.extend(present, past, operands.past_capacity(), fresh);
    return swap_heads(present);
  };
  Call scaled{
      .q = operands.q,
      .k = with_past(node.past_key, operands.k, outputs.present_key, layouts.present_key),
      .v = with_past(node.past_value, operands.v, outputs.present_value, layouts.present_value),
      .scale = node.scale};
  Call capped = scaled;
  const bool is_kernel = has_kernel(node);
  const double softcap = is_kernel ? node.softcap : std::abs(node.softcap);
  if (softcap > 0) capped.softcap = softcap;

  Call call = capped;
  call.out = output_by_token(node, outputs.output, operands.heads());
  const bool is_decoding = operands.queries() == 1 && operands.past_capacity() > 0;
  call.causal = node.is_causal && !(is_kernel && is_decoding);
  call.q_start = operands.past_capacity();
  call.window = {window_side("left_window_size", node.left_window_size),
                 window_side("right_window_size", node.right_window_size)};
  if (node.attn_mask) add_mask(mask_for(node.q.dtype, *node.attn_mask, bench), node.opset, call);
  UsedKeys used;
  if (node.nonpad_kv_seqlen) used.add(*node.nonpad_kv_seqlen, operands, call);
  attention(call, context);
  const bool clears_rows = is_kernel && call.bias;
  if (clears_rows) clear_masked_rows(call, swap_heads(*call.out));

  if (!outputs.qk) return;
  const std::array stages{&scaled, &capped, &call, &call};
  write_scores(*stages[stage], {.is_normalized = stage == kNormalized}, *outputs.qk, context);
  if (clears_rows && stage == kNormalized) clear_masked_rows(call, *outputs.qk);
}

}  // namespace

Outputs output_layouts(const Attention& node) {
  return (has_kernel(node) ? layouts_of : function_layouts)(node, operands_of(node));
}

void run(const Attention& node, const Outputs& outputs, const Context& context) {
  try {
    run_fused(node, outputs, context);
  } catch (const Error& error) {
    if (has_kernel(node) || error.kind() == ErrorKind::out_of_memory) throw;
    const Operands operands = operands_of(node);
    const Outputs layouts = function_layouts(node, operands);
    operands.check(outputs, layouts);
    Outputs by_token = outputs;
    by_token.output = output_by_token(node, outputs.output, layouts.qk.value().shape[1]);
    run_function(node, operands, by_token, error.what(), context);
  }
}

}  // namespace foveal::onnx
