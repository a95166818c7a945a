// Turns faults in index arrays into errors.
#include "core/faults.hpp"

#include <algorithm>
#include <vector>

#include "core/block_mask_problem.hpp"
#include "core/fail.hpp"
#include "core/move_problem.hpp"
#include "core/validate.hpp"

namespace foveal {
namespace {

using enum FaultKind;

/// The message for a fault in host memory, where its value is known.
std::string describe(const Fault& f) {
  switch (f.kind) {
    case q_offsets:
    case kv_offsets:
    case append_offsets:
      if (f.entry == 0 && f.kind != kv_offsets) {
        return fmt::format(
            "q_offsets[0] is {}, expected 0: slice the tokens from there, and subtract it from the "
            "offsets",
            f.value);
      }
      return fmt::format("{}[{}] is {}, expected {} to {}: offsets rise and stay within the tokens",
                         f.kind == kv_offsets ? "kv_offsets" : "q_offsets", f.entry, f.value,
                         f.least, f.most);
    case queries_past_mask:
    case keys_past_mask:
      return fmt::format(
          "{} gives sequence {} a length of {}, expected at most the {} that bias or mask allows",
          f.kind == keys_past_mask ? "kv_offsets" : "q_offsets", f.sequence, f.value, f.most);
    case kv_lengths:
      return fmt::format("kv_lengths[{}] is {}, expected 0 to {}", f.sequence, f.value, f.most);
    case page_table:
    case append_page:
      return fmt::format("page_table[{}, {}] is {}, expected a page from 0 to {}", f.sequence,
                         f.entry, f.value, f.most);
    case indices:
    case extra_indices:
      return fmt::format("{} lists key {} for query {} of sequence {}, expected -1 to {}",
                         f.kind == indices ? "indices" : "extra", f.value, f.entry, f.sequence,
                         f.most);
    case listed_block:
    case block_count:
      return fmt::format("{} has {} for query block {} of sequence {}, expected {} to {}",
                         f.kind == listed_block ? "lists" : "counts", f.value, f.entry, f.sequence,
                         f.least, f.most);
    case append_capacity:
      return fmt::format(
          "kv_lengths[{}] is {} with {} new keys, expected all within the capacity of {}",
          f.sequence, f.value, f.entry, f.most);
    case append_rotary:
      return fmt::format("rotary has {} positions, expected at least {} for sequence {}", f.most,
                         f.value, f.sequence);
    case append_slot:
      return fmt::format("slots has {} for token {}, expected -1 to {}", f.value, f.entry, f.most);
    case append_repeated_slot:
      return fmt::format("slots has {} twice, expected a slot for each token, or -1", f.value);
    case append_position:
    case append_q_position:
      return fmt::format("{} has {} for token {}, expected a row of rotary from 0 to {}",
                         f.kind == append_position ? "positions" : "q_positions", f.value, f.entry,
                         f.most);
    case move_source:
    case move_destination:
      return fmt::format("{}[{}] is {}, expected -1 to {}",
                         f.kind == move_source ? "sources" : "destinations", f.entry, f.value,
                         f.most);
    case move_repeated_destination:
      return fmt::format("destinations has {} twice, expected each once", f.value);
    // The host's own searches have their messages for these.
    case append_repeated_page:
    case append_key_range:
    case append_value_range:
    case quantize_range:
    case unusable_scale:
    case none:
      break;
  }
  return {};
}

/// What a kernel's report can say: it has only the kind and the sequence.
std::string_view cause_of(FaultKind kind) {
  switch (kind) {
    case q_offsets:
    case append_offsets:
      return "q_offsets did not start at 0, rise and stay within the tokens";
    case kv_offsets:
      return "kv_offsets did not rise and stay within the tokens";
    case queries_past_mask:
      return "q_offsets gave more queries than bias or mask has rows";
    case keys_past_mask:
      return "kv_offsets gave more keys than bias or mask has columns";
    case kv_lengths:
      return "kv_lengths was negative or beyond the cache's capacity";
    case page_table:
    case append_page:
      return "page_table named a page that the cache does not have";
    case indices:
      return "indices listed a key that is neither -1 nor within the length";
    case extra_indices:
      return "extra listed a key that is neither -1 nor in its segment";
    case listed_block:
      return "a block mask's lists had a value that is neither -1 nor a block of keys";
    case block_count:
      return "a block mask's counts had a value that is negative or beyond its lists";
    case append_capacity:
      return "kv_lengths was negative or left no room for the new keys";
    case append_rotary:
      return "rotary had no row for the position of a new key or query";
    case append_repeated_page:
      return "page_table put new keys where other keys of the call are (copy a shared page before "
             "it is written)";
    case append_slot:
      return "slots had a value that is neither -1 nor a slot of the cache";
    case append_repeated_slot:
      return "slots repeated another token's slot";
    case append_position:
      return "positions named a row that rotary does not have";
    case append_q_position:
      return "q_positions named a row that rotary does not have";
    case append_key_range:
      return "k was too large or too small for k_cache's format and scales";
    case append_value_range:
      return "v was too large or too small for v_cache's format and scales";
    case quantize_range:
      return "x was too large or too small for the format and its scales";
    case unusable_scale:
      return "there was a scale of 0, infinity or NaN";
    case move_source:
      return "sources had a value that is neither -1 nor in the cache";
    case move_destination:
      return "destinations had a value that is neither -1 nor in the cache";
    case move_repeated_destination:
      return "destinations repeated another entry's value";
    case none:
      break;
  }
  return "an index array was out of range";
}

void raise_if(const Fault& fault) {
  if (fault) bad_value("{}", describe(fault));
}

/// `target(index)` is -1 for padding.
template <class Target>
void raise_if_repeated(FaultKind kind, int count, const Target& target) {
  std::vector<int> targets;
  for (int index = 0; index < count; ++index) {
    if (target(index) != -1) targets.push_back(target(index));
  }
  std::ranges::sort(targets);
  const auto twice = std::ranges::adjacent_find(targets);
  if (twice != targets.end()) raise_if(Fault{.kind = kind, .value = *twice});
}

/// What a kind of fault says of the call that had it.
struct Consequence {
  std::string_view call;
  std::string_view numbered;
  std::string_view outcome;
};

Consequence consequence_of(FaultKind kind) {
  constexpr std::string_view kLost =
      "it was not stored right: use bf16, fp8 with a scale for each token, or calibrated scales "
      "that may saturate (may_saturate in C++ and C)";
  if (kind >= move_source) return {"copy_pages or move_tokens", "entry", "the copy is wrong"};
  if (kind == unusable_scale) {
    return {"append, quantize or quantized result", "token",
            "every value under it was lost: give finite scales other than 0"};
  }
  if (kind == quantize_range) return {"quantize", "token", kLost};
  if (kind >= append_key_range) return {"append", "token", kLost};
  if (kind >= append_slot) return {"append", "token", "it was not rotated and stored right"};
  if (kind < append_offsets) return {"attention", "sequence", "its result is wrong"};
  return {"append", "sequence", "its new tokens were not all stored right"};
}

void raise_if(FaultCode code, Device device) {
  if (code == 0) return;
  const auto kind = static_cast<FaultKind>(code % (1U << kFaultKindBits));
  const Consequence c = consequence_of(kind);
  bad_value("in an earlier {} on {}, {} for {} {}, so {}", c.call, name(device), cause_of(kind),
            c.numbered, code >> kFaultKindBits, c.outcome);
}

}  // namespace

void check_index_values(const Problem& p) {
  if (p.q_offsets && p.batch == 0) {
    raise_if(Fault{q_offsets, 0, 0, p.q_offsets.integer(0)}.if_out_of_range());
  }
  if (!p.is_ragged() && !p.lists_keys()) return;
  for (int index = 0; index < p.batch; ++index) {
    raise_if(find_layout_fault(p, index));
    const Sequence s = sequence_of(p, index);
    for (int query = 0; p.lists_keys() && query < s.queries; ++query) {
      raise_if(find_listed_fault(p, s, query));
    }
  }
}

void check_index_values(const AppendProblem& p) {
  for (int index = 0; index < p.batch; ++index) raise_if(find_append_fault(p, index));
  for (int index = 0; index < p.listed_tokens(); ++index) raise_if(find_token_fault(p, index));
  if (!p.slots) return;
  raise_if_repeated(append_repeated_slot, p.listed_tokens(),
                    [&](int index) { return given_slot(p, index); });
}

void check_index_values(const BlockMaskProblem& p) {
  for (int64_t row = 0; row < p.items(); ++row) {
    raise_if(p.for_each_listed(p.place_of(row), {}, [](BlockMaskProblem::Place) {}));
  }
}

void check_index_values(const MoveProblem& p) {
  for (int entry = 0; entry < p.entries; ++entry) raise_if(find_move_fault(p, entry));
  raise_if_repeated(move_repeated_destination, p.entries,
                    [&](int entry) { return p.target(entry); });
}

void raise_reported_fault(const Backend& backend, Device device) {
  raise_if(backend.take_fault(device), device);
}

void check() {
  for (const Backend* backend : backends()) {
    for (const Device device : backend->await_used_devices())
      raise_reported_fault(*backend, device);
  }
}

}  // namespace foveal
