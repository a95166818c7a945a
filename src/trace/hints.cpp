// What a caller could change to make a call faster.
#include <algorithm>

#include "core/sequence.hpp"
#include "trace/trace.hpp"

namespace foveal {
namespace {

/// Models hide a key with a bias of -inf, of the dtype's lowest value or of this.
constexpr float kHidingBias = -10000;

/// The keys that a mask and a bias leave a row, if they are one run and the bias only hides.
std::optional<KeyRange> run_of(const Problem& p, const Sequence& s, int head, int query) {
  KeyRange run;
  for (int key = 0; key < s.keys; ++key) {
    const float bias = p.bias ? p.bias.number(s.index, head, query, key) : 0;
    if (bias <= kHidingBias || (p.mask && !p.mask.flag(s.index, head, query, key))) continue;
    if (bias != 0 || (!run.empty() && run.hi != key)) return std::nullopt;
    run = {run.empty() ? key : run.lo, key + 1};
  }
  return run;
}

/// The cheapest options that hide the same keys as the host's mask and bias, or null.
const char* replacement_of_mask(const Problem& p) {
  const auto varies = [&](int axis) {
    return p.mask.strides[axis] != 0 || p.bias.strides[axis] != 0;
  };
  bool hides_nothing = true;
  bool is_causal = true;
  // Without a first position of their own, the queries would move with `kv_lengths`.
  const bool uses_positions = p.before != kUnbounded || p.after != kUnbounded || p.alibi;
  bool is_length = !uses_positions || p.has_q_start || p.q_starts;
  for (int index = 0; index < p.batch; ++index) {
    const Sequence s = sequence_of(p, index);
    int length = 0;
    for (int query = 0; query < (varies(2) ? s.queries : std::min(s.queries, 1)); ++query) {
      const std::optional<KeyRange> run = run_of(p, s, 0, query);
      if (!run) return nullptr;
      for (int head = 1; varies(1) && head < p.heads; ++head) {
        const std::optional<KeyRange> other = run_of(p, s, head, query);
        if (!other || other->lo != run->lo || other->hi != run->hi) return nullptr;
      }
      if (query == 0) length = run->hi;
      const int64_t seen_if_causal = std::clamp<int64_t>(s.q_start + query + 1, 0, s.keys);
      hides_nothing &= run->size() == s.keys;
      is_causal &= varies(2) && run->lo == 0 && run->hi == seen_if_causal;
      is_length &= run->lo == 0 && run->hi == length;
    }
  }
  if (hides_nothing) return "The mask hides nothing: leave it out.";
  if (is_causal)
    return "The mask is causal: causal=True hides the same keys, with no array to read.";
  if (is_length)
    return "The mask is padding: kv_lengths hides the same keys, with no array to read.";
  return "The mask leaves each query one run of keys: key_ranges takes two numbers for it.";
}

/// Judged on the host by the first key, and elsewhere by the strides alone.
bool repeats_key_heads(const Problem& p) {
  if (p.kv_heads < 2) return false;
  if (p.k.head_stride == 0 && p.v.head_stride == 0) return true;
  if (p.device.kind != DeviceKind::cpu || p.batch == 0) return false;
  const Sequence s = sequence_of(p, 0);
  const KeyRange keys = s.queries == 0 ? KeyRange{} : visible_keys(p, s, 0);
  if (keys.empty() || p.indices) return false;
  const Slot slot = key_slot(p, s, keys.lo);
  bool is_constant = true;
  for (int channel = 0; channel < p.d; ++channel) {
    if (p.k.number(slot, 0, channel) != p.k.number(slot, 1, channel)) return false;
    is_constant &= p.k.number(slot, 0, channel) == p.k.number(slot, 0, 0);
  }
  return !is_constant;
}

}  // namespace

std::vector<std::string> hints_for(const Problem& p) {
  std::vector<std::string> hints;
  const bool is_on_host = p.device.kind == DeviceKind::cpu;
  if (is_on_host && (p.mask || p.bias)) {
    if (const char* hint = replacement_of_mask(p)) hints.emplace_back(hint);
  } else if (p.mask && p.mask.strides[1] == 0) {
    hints.emplace_back("If the mask leaves each query one run of keys, key_ranges is faster.");
  }
  if (repeats_key_heads(p)) {
    hints.emplace_back(
        "The key heads are copies: pass each once (in PyTorch with enable_gqa=True).");
  }
  if (!p.k.has_adjacent_channels() || !p.v.has_adjacent_channels()) {
    hints.emplace_back(
        "The last axis of k or v is not contiguous, which the fastest kernels need.");
  }
  if (p.device.kind == DeviceKind::cuda && p.q.dtype == DType::f32) {
    hints.emplace_back("f32 is computed without tensor cores: bf16 and f16 are many times faster.");
  }
  return hints;
}

}  // namespace foveal
