#include "cpu/schedule.hpp"

#include <algorithm>

namespace foveal::cpu {
namespace {

Span block_of(int64_t index, int size, int total) {
  const auto first = static_cast<int>(index * size);
  return {first, std::min(size, total - first)};
}

}  // namespace

int64_t Schedule::row_blocks_per_query_block(const Problem& p) const {
  return int64_t{ceil_div(p.kv_heads, kv_heads)} * ceil_div(p.group(), members);
}

int64_t Schedule::most_row_blocks(const Problem& p) const {
  int64_t blocks = int64_t{p.batch} * ceil_div(p.max_queries, queries);
  if (p.q_offsets) blocks = std::min(blocks, p.batch + p.query_tokens() / queries);
  return blocks * row_blocks_per_query_block(p);
}

TaskList::TaskList(const Problem& p, const Schedule& schedule, int* first_blocks)
    : p_(&p),
      schedule_(schedule),
      first_blocks_(first_blocks),
      row_blocks_per_query_block_(schedule.row_blocks_per_query_block(p)),
      row_blocks_(schedule.most_row_blocks(p)) {
  if (!p.q_offsets) return;
  first_blocks[0] = 0;
  for (int index = 0; index < p.batch; ++index) {
    first_blocks[index + 1] =
        first_blocks[index] + ceil_div(sequence_of(p, index).queries, schedule.queries);
  }
  row_blocks_ = first_blocks[p.batch] * row_blocks_per_query_block_;
}

Task TaskList::operator[](int64_t index) const {
  const int64_t whole = row_blocks_ * schedule_.splits - tail_row_blocks();
  if (index < whole) return whole_task(index);
  Task task = whole_task(whole + (index - whole) / kTailPieces);
  const int size = ceil_div(task.queries.count, kTailPieces);
  const Span piece = block_of((index - whole) % kTailPieces, size, task.queries.count);
  task.queries = {task.queries.first + piece.first, std::max(piece.count, 0)};
  return task;
}

Task TaskList::whole_task(int64_t index) const {
  const Problem& p = *p_;
  Task task;
  task.row_block = index / schedule_.splits;
  task.split = static_cast<int>(index % schedule_.splits);

  const int64_t block = task.row_block / row_blocks_per_query_block_;
  const int dense_blocks = ceil_div(p.max_queries, schedule_.queries);
  const int64_t sequence =
      p.q_offsets
          ? std::upper_bound(first_blocks_, first_blocks_ + p.batch, block) - first_blocks_ - 1
          : block / dense_blocks;
  const int64_t first_block = p.q_offsets ? first_blocks_[sequence] : sequence * dense_blocks;
  task.sequence = sequence_of(p, static_cast<int>(sequence));

  const int64_t within = task.row_block - first_block * row_blocks_per_query_block_;
  const int blocks = ceil_div(task.sequence.queries, schedule_.queries);
  const int member_blocks = ceil_div(p.group(), schedule_.members);
  const bool is_by_queries = schedule_.is_longest_first;
  const int64_t from_last = is_by_queries ? within / row_blocks_per_query_block_ : within % blocks;
  const int64_t heads = is_by_queries ? within % row_blocks_per_query_block_ : within / blocks;
  task.queries = block_of(blocks - 1 - from_last, schedule_.queries, task.sequence.queries);
  task.members = block_of(heads % member_blocks, schedule_.members, p.group());
  task.kv_heads = block_of(heads / member_blocks, schedule_.kv_heads, p.kv_heads);
  return task;
}

}  // namespace foveal::cpu
