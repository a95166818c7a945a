// Appending. One kernel serves every format and layout. The other serves aligned 16-bit rows that
// keep their dtype, and is what a decoding step waits for: a thread loads its channels and its
// position, then its angles and its page, and stores.
#include "cuda/ops/operations.hpp"
#include "cuda/ops/overlap_search.cuh"
#include "cuda/ops/staged_row.cuh"
#include "cuda/runtime/faults.hpp"
#include "cuda/schedule/faults.cuh"

namespace foveal::cuda {
namespace {

enum class Operand { key, value, query };

struct AppendArguments : AppendProblem {
  FaultCode* fault_flag;
  OverlapGrid search;
  /// For `direct_append_kernel`, the first block of each job. Those before them check and count.
  struct {
    int search;
    int keys;
    int values;
    int queries;
  } first_block;
};

/// Looks for faults in the index arrays and writes the new lengths, as warp `warp` of `warps`.
FOVEAL_DEVICE void check_and_count(const AppendArguments& p, int warp, int warps) {
  search_sequences(p.batch, warp, warps, p.fault_flag, [&](int index, Searcher searcher) {
    if (p.new_lengths && searcher.index == 0) write_new_length(p, index);
    return find_append_fault(p, index, searcher);
  });
  for (int index = warp * kWarpSize + lane_index(); index < p.listed_tokens();
       index += warps * kWarpSize) {
    report(find_token_fault(p, index), p.fault_flag);
  }
}

FOVEAL_DEVICE void search_for_overlaps(const AppendArguments& p, int block, std::byte* memory) {
  const OverlapSearch search{p.search, block, memory, p.fault_flag};
  if (!p.slots) return search.find_shared_slot(p);
  search.find_repeated_target(FaultKind::append_repeated_slot, p.listed_tokens(),
                              [&](int token) { return given_slot(p, token); });
}

FOVEAL_DEVICE void append_row(const AppendArguments& p, Operand operand, Slot source, int head) {
  const bool is_query = operand == Operand::query;
  const bool is_value = operand == Operand::value;
  const Transfer& rows = is_query ? p.q : is_value ? p.v : p.k;
  const Destination to = is_query ? Destination{true, source} : destination_of(p, source);
  if (!to.exists || rows.channels == 0) return;
  const int angles = is_value ? 0 : rotary_row(p, is_query ? p.q_positions : p.positions, source);
  const auto read = [&](int c) { return rows.from.number(source, head, c); };
  const float* x = stage_row(rows.channels, [&](int c) {
    return is_value ? read(c) : rotated(p.rotation, angles, c, read);
  });
  write_row(rows, to.slot, head, x);
  const FaultKind outside = is_value ? FaultKind::append_value_range : FaultKind::append_key_range;
  report(find_value_fault(rows, p.heads, source, to.slot, head, x, outside), p.fault_flag);
}

/// The rows that have the most tokens.
FOVEAL_SHARED const Rows& all_tokens(const AppendProblem& p) {
  return p.q.from.token_count > p.k.from.token_count ? p.q.from : p.k.from;
}

/// Each token has a row for each head of its key, then of its value and then of its query.
__global__ void __launch_bounds__(kRowThreads)
    append_kernel(const __grid_constant__ AppendArguments p) {
  await_previous_kernel();
  // The last blocks search, and the warps just before them check: in a small call they have no row.
  const int first_searcher = static_cast<int>(gridDim.x) - p.search.blocks;
  if (const int block = static_cast<int>(blockIdx.x) - first_searcher; block >= 0) {
    static_assert(OverlapGrid::kLargestChunk * OverlapGrid::kBytesPerWrite <=
                  kRowWarps * kMaxHeadSize * sizeof(float));
    search_for_overlaps(p, block, reinterpret_cast<std::byte*>(staged_rows()));
    __syncthreads();
  } else {
    const int warps = first_searcher * kRowWarps;
    check_and_count(p, warps - 1 - row_warp(), warps);
  }
  for_each_row(all_tokens(p), 2 * p.heads + p.q_heads, [&](Slot source, int index) {
    const int operand = index < p.heads ? 0 : index < 2 * p.heads ? 1 : 2;
    if (source.token >= (operand == 2 ? p.q.from.token_count : p.k.from.token_count)) return;
    append_row(p, static_cast<Operand>(operand), source, index - operand * p.heads);
  });
}

/// A thread has two runs of channels, and so one run of pairs.
constexpr int kRun = 8;
constexpr int kRunBytes = 16;

/// Volatile, or the compiler would delay it until the loads that decide on its use are back.
FOVEAL_DEVICE uint4 load_now(const std::byte* from) {
  uint4 x;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(__cvta_generic_to_global(from))
               : "memory");
  return x;
}

/// `kRun` numbers as they are stored.
template <DType T>
struct Run {
  uint4 bits[T == DType::f32 ? 2 : 1];

  FOVEAL_DEVICE void read(const std::byte* from) {
    bits[0] = load_now(from);
    if constexpr (T == DType::f32) bits[1] = load_now(from + kRunBytes);
  }
  [[nodiscard]] FOVEAL_DEVICE float operator[](int i) const {
    const uint4& four = bits[T == DType::f32 ? i / 4 : 0];
    const uint32_t words[] = {four.x, four.y, four.z, four.w};
    if constexpr (T == DType::f32) return __uint_as_float(words[i % 4]);
    const auto number = static_cast<uint16_t>(words[i / 2] >> i % 2 * 16);
    return T == DType::f16 ? from_f16(number) : from_bf16(number);
  }
};

template <DType T>
FOVEAL_DEVICE Run<T> rounded_run(const float* x) {
  const auto word = [&](int i) -> uint32_t {
    if constexpr (T == DType::f16) return to_f16(x[i]) | uint32_t{to_f16(x[i + 1])} << 16;
    return to_bf16(x[i]) | uint32_t{to_bf16(x[i + 1])} << 16;
  };
  return {{{word(0), word(2), word(4), word(6)}}};
}

/// Turns a thread's runs, and returns what `findings_of` says of the results.
template <DType T, DType Table>
FOVEAL_DEVICE uint32_t turn_runs(Run<T> (&runs)[2], const Run<Table>& cos, const Run<Table>& sin,
                                 bool interleaved, MagnitudeRange range) {
  float x[2 * kRun];
  FOVEAL_UNROLL
  for (int i = 0; i < 2 * kRun; ++i) x[i] = runs[i / kRun][i % kRun];
  if (interleaved) {
    FOVEAL_UNROLL
    for (int i = 0; i < kRun; ++i) unrotate(x[2 * i], x[2 * i + 1], cos[i], -sin[i]);
  } else {
    FOVEAL_UNROLL
    for (int i = 0; i < kRun; ++i) unrotate(x[i], x[i + kRun], cos[i], -sin[i]);
  }
  runs[0] = rounded_run<T>(x);
  runs[1] = rounded_run<T>(x + kRun);
  uint32_t findings = 0;
  FOVEAL_UNROLL
  for (int i = 0; i < 2 * kRun; ++i) findings |= findings_of(x[i], range);
  return findings;
}

/// `block` counts from the operand's first.
template <DType T, DType Table, Operand Kind>
FOVEAL_DEVICE void append_runs(const AppendArguments& p, const Transfer& rows, int heads,
                               int block) {
  const Rotation& r = p.rotation;
  const unsigned thread = block * kRowThreads + threadIdx.x;
  const unsigned threads_for_row = rows.channels / (2 * kRun);
  const unsigned row = thread / threads_for_row;
  const auto part = static_cast<int>(thread % threads_for_row);
  const auto head = static_cast<int>(row % heads);
  const Slot source = slot_numbered(rows.from, static_cast<int>(row / heads));
  const bool is_turned = Kind != Operand::value && part * kRun < r.pairs;
  const bool is_split = is_turned && !r.interleaved;
  const int first = (is_split ? part : 2 * part) * kRunBytes;
  const int second = first + (is_split ? r.pairs / kRun : 1) * kRunBytes;
  const std::byte* from = rows.from.row(source, head);

  await_previous_kernel();
  if (source.outer >= rows.from.outer_count) return;
  Run<T> runs[2];
  runs[0].read(from + first);
  runs[1].read(from + second);
  Run<Table> cos{};
  Run<Table> sin{};
  if (is_turned) {
    const int angles = rotary_row(p, Kind == Operand::query ? p.q_positions : p.positions, source);
    cos.read(r.cos.at(angles, part * kRun));
    sin.read(r.sin.at(angles, part * kRun));
  }
  const Destination to =
      Kind == Operand::query ? Destination{true, source} : destination_of(p, source);
  if (!to.exists) return;
  if (is_turned) {
    const uint32_t findings = turn_runs(runs, cos, sin, r.interleaved, rows.range);
    // Only an f16 key can overflow here, and none can underflow.
    if (T == DType::f16 && Kind == Operand::key && (findings & kOverflows) != 0) {
      report({FaultKind::append_key_range, number_of(rows.from, source)}, p.fault_flag);
    }
  }
  std::byte* into = rows.to.row(to.slot, head);
  store(into + first, runs[0].bits[0]);
  store(into + second, runs[1].bits[0]);
}

/// Each block has one job, so that all of them run side by side.
template <DType T, DType Table>
__global__ void __launch_bounds__(kRowThreads)
    direct_append_kernel(const __grid_constant__ AppendArguments p) {
  const auto block = static_cast<int>(blockIdx.x);
  if (block >= p.first_block.queries) {
    append_runs<T, Table, Operand::query>(p, p.q, p.q_heads, block - p.first_block.queries);
  } else if (block >= p.first_block.values) {
    append_runs<T, Table, Operand::value>(p, p.v, p.heads, block - p.first_block.values);
  } else if (block >= p.first_block.keys) {
    append_runs<T, Table, Operand::key>(p, p.k, p.heads, block - p.first_block.keys);
  } else if (block >= p.first_block.search) {
    await_previous_kernel();
    search_for_overlaps(p, block - p.first_block.search, table_memory());
  } else {
    await_previous_kernel();
    check_and_count(p, row_warp(), p.first_block.search * kRowWarps);
  }
}

bool is_aligned(const std::byte* data, int64_t strides) {
  return (reinterpret_cast<std::uintptr_t>(data) | strides) % kRunBytes == 0;
}

int64_t direct_threads(const Transfer& rows, int heads) {
  return row_count(rows.from, heads) * (rows.channels / (2 * kRun));
}

bool suits_direct_kernel(const AppendProblem& p) {
  const DType dtype = p.k.from.dtype;
  const auto has_runs = [&](const Rows& x) {
    return x.dtype == dtype && x.has_adjacent_channels() &&
           is_aligned(x.data, x.outer_stride | x.token_stride | x.head_stride);
  };
  const auto suits = [&](const Transfer& rows, int heads) {
    return rows.channels == 0 || (rows.channels % (2 * kRun) == 0 && has_runs(rows.from) &&
                                  has_runs(rows.to) && direct_threads(rows, heads) <= kMaxCount);
  };
  const Rotation& r = p.rotation;
  const auto has_angle_runs = [&](const View<2>& table) {
    return table.dtype == r.cos.dtype && (table.dtype == dtype || table.dtype == DType::f32) &&
           table.strides[1] == stride_bytes(table.dtype) &&
           is_aligned(table.data, table.strides[0]);
  };
  return dtype != DType::f32 && suits(p.k, p.heads) && suits(p.v, p.heads) &&
         suits(p.q, p.q_heads) &&
         (r.pairs == 0 || (r.pairs % kRun == 0 && has_angle_runs(r.cos) && has_angle_runs(r.sin)));
}

template <DType T>
auto direct_kernel_for(DType table) {
  return table == T ? direct_append_kernel<T, T> : direct_append_kernel<T, DType::f32>;
}

}  // namespace

void append(const AppendProblem& p, const Context& context) {
  const DeviceScope scope(p.device);
  AppendArguments arguments{p, fault_flag(p.device), overlap_grid(p), {}};
  const int checked = std::max(p.batch, ceil_div(p.listed_tokens(), kWarpSize));
  if (!suits_direct_kernel(p)) {
    const int64_t rows = row_count(all_tokens(p), 2 * p.heads + p.q_heads);
    Grid grid = grid_for_rows(rows + checked, p.device);
    grid.blocks += arguments.search.blocks;
    return launch(append_kernel, arguments, grid, p.device, context);
  }
  const auto blocks_for = [](const Transfer& rows, int heads) {
    return static_cast<int>(ceil_div<int64_t>(direct_threads(rows, heads), kRowThreads));
  };
  auto& first = arguments.first_block;
  // A long sequence's pages are searched by many warps.
  first.search = grid_for_rows(checked + slot_count(p.k.from) / 256, p.device).blocks;
  first.keys = first.search + arguments.search.blocks;
  first.values = first.keys + blocks_for(p.k, p.heads);
  first.queries = first.values + blocks_for(p.v, p.heads);
  const Grid grid{first.queries + blocks_for(p.q, p.q_heads), kRowThreads,
                  arguments.search.table_bytes()};
  const DType table = p.rotation.cos.dtype;
  launch(p.k.from.dtype == DType::f16 ? direct_kernel_for<DType::f16>(table)
                                      : direct_kernel_for<DType::bf16>(table),
         arguments, grid, p.device, context);
}

}  // namespace foveal::cuda
