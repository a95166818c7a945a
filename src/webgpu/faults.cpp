#include "webgpu/faults.hpp"

#include <algorithm>

#include "core/overlap_search.hpp"
#include "webgpu/gpu.hpp"
#include "webgpu/pass.hpp"

namespace foveal::webgpu {
namespace {

/// The workgroups that share the lists of one sequence's queries.
constexpr int kMostSlices = 64;

Kernel search_kernel(bool appends) {
  using enum FaultKind;
  Kernel kernel{"faults",
                {{"THREADS", kThreads},
                 {"APPENDS", appends},
                 {"CHUNK", OverlapGrid::kLargestChunk},
                 {"KIND_BITS", kFaultKindBits}}};
  for (const auto& [name, kind] : {std::pair{"Q_OFFSETS", q_offsets},
                                   {"KV_OFFSETS", kv_offsets},
                                   {"QUERIES_PAST_MASK", queries_past_mask},
                                   {"KEYS_PAST_MASK", keys_past_mask},
                                   {"KV_LENGTHS", kv_lengths},
                                   {"PAGE_TABLE", page_table},
                                   {"INDICES", indices},
                                   {"EXTRA_INDICES", extra_indices},
                                   {"APPEND_OFFSETS", append_offsets},
                                   {"APPEND_CAPACITY", append_capacity},
                                   {"APPEND_PAGE", append_page},
                                   {"APPEND_ROTARY", append_rotary},
                                   {"APPEND_REPEATED_PAGE", append_repeated_page}}) {
    kernel.constants.push_back({name, static_cast<int>(kind)});
  }
  return kernel;
}

Rows extents_of(const Rows& rows) {
  return {.outer_count = rows.outer_count, .token_count = rows.token_count, .scales = {}};
}

/// The problem without the arrays that the search does not read, which then need no binding.
Problem index_arrays_of(Problem p) {
  for (Rows* rows : {&p.q, &p.k, &p.v, &p.out, &p.extra.k, &p.extra.v}) *rows = extents_of(*rows);
  p.lse = p.key_ranges = {};
  p.mask = p.bias = {};
  p.block_mask = {};
  p.alibi = p.sinks = {};
  p.qkv_bias = {};
  return p;
}

template <class LaunchOf>
std::vector<Launch> cut_to_bindings(Device device, const Box& whole, const std::vector<Axis>& axes,
                                    const LaunchOf& launch_of) {
  const Facts& facts = facts_of(device);
  const auto excess = [&](const Box& box) {
    return static_cast<double>(launch_of(box).excess(facts));
  };
  std::vector<Launch> launches;
  for (const Box& box : cut(whole, axes, excess)) {
    launches.push_back(launch_of(box));
    launches.back().reports_fault = true;
  }
  return launches;
}

}  // namespace

FaultSearch::FaultSearch(const Problem& p) : device_(p.device) {
  if (!p.q_offsets && !p.kv_offsets && !p.kv_lengths && !p.lists_keys()) return;
  const Problem bare = index_arrays_of(p);
  const Grid grid{.slices = p.lists_keys() ? clamp(p.expected_queries, 1, kMostSlices) : 1};
  const Axis queries = p.q_offsets ? &Box::tokens : &Box::queries;
  launches_ =
      cut_to_bindings(p.device, whole_of(p), {&Box::sequences, queries}, [&](const Box& box) {
        // An empty batch still has one offset.
        const int64_t sequences = std::max(box.sequences.size(), 1);
        return Pass{bare, box, grid}.launch(search_kernel(false), sequences * grid.slices);
      });
}

FaultSearch::FaultSearch(const AppendProblem& p) : device_(p.device) {
  // Any two sequences may share a page, so the index arrays are bound whole, as for the writes.
  const OverlapGrid search = overlap_grid(p);
  const Range sequences{0, p.batch};
  const Range entries{0, ceil_div(p.capacity, p.k.to.token_count)};
  Launch& launch = launches_.emplace_back(search_kernel(true), p.batch + search.blocks);
  launch.set("slices", 1U);
  launch.set("first_sequence", 0);
  launch.set("search_slices", search.slices);
  launch.set("batch", p.batch);
  launch.set("capacity", p.capacity);
  launch.set("positions", p.rotation.cos ? p.rotation.positions : p.capacity);
  launch.set("new_tokens", p.k.from.outer_count * p.k.from.token_count);
  launch.set("query_tokens", p.k.from.token_count);
  launch.set("key_tokens", p.k.to.token_count);
  launch.set("page_count", p.k.to.outer_count);
  launch.set("q_offsets", {p.q_offsets, {Range{0, p.batch + 1}}});
  launch.set("kv_lengths", {p.kv_lengths, {sequences}});
  launch.set("page_table", {p.page_table, {sequences, entries}});
  launch.reports_fault = true;
}

void FaultSearch::submit_after(std::vector<Launch> work) {
  if (!launches_.empty()) {
    work.push_back(std::move(launches_.back()));
    launches_.pop_back();
  }
  Launch::submit(*Session(device_), work);
}

void FaultSearch::submit_rest() {
  while (!launches_.empty()) submit_after({});
}

}  // namespace foveal::webgpu
