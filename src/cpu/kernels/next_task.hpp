// Software prefetch across tasks: queues what a worker's next task will touch first. That task has
// no rows or tiles yet, so the addresses come from the problem.
#pragma once

#include "cpu/kernels/key_tile.hpp"
#include "cpu/kernels/prefetch.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Queues some heads of `tokens` consecutive tokens, in the order that they are stored.
inline void enqueue_heads(const Rows& array, int channels, Slot first, int tokens, Span heads,
                          PrefetchQueue& queue) {
  if (!array.has_adjacent_channels()) return;
  const auto bytes = static_cast<int>(row_bytes(array.dtype, channels));
  const int together = array.head_stride == bytes ? heads.count : 1;
  for (int h = 0; h < heads.count; h += together) {
    queue.add(array.row(first, heads.first + h), together * bytes, tokens, array.token_stride);
  }
}

/// Queues the first `queries` of a task in q or out.
inline void enqueue_queries(const Rows& array, int channels, const Problem& p, const Task& task,
                            int queries, PrefetchQueue& queue) {
  // A task with several key heads has whole groups.
  const Span heads{task.kv_heads.first * p.group() + task.members.first,
                   task.kv_heads.count * task.members.count};
  enqueue_heads(array, channels, query_slot(p, task.sequence, task.queries.first),
                std::min(queries, task.queries.count), heads, queue);
}

/// Queues the keys and values of the first tile of a task that is not split and lists no keys.
inline void enqueue_first_tile(const Problem& p, const Task& task, int tile_keys,
                               PrefetchQueue& queue) {
  const Sequence& s = task.sequence;
  const KeyRange all =
      hull(visible_keys(p, s, task.queries.first), visible_keys(p, s, task.queries.end() - 1));
  const KeyRange keys = overlap(all, {0, (all.lo & -tile_keys) + tile_keys});
  for (int key = keys.lo, count = 0; key < keys.hi; key += count) {
    const Slot slot = key_slot(p, s, key);
    count = std::min(keys.hi - key, p.k.token_count - slot.token);
    enqueue_heads(p.k, p.d, slot, count, task.kv_heads, queue);
    enqueue_heads(p.v, p.dv, slot, count, task.kv_heads, queue);
  }
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
