#include "core/append_slots.hpp"

#include <algorithm>
#include <vector>

#include "core/fail.hpp"

namespace foveal {
namespace {

/// The slots `first <= slot < end` of the page that `page_table[sequence, entry]` names.
struct Slots {
  int page = 0;
  int first = 0;
  int end = 0;
  int sequence = 0;
  int entry = 0;

  auto operator<=>(const Slots&) const = default;
};

/// Calls `visit` on the slots of a sequence's positions `first <= position < end`, page by page.
template <class Visit>
void for_each_page(const AppendProblem& p, int sequence, int first, int end, const Visit& visit) {
  const int size = p.k.to.token_count;
  if (first >= end) return;
  for (int entry = first / size, start = entry * size; start < end; ++entry, start += size) {
    visit(Slots{p.page_table.integer(sequence, entry), std::max(first - start, 0),
                std::min(end - start, size), sequence, entry});
  }
}

[[noreturn]] void refuse(const Slots& written, const Slots& other, std::string_view others_keys) {
  bad_value(
      "page_table[{}, {}] and page_table[{}, {}] are both {}, so new keys of sequence {} would "
      "overwrite {} keys of sequence {}: expected a copy of a shared page before it is written, "
      "and -1 for a page that a window has left behind",
      written.sequence, written.entry, other.sequence, other.entry, written.page, written.sequence,
      others_keys, other.sequence);
}

}  // namespace

void expect_free_slots(const AppendProblem& p) {
  if (!p.page_table) return;
  std::vector<Slots> written;
  for (int sequence = 0; sequence < p.batch; ++sequence) {
    const int length = p.kv_lengths.integer(sequence);
    const int added = new_tokens(p, p.k.from, sequence);
    for_each_page(p, sequence, length, length + added,
                  [&](const Slots& slots) { written.push_back(slots); });
  }
  std::ranges::sort(written);
  const auto overlap = [](const Slots& a, const Slots& b) {
    return a.page == b.page && b.first < a.end;
  };
  if (const auto pair = std::ranges::adjacent_find(written, overlap); pair != written.end()) {
    refuse(pair[1], pair[0], "new");
  }
  // Old keys start at a page's first slot, so the page's earliest new key decides.
  for (int sequence = 0; sequence < p.batch; ++sequence) {
    for_each_page(p, sequence, 0, p.kv_lengths.integer(sequence), [&](const Slots& held) {
      const auto earliest = std::ranges::lower_bound(written, held.page, {}, &Slots::page);
      if (earliest != written.end() && overlap(held, *earliest)) refuse(*earliest, held, "old");
    });
  }
}

}  // namespace foveal
