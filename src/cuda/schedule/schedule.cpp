#include "cuda/schedule/schedule.hpp"

#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "core/step.hpp"
#include "cuda/runtime/faults.hpp"
#include "cuda/runtime/runtime.hpp"
#include "cuda/schedule/tile_stats.hpp"

namespace foveal::cuda {
namespace {

void lay_out_prefixes(const Problem& p, Schedule& schedule, Arena& arena) {
  schedule.prefixes.group_count = arena.take<int>(1);
  schedule.prefixes.groups = arena.take<PrefixGroup>(SharedPrefixes::most_groups(p));
  schedule.prefixes.members = arena.take<int>(p.batch);
  schedule.prefixes.memberships = arena.take<Membership>(p.batch);
}

/// The part of a schedule that `balance` writes.
void lay_out_plan(const Problem& p, Schedule& schedule, Arena& arena, bool shares_prefixes) {
  schedule.counter = arena.take<uint32_t>(1);
  if (schedule.jobs > 0) return;
  const int groups = shares_prefixes ? SharedPrefixes::most_groups(p) : 0;
  schedule.metadata = {arena.take<Metadata::Totals>(1),
                       arena.take<Metadata::Entry>(p.batch + groups),
                       arena.take<Allotment>(p.batch + groups)};
  if (shares_prefixes) lay_out_prefixes(p, schedule, arena);
}

BlockLists lay_out_block_lists(const Problem& p, const Tiling& tiling, Arena& arena) {
  const auto extent = [&](int axis, int full) {
    // The rows of a block mask's one block may differ in their bits.
    return sorted_array(p).strides[axis] == 0 && !(p.block_mask && axis == 2) ? 1 : full;
  };
  BlockLists lists{.blocks = ceil_div(p.max_keys, tiling.block_keys.value()),
                   .bit_groups = ceil_div(p.max_keys, kBitGroupKeys),
                   .sequences = extent(0, p.batch),
                   .kv_heads = extent(1, p.kv_heads),
                   .heads = extent(1, p.heads),
                   .row_tiles = extent(2, tiling.row_tiles(p.max_queries)),
                   .queries = extent(2, p.max_queries)};
  const size_t sets = has_use_for_faint_lists(p) ? 2 : 1;
  lists.ranks = arena.take<int32_t>(sets * lists.lists() * (lists.blocks + 1));
  lists.entries = arena.take<BlockEntry>(sets * lists.lists() * lists.blocks);
  if (sets == 2) lists.magnitudes = arena.take<Magnitudes>(1);
  if (p.mask) {
    const size_t rows = size_t{1} * lists.sequences * lists.heads * lists.queries + lists.lists();
    lists.bits = arena.take<uint32_t>(4 * rows * lists.bit_groups);
  }
  return lists;
}

EvenShares even_shares(const Problem& p, const TileShape& shape) {
  constexpr int kLeastUnitKeys = 16;
  // Of a paged cache a block loads only the pages that it needs.
  const int unit = p.page_table ? round_up(kLeastUnitKeys, shape.key_alignment) : shape.block_keys;
  return {
      .is_used = true,
      .groups = Divisor(shape.workers / p.kv_heads),
      .unit_keys = Divisor(unit),
      .tile_units = static_cast<int>(std::lround(shape.even_tile_keys / static_cast<double>(unit))),
      .least_units = ceil_div(shape.block_keys, unit)};
}

/// Prefixes are only worth finding once for many layers, so they need a step.
Schedule lay_out(const Problem& p, const TileShape& shape, int splits, bool has_step,
                 Arena& arena) {
  Schedule schedule{.tiling = tiling_of(p, shape),
                    .workers = shape.workers,
                    .streaming_jobs = shape.streaming_jobs,
                    .splits = splits};
  const int64_t rows = p.query_tokens() * p.heads;
  const int64_t resident_rows = int64_t{shape.workers} * schedule.tiling.tile_rows();
  Partials& partials = schedule.partials;
  const bool is_static = splits != 0 && can_split_statically(p, shape);

  if (splits == 0 && can_split_evenly(p, shape)) {
    schedule.even_shares = even_shares(p, shape);
    schedule.workers = schedule.even_shares.groups.value() * p.kv_heads;
    const bool shares_prefixes = has_step && can_share_prefixes(p, shape);
    lay_out_even_split(p, schedule, shares_prefixes ? shape.slab_rows / p.group() : 0, arena);
  } else if (has_use_for_metadata(p, shape) && !is_static) {
    const bool shares_prefixes =
        has_step && splits == 0 && !shape.can_split_evenly && can_share_prefixes(p, shape);
    lay_out_plan(p, schedule, arena, shares_prefixes);
    const int most_blocks = ceil_div(p.max_keys, shape.block_keys);
    if (splits > 1) partials.capacity = rows * splits;
    if (splits == 0) partials.capacity = std::min(rows * most_blocks, 2 * resident_rows);
    if (shares_prefixes) {
      schedule.tiling.slab_queries = shape.slab_rows / p.group();
      schedule.prefixes.has_left = arena.take<bool>(p.batch);
      // Even unsplit, a member has a part in its group, one of its own, and one in case it leaves.
      partials.capacity += 3 * rows;
    }
  } else {
    const TileStats tile_stats(p, shape);
    schedule.jobs = static_cast<int>(tile_stats.jobs(splits));
    if (splits > 1) {
      schedule.whole_sequences = tile_stats.whole_sequences;
      partials.capacity =
          int64_t{p.batch - tile_stats.whole_sequences} * planned_queries(p) * p.heads * splits;
    }
    schedule.row_tiles = schedule.tiling.row_tiles(planned_queries(p));
    if (is_static) schedule.workers = static_split_workers(p, shape, splits);
    schedule.workers = std::min(schedule.workers, schedule.jobs);
    const bool is_even = tile_stats.is_even() && !p.key_ranges && !shape.skips_blocks;
    if (is_even) schedule.tiling.section_heads = Divisor(1);
    if (!is_even && schedule.jobs > schedule.workers) lay_out_plan(p, schedule, arena, false);
  }

  if (shape.skips_blocks) schedule.block_lists = lay_out_block_lists(p, schedule.tiling, arena);

  schedule.sums_in_chunks = p.batch_invariant || p.max_keys > schedule.tiling.chunk_keys.value();
  const int64_t partial_rows =
      partials.capacity + (schedule.sums_in_chunks ? resident_rows * shape.channel_parts : 0);
  partials.stride = round_up(p.dv, 8);
  partials.stats = arena.take<float>(partial_rows * 2);
  partials.outputs = arena.take<float>(partial_rows * partials.stride);
  return schedule;
}

Step::State::Kind kind_of(const Problem& p, const Schedule& schedule, const Context& context) {
  const auto address = [](const void* pointer) { return reinterpret_cast<int64_t>(pointer); };
  const Tiling& tiling = schedule.tiling;
  // A graph has to make its own schedule, since it is replayed with other lengths.
  Step::State::Kind kind{p.device.index, address(context.stream), capture_id(context)};
  kind.insert(kind.end(), {p.batch, p.heads, p.kv_heads, p.max_queries, p.expected_queries,
                           p.max_keys, p.q.token_count, p.k.token_count});
  kind.insert(kind.end(), {p.before, p.after, p.has_q_start, p.q_start, p.batch_invariant});
  kind.insert(kind.end(), {tiling.slabs, tiling.slab_queries, tiling.slab_heads.value(),
                           tiling.block_keys.value(), tiling.key_alignment.value()});
  kind.insert(kind.end(), {schedule.workers, schedule.streaming_jobs, schedule.splits,
                           schedule.partials.capacity, bool{schedule.prefixes},
                           schedule.prefixes.most_members});
  for (const View<1>& array : {p.q_offsets, p.kv_offsets, p.kv_lengths, p.q_starts}) {
    kind.insert(kind.end(), {address(array.data), array.strides[0]});
  }
  return kind;
}

enum class InStep { no_room, is_new, is_known };

/// Moves the arrays that `lay_out(schedule, arena)` places into the step's memory.
template <class LayOut>
InStep move_to_step(const Step::State::Kind& kind, Schedule& schedule, const Context& context,
                    LayOut lay_out) {
  Step::State& step = context.step->state();
  auto known = step.schedules.find(kind);
  const bool is_new = known == step.schedules.end();
  if (is_new) {
    Schedule sized = schedule;
    Arena measure;
    lay_out(sized, measure);
    std::byte* memory = step.take(measure.used(), capture_id(context) >= 0);
    if (memory == nullptr) return InStep::no_room;
    known = step.schedules.emplace(kind, memory).first;
  }
  Arena arena(known->second);
  lay_out(schedule, arena);
  return is_new ? InStep::is_new : InStep::is_known;
}

/// No later call may count on arrays whose kernel could not be queued.
template <class Queue>
void queue_for_step(const Context& context, Queue queue) {
  try {
    queue();
  } catch (...) {
    context.step->state().schedules.clear();
    throw;
  }
}

void balance_once(const Problem& p, Schedule& schedule, const Context& context) {
  const bool shares_prefixes{schedule.prefixes};
  const InStep found = move_to_step(
      kind_of(p, schedule, context), schedule, context,
      [&](Schedule& moved, Arena& arena) { lay_out_plan(p, moved, arena, shares_prefixes); });
  if (found == InStep::is_known) return;
  schedule.metadata.is_reused = found == InStep::is_new;
  queue_for_step(context, [&] { balance(p, schedule, context); });
}

/// Returns false unless the step holds the mask and has room for its lists.
bool list_blocks_once(const Problem& p, Schedule& schedule, const Context& context) {
  if (context.step == nullptr || p.block_mask) return false;
  const View<4>& array = sorted_array(p);
  const std::optional<int> hold = context.step->state().hold_of(p, array);
  if (!hold) return false;
  Step::State::Kind kind = kind_of(p, schedule, context);
  kind.insert(kind.end(), {*hold, array.axes(), has_use_for_faint_lists(p)});
  const InStep found = move_to_step(kind, schedule, context, [&](Schedule& moved, Arena& arena) {
    moved.block_lists = lay_out_block_lists(p, moved.tiling, arena);
  });
  if (found == InStep::is_new)
    queue_for_step(context, [&] { write_block_lists(p, schedule, context); });
  // The bound then covers the operands of all layers so far.
  if (found == InStep::is_known && schedule.block_lists.magnitudes != nullptr)
    bound_operands(p, schedule, context);
  return found != InStep::no_room;
}

}  // namespace

bool shares_values(const Problem& p) {
  return p.v.data == p.k.data && p.dv <= p.d && p.v.outer_stride == p.k.outer_stride &&
         p.v.token_stride == p.k.token_stride && p.v.head_stride == p.k.head_stride;
}

/// Keys past a sequence's end, and those that a query does not list, arrive as zeros.
bool loads_hidden_keys(const Problem& p) {
  const bool has_window = p.before != kUnbounded || p.after != kUnbounded;
  return !p.lists_keys() &&
         (has_window || p.key_ranges || p.mask || p.block_mask || p.tree_mask || p.bias);
}

Refusal too_many_rows(const Problem& p) {
  if (p.query_tokens() * p.heads <= kMaxCount) return std::nullopt;
  return fmt::format("it takes at most {} query rows, not {}", kMaxCount,
                     p.query_tokens() * p.heads);
}

void lay_out_even_split(const Problem& p, Schedule& schedule, int members, Arena& arena) {
  members = std::min(members, kMostEvenMembers);
  if (members > 0) schedule.prefixes.most_members = schedule.tiling.slab_queries = members;
  schedule.metadata.allotments =
      arena.take<Allotment>(p.batch + (members > 0 ? SharedPrefixes::most_groups(p) : 0));
  schedule.partials.capacity =
      schedule.even_shares.partial_queries(p, planned_queries(p), members) * p.heads;
}

size_t schedule_bytes(const Problem& p, const TileShape& shape, int splits) {
  Arena arena;
  lay_out(p, shape, splits, true, arena);
  return arena.used();
}

bool find_prefixes_once(const Problem& p, Schedule& schedule, const Context& context) {
  const InStep found =
      move_to_step(kind_of(p, schedule, context), schedule, context,
                   [&](Schedule& moved, Arena& arena) { lay_out_prefixes(p, moved, arena); });
  if (found == InStep::is_new)
    queue_for_step(context, [&] { find_prefixes(p, schedule, context); });
  return found == InStep::is_new;
}

Schedule begin_schedule(const Problem& p, const TileShape& shape, int splits, std::byte* workspace,
                        const Context& context) {
  Arena arena(workspace);
  Schedule schedule = lay_out(p, shape, splits, context.step != nullptr, arena);
  schedule.loads_hidden_keys = loads_hidden_keys(p);
  schedule.fault_flag = fault_flag(p.device);
  const bool lists_alone = shape.skips_blocks && !list_blocks_once(p, schedule, context);
  if (lists_alone) write_block_lists(p, schedule, context);
  if (schedule.even_shares.is_used && context.step != nullptr && can_share_prefixes(p, shape))
    find_prefixes_once(p, schedule, context);
  if (schedule.counter == nullptr || (lists_alone && schedule.jobs > 0)) return schedule;
  if (context.step == nullptr) {
    balance(p, schedule, context);
  } else {
    balance_once(p, schedule, context);
  }
  return schedule;
}

}  // namespace foveal::cuda
