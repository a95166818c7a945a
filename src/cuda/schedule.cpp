#include "cuda/schedule.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "core/fail.hpp"
#include "core/step.hpp"
#include "cuda/runtime.hpp"

namespace foveal::cuda {
namespace {

constexpr int kMaxSplits = 128;
/// Longer chunks cost a prompt less, but leave a long decode too few splits.
constexpr int kLeastChunkKeys = 2048;
constexpr double kLaunchSeconds = 2e-6;
constexpr double kCombineSeconds = 1.5e-6;
constexpr double kSecondsPerSplit = 0.03e-6;
/// Partial results are written to L2 and read back.
constexpr double kPartialRate = 2e12;

/// No more than there are: TMA is slow to fill in rows that are out of bounds.
int queries_per_slab(const Problem& p, const TileShape& shape, int heads) {
  return std::min({shape.slab_rows / heads, shape.most_queries, std::max(p.max_queries, 1)});
}

/// The heads of a group that share a slab: as many as possible without leaving rows idle.
int heads_per_slab(const Problem& p, const TileShape& shape) {
  const auto slabs_with = [&](int heads) {
    return int64_t{p.group() / heads} * ceil_div(p.max_queries, queries_per_slab(p, shape, heads));
  };
  int best = 1;
  for (int heads = 2; heads <= std::min(p.group(), shape.slab_rows); ++heads) {
    // Packed queries may all be single tokens, whatever their capacity.
    const int tolerance = p.q_offsets ? 8 : 50;
    if (p.group() % heads == 0 && slabs_with(heads) <= slabs_with(1) + slabs_with(1) / tolerance &&
        slabs_with(heads) <= slabs_with(best) + slabs_with(best) / tolerance) {
      best = heads;
    }
  }
  return best;
}

int64_t bytes_per_key(const Problem& p) {
  return row_bytes(p.k.dtype, p.d) + (shares_values(p) ? 0 : row_bytes(p.v.dtype, p.dv));
}

/// What the host can guess of a sequence.
Sequence typical_sequence(const Problem& p) {
  const int batch = std::max(p.batch, 1);
  const int queries = p.q_offsets ? ceil_div(p.q.token_count, batch) : p.max_queries;
  const int keys = p.kv_offsets ? ceil_div(p.k.token_count, batch) : p.max_keys;
  Sequence s{.queries = std::max(std::min(queries, p.max_queries), 1), .keys = keys};
  s.q_start = p.has_q_start ? p.q_start : s.keys - s.queries;
  return s;
}

Tiling tiling_of(const Problem& p, const TileShape& shape) {
  const int heads = heads_per_slab(p, shape);
  const int64_t head_bytes = std::max<int64_t>(typical_sequence(p).keys * bytes_per_key(p), 1);
  // A line may be held by both halves of L2, and queries and outputs pass through it too.
  const int64_t resident_bytes = gpu(p.device).l2_bytes / 3;
  return {.slab_rows = Divisor(shape.slab_rows),
          .slabs = shape.slabs,
          .slab_heads = Divisor(heads),
          .slab_queries = queries_per_slab(p, shape, heads),
          .slabs_per_group = Divisor(p.group() / heads),
          .block_keys = Divisor(shape.block_keys),
          .key_alignment = Divisor(p.batch_invariant ? shape.block_keys : shape.key_alignment),
          .chunk_keys = Divisor(round_up(kLeastChunkKeys, shape.block_keys)),
          .section_heads =
              Divisor(static_cast<int>(clamp<int64_t>(resident_bytes / head_bytes, 1, 1024))),
          .kv_heads = Divisor(p.kv_heads)};
}

/// Whether the device decides on splits and order, from lengths that only it may know.
bool needs_agenda(const Problem& p, const TileShape& shape) {
  return !shape.has_equal_tiles && (p.is_ragged() || p.batch_invariant);
}

/// The tiles of a problem before its keys are split.
struct Census {
  int64_t tiles = 0;
  int most_blocks = 1;
  double mean_blocks = 0;
  /// The first sequences, which fill rounds of the workers without being split, and their tiles.
  int whole_sequences = 0;
  int64_t whole_tiles = 0;

  Census(const Problem& p, const TileShape& shape) {
    constexpr int kSamples = 8;
    const Tiling tiling = tiling_of(p, shape);
    const Sequence s = typical_sequence(p);
    const int row_tiles = tiling.row_tiles(s.queries);
    tiles = std::max<int64_t>(int64_t{row_tiles} * p.kv_heads * p.batch, 1);
    const auto blocks_of = [&](int row_tile) {
      return tiling.blocks(tiling.window(p, s, row_tile));
    };
    most_blocks = std::max(blocks_of(0), blocks_of(row_tiles - 1));
    const int samples = std::min(row_tiles, kSamples);
    for (int n = 0; n < samples; ++n) {
      const int blocks = blocks_of(static_cast<int>((n + 0.5) * row_tiles / samples));
      most_blocks = std::max(most_blocks, blocks);
      mean_blocks += static_cast<double>(blocks) / samples;
    }

    const int64_t each = int64_t{row_tiles} * p.kv_heads;
    if (needs_agenda(p, shape) || !is_even() || 2 * each > shape.workers) return;
    whole_sequences = static_cast<int>((tiles - 1) / shape.workers * shape.workers / each);
    whole_tiles = whole_sequences * each;
  }

  [[nodiscard]] bool is_even() const { return mean_blocks > 0.9 * most_blocks; }
  [[nodiscard]] int64_t jobs(int splits) const {
    return whole_tiles + (tiles - whole_tiles) * splits;
  }
};

double seconds_with(const Problem& p, const TileShape& shape, const Census& census, int splits) {
  const double rounds = static_cast<double>(census.jobs(splits)) / shape.workers;
  const double whole_rounds = std::ceil(static_cast<double>(census.whole_tiles) / shape.workers);
  const double longest = ceil_div(census.most_blocks, splits) * shape.block_seconds;
  const double mean = std::max(census.mean_blocks / splits, 1.0) * shape.block_seconds;
  const double unsplit = whole_rounds * (census.most_blocks * shape.block_seconds - longest);
  const double working = census.is_even() && (shape.has_equal_tiles || !p.is_ragged())
                             ? std::ceil(rounds) * (longest + shape.tile_seconds) + unsplit
                             : std::max(rounds * (mean + shape.tile_seconds), longest);

  const Sequence s = typical_sequence(p);
  const KeyRange read{window_of(p, s, 0).lo, window_of(p, s, s.queries - 1).hi};
  const double rows = static_cast<double>(p.query_tokens()) * p.heads;
  const double bytes = static_cast<double>(read.size() * bytes_per_key(p)) * p.kv_heads * p.batch +
                       rows * (p.d + p.dv) * stride_bytes(p.q.dtype);
  // The sum of fourth powers is the larger of the two, and still prefers slack in the smaller.
  const double streaming = bytes / (gpu(p.device).memory_rate * shape.memory_share);
  const double bound = std::sqrt(std::hypot(working * working, streaming * streaming));
  const double split_rows = rows - rows * census.whole_sequences / std::max(p.batch, 1);
  const double combining =
      kCombineSeconds +
      splits * (kSecondsPerSplit + 2 * split_rows * p.dv * sizeof(float) / kPartialRate);
  return kLaunchSeconds + bound + (splits > 1 ? combining : 0);
}

/// Hands out aligned pieces of the workspace. With a null one it only counts.
class Carver {
 public:
  explicit Carver(std::byte* workspace) : workspace_(workspace) {}

  template <class T>
  T* take(int64_t count) {
    std::byte* piece = workspace_ == nullptr ? nullptr : workspace_ + used_;
    used_ += round_up(count * sizeof(T), kWorkspaceAlignment);
    return reinterpret_cast<T*>(piece);
  }
  [[nodiscard]] size_t used() const { return used_; }

 private:
  std::byte* workspace_;
  size_t used_ = 0;
};

/// The part of a schedule that `balance` writes.
void lay_out_plan(const Problem& p, Schedule& schedule, Carver& carver) {
  schedule.counter = carver.take<uint32_t>(1);
  if (schedule.jobs > 0) return;
  schedule.agenda = {carver.take<Agenda::Totals>(1), carver.take<Agenda::Entry>(p.batch),
                     carver.take<Split>(p.batch)};
}

Schedule lay_out(const Problem& p, const TileShape& shape, int splits, Carver& carver) {
  Schedule schedule{.tiling = tiling_of(p, shape),
                    .workers = shape.workers,
                    .streaming_jobs = shape.streaming_jobs,
                    .splits = splits};
  const int64_t rows = p.query_tokens() * p.heads;
  const int64_t resident_rows = int64_t{shape.workers} * schedule.tiling.tile_rows();
  Partials& partials = schedule.partials;
  partials.capacity = splits > 1 ? rows * splits : 0;

  if (needs_agenda(p, shape)) {
    lay_out_plan(p, schedule, carver);
    const int most_blocks = ceil_div(p.max_keys, shape.block_keys);
    if (splits == 0) partials.capacity = std::min(rows * most_blocks, 2 * resident_rows);
  } else {
    const Census census(p, shape);
    schedule.jobs = static_cast<int>(census.jobs(splits));
    if (splits > 1) schedule.whole_sequences = census.whole_sequences;
    partials.capacity -= int64_t{schedule.whole_sequences} * p.max_queries * p.heads * splits;
    schedule.row_tiles = schedule.tiling.row_tiles(p.max_queries);
    schedule.workers = std::min(schedule.workers, schedule.jobs);
    const bool is_even = census.is_even() && !p.key_ranges;
    if (is_even) schedule.tiling.section_heads = Divisor(1);
    if (!is_even && schedule.jobs > schedule.workers) lay_out_plan(p, schedule, carver);
  }

  const int64_t partial_rows =
      partials.capacity + (p.batch_invariant ? resident_rows * shape.channel_parts : 0);
  partials.stride = round_up(p.dv, 8);
  partials.weights = carver.take<float>(partial_rows * 2);
  partials.outputs = carver.take<float>(partial_rows * partials.stride);
  return schedule;
}

Step::State::Kind kind_of(const Problem& p, const Schedule& schedule, const Context& context) {
  const auto address = [](const void* pointer) { return reinterpret_cast<int64_t>(pointer); };
  const Tiling& tiling = schedule.tiling;
  // A graph has to make its own schedule, since it is replayed with other lengths.
  Step::State::Kind kind{p.device.index, address(context.stream), capture_id(context)};
  kind.insert(kind.end(), {p.batch, p.heads, p.kv_heads, p.max_queries, p.max_keys, p.q.token_count,
                           p.k.token_count});
  kind.insert(kind.end(), {p.before, p.after, p.has_q_start, p.q_start, p.batch_invariant});
  kind.insert(kind.end(), {tiling.slabs, tiling.slab_queries, tiling.slab_heads.value(),
                           tiling.block_keys.value(), tiling.key_alignment.value()});
  kind.insert(kind.end(), {schedule.workers, schedule.streaming_jobs, schedule.splits,
                           schedule.partials.capacity});
  for (const View<1>& array : {p.q_offsets, p.kv_offsets, p.kv_lengths, p.q_starts}) {
    kind.insert(kind.end(), {address(array.data), array.strides[0]});
  }
  return kind;
}

/// Moves the plan into the step's memory, and makes it unless an earlier call has.
void balance_once(const Problem& p, Schedule& schedule, Step::State& step, const Context& context) {
  const Step::State::Kind kind = kind_of(p, schedule, context);
  if (const auto known = step.schedules.find(kind); known != step.schedules.end()) {
    Carver carver(known->second);
    return lay_out_plan(p, schedule, carver);
  }
  Schedule sized = schedule;
  Carver measure(nullptr);
  lay_out_plan(p, sized, measure);
  std::byte* memory = step.take(measure.used());
  if (memory == nullptr) return balance(p, schedule, context);
  Carver carver(memory);
  lay_out_plan(p, schedule, carver);
  balance(p, schedule, context);
  step.schedules.emplace(kind, memory);
}

}  // namespace

Divisor::Divisor(int value)
    : value_(value), shift_(31 + static_cast<int>(std::bit_width(value - 1U))) {
  multiplier_ = static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << shift_, value));
}

bool shares_values(const Problem& p) {
  return p.v.data == p.k.data && p.dv <= p.d && p.v.outer_stride == p.k.outer_stride &&
         p.v.token_stride == p.k.token_stride && p.v.head_stride == p.k.head_stride;
}

Refusal too_many_rows(const Problem& p) {
  if (p.query_tokens() * p.heads <= kMaxCount) return std::nullopt;
  return fmt::format("it takes at most {} query rows, not {}", kMaxCount,
                     p.query_tokens() * p.heads);
}

Estimate estimate(const Problem& p, const TileShape& shape) {
  const Census census(p, shape);
  Estimate best{seconds_with(p, shape, census, 1), 1};
  if (p.batch_invariant && shape.has_equal_tiles) {
    // Keys can only be split at every chunk.
    const int chunks = tiling_of(p, shape).chunks({0, p.max_keys}).size();
    const double seconds = seconds_with(p, shape, census, chunks);
    return chunks <= kMaxSplits && seconds < best.seconds ? Estimate{seconds, chunks} : best;
  }
  // The most splits that fit in so many rounds of the workers.
  const auto split_tiles = static_cast<double>(census.tiles - census.whole_tiles);
  for (const double rounds : {0.125, 0.25, 0.5, 1.0, 2.0, 3.0, 4.0}) {
    const int most = clamp(static_cast<int>(rounds * shape.workers / split_tiles), 1,
                           std::min(census.most_blocks, kMaxSplits));
    const int splits = ceil_div(census.most_blocks, ceil_div(census.most_blocks, most));
    if (splits == best.splits) continue;
    const double seconds = seconds_with(p, shape, census, splits);
    if (seconds < best.seconds) best = {seconds, splits};
  }
  if (needs_agenda(p, shape)) best.splits = 0;
  return best;
}

std::vector<int> split_choices(const Problem& p, const TileShape& shape) {
  std::vector<int> choices{estimate(p, shape).splits};
  const Census census(p, shape);
  for (const int splits : {1, 2, 8}) {
    const bool is_possible = !p.batch_invariant || splits == 1;
    const bool is_useful = splits == 1 || census.jobs(splits) <= int64_t{16} * shape.workers;
    if (splits != choices.front() && is_possible && is_useful) choices.push_back(splits);
  }
  return choices;
}

size_t schedule_bytes(const Problem& p, const TileShape& shape, int splits) {
  Carver carver(nullptr);
  lay_out(p, shape, splits, carver);
  return carver.used();
}

Schedule begin_schedule(const Problem& p, const TileShape& shape, int splits, std::byte* workspace,
                        const Context& context) {
  Carver carver(workspace);
  Schedule schedule = lay_out(p, shape, splits, carver);
  if (schedule.counter == nullptr) return schedule;
  if (context.step == nullptr) {
    balance(p, schedule, context);
  } else {
    balance_once(p, schedule, context.step->state(), context);
  }
  return schedule;
}

}  // namespace foveal::cuda
