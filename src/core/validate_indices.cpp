#include <algorithm>

#include "core/fail.hpp"
#include "core/sequence.hpp"
#include "core/validate.hpp"

namespace foveal {
namespace {

void check_offsets(std::string_view name, const View<1>& offsets, int batch, int total,
                   int capacity, std::string_view capacity_source) {
  int previous = 0;
  for (int i = 0; i <= batch; ++i) {
    const int offset = offsets.integer(i);
    if (offset < previous || offset > total) {
      bad_value("{}[{}] is {}, expected {} to {}: offsets rise and stay within the tokens", name, i,
                offset, previous, total);
    }
    if (i > 0 && offset - previous > capacity) {
      bad_value("{} gives sequence {} a length of {}, expected at most the {} that {} allows", name,
                i - 1, offset - previous, capacity, capacity_source);
    }
    previous = offset;
  }
}

void check_length(const Problem& p, int index) {
  const int length = p.kv_lengths.integer(index);
  const int room =
      p.kv_offsets ? p.kv_offsets.integer(index + 1) - p.kv_offsets.integer(index) : p.max_keys;
  if (length < 0 || length > room) {
    bad_value("kv_lengths[{}] is {}, expected 0 to {}", index, length, room);
  }
}

/// Entries past the length or wholly before the window are never followed and may hold anything.
void check_pages(const Problem& p, const Sequence& s) {
  const int first_key = window_of(p, s, 0).lo;
  if (s.queries == 0 || first_key == s.keys) return;
  check_page_entries(p.page_table, p.k, s.index, {first_key, s.keys});
}

void check_listed_keys(const Problem& p, const Sequence& s, std::string_view name,
                       const View<3>& indices, int count, int keys) {
  for (int query = 0; query < s.queries; ++query) {
    const Slot slot = query_slot(p, s, query);
    for (int n = 0; n < count; ++n) {
      const int key = indices.integer(slot.outer, slot.token, n);
      if (key < -1 || key >= keys) {
        bad_value("{} lists key {} for query {} of sequence {}, expected -1 to {}", name, key,
                  query, s.index, keys - 1);
      }
    }
  }
}

}  // namespace

void check_query_offsets(const View<1>& offsets, int batch, int tokens, int max_queries) {
  if (offsets.integer(0) != 0) bad_value("q_offsets[0] is {}, expected 0", offsets.integer(0));
  check_offsets("q_offsets", offsets, batch, tokens, max_queries, "max_q, bias or mask");
}

void check_page_entries(const View<2>& table, const Rows& pool, int sequence, KeyRange keys) {
  const int page_size = pool.token_count;
  for (int entry = keys.lo / page_size; entry <= (keys.hi - 1) / page_size; ++entry) {
    const int page = table.integer(sequence, entry);
    if (page < 0 || page >= pool.outer_count) {
      bad_value("page_table[{}, {}] is {}, expected a page from 0 to {}", sequence, entry, page,
                pool.outer_count - 1);
    }
  }
}

void check_index_values(const Problem& p) {
  if (p.q_offsets) check_query_offsets(p.q_offsets, p.batch, p.q.token_count, p.max_queries);
  if (p.kv_offsets) {
    check_offsets("kv_offsets", p.kv_offsets, p.batch, p.k.token_count, p.max_keys, "bias or mask");
  }
  if (!p.kv_lengths && !p.lists_keys()) return;
  for (int index = 0; index < p.batch; ++index) {
    if (p.kv_lengths) check_length(p, index);
    const Sequence s = sequence_of(p, index);
    if (p.page_table) check_pages(p, s);
    if (p.indices) check_listed_keys(p, s, "indices", p.indices, p.index_count, s.keys);
    if (p.extra)
      check_listed_keys(p, s, "extra", p.extra.indices, p.extra.index_count, p.extra.keys);
  }
}

}  // namespace foveal
