// Turns faults in index arrays into errors.
#include "core/faults.hpp"

#include "core/fail.hpp"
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
        return fmt::format("q_offsets[0] is {}, expected 0", f.value);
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
    case append_capacity:
      return fmt::format(
          "kv_lengths[{}] is {} with {} new keys, expected all within the capacity of {}",
          f.sequence, f.value, f.entry, f.most);
    case append_rotary:
      return fmt::format("rotary has {} positions, expected at least {} for sequence {}", f.most,
                         f.value, f.sequence);
    case append_repeated_page:
      return fmt::format(
          "page_table[{}, {}] is {}, a page that the sequence has twice, so new keys would "
          "overwrite others: expected different pages, and -1 for one that a window has left "
          "behind",
          f.sequence, f.entry, f.value);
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
    case append_capacity:
      return "kv_lengths was negative or left no room for the new keys";
    case append_rotary:
      return "rotary had no row for a new key's position";
    case append_repeated_page:
      return "page_table named a page twice that new keys went into";
    case none:
      break;
  }
  return "an index array was out of range";
}

void raise_if(const Fault& fault) {
  if (fault) bad_value("{}", describe(fault));
}

void raise_if(FaultCode code, Device device) {
  if (code == 0) return;
  const auto kind = static_cast<FaultKind>(code % (1U << kFaultKindBits));
  const bool is_append = kind >= append_offsets;
  bad_value("in an earlier {} on {}, {} for sequence {}, so {}", is_append ? "append" : "attention",
            name(device), cause_of(kind), code >> kFaultKindBits,
            is_append ? "its new tokens were not all stored right" : "its result is wrong");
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
