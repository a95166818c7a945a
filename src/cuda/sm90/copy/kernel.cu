#include "cuda/sm90/copy/kernel.hpp"

#include "cuda/runtime/faults.hpp"
#include "cuda/runtime/runtime.hpp"
#include "cuda/schedule/faults.cuh"
#include "cuda/schedule/tile_stats.hpp"
#include "cuda/sm90/fp8.cuh"

namespace foveal::cuda::sm90 {
namespace {

constexpr int kThreads = 256;
/// A piece is 8 channels, and a thread has this many in flight.
constexpr int kPieceChannels = 8;
constexpr int kBurst = 4;
/// A block of the attention may start at a multiple of up to this many keys before its window.
constexpr int kKeyAlignment = 128;

struct Copy {
  Rows from;
  std::byte* to;
  Divisor row_pieces;
  bool applies_scales;
};

struct Arguments {
  Problem problem;
  /// The keys, and the values unless they are a view of them.
  Copy copies[2];
  Divisor copy_count;
  Divisor blocks_each;
  Divisor heads;
  Divisor page_size;
  FaultCode* fault_flag;
};

/// A piece as it lies in the cache. One that does not exist is zeros.
struct Piece {
  uint4 bits{};
  bool is_coded = false;
  float scale = 1;

  template <class T>
  FOVEAL_DEVICE uint4 widened() const {
    if (!is_coded) return bits;
    const uint2 low = widen_scaled<T>(bits.x, scale);
    const uint2 high = widen_scaled<T>(bits.y, scale);
    return {low.x, low.y, high.x, high.y};
  }
};

FOVEAL_DEVICE Piece read_piece(const Copy& copy, Slot slot, int head, int channel) {
  const Rows& rows = copy.from;
  const std::byte* row = rows.row(slot, head);
  const bool is_rotary = rows.dtype == DType::fp8_ds_mla && channel >= kLatentChannels;
  if (is_rotary || !is_quantized(rows.dtype)) {
    row += is_rotary ? ds_mla_offset(channel) : 2 * channel;
    return {__ldcs(reinterpret_cast<const uint4*>(row))};
  }
  const uint2 codes = __ldcs(reinterpret_cast<const uint2*>(row + channel));
  Piece piece{{codes.x, codes.y}, true};
  if (copy.applies_scales) {
    piece.scale = load<float>(
        rows.scales.at(slot.outer, slot.token, head, channel / rows.channels_per_scale));
  }
  return piece;
}

/// Each run of `blocks_each` blocks copies one sequence's keys, or its values.
template <class T>
__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ Arguments args) {
  const Problem& p = args.problem;
  const int run = args.blocks_each.quotient(static_cast<int>(blockIdx.x));
  const Copy& copy = args.copies[args.copy_count.remainder(run)];
  await_previous_kernel();
  const Sequence s = sequence_of(p, args.copy_count.quotient(run));
  if (s.queries == 0) return;
  const int first_key = window_of(p, s, 0).lo;
  const int token_pieces = p.kv_heads * copy.row_pieces.value();
  const int end = s.keys * token_pieces;
  uint4* const to = reinterpret_cast<uint4*>(copy.to) + s.index * p.max_keys * token_pieces;

  for (int first = first_key / kKeyAlignment * kKeyAlignment * token_pieces +
                   args.blocks_each.remainder(static_cast<int>(blockIdx.x)) * kBurst * kThreads +
                   static_cast<int>(threadIdx.x);
       first < end; first += args.blocks_each.value() * kBurst * kThreads) {
    Slot slots[kBurst];
    FOVEAL_UNROLL
    for (int n = 0; n < kBurst; ++n) {
      const int key = args.heads.quotient(copy.row_pieces.quotient(first + n * kThreads));
      slots[n] = {s.index, args.page_size.remainder(key)};
      if (key < first_key || key >= s.keys) {
        slots[n].token = -1;
      } else if (p.page_table) {
        slots[n].outer = p.page_table.integer(s.index, args.page_size.quotient(key));
      }
    }
    Piece pieces[kBurst];
    FOVEAL_UNROLL
    for (int n = 0; n < kBurst; ++n) {
      if (slots[n].token < 0) continue;
      const int at = first + n * kThreads;
      if (slots[n].outer < 0 || slots[n].outer >= p.k.outer_count) [[unlikely]] {
        report({FaultKind::page_table, s.index}, args.fault_flag);
        continue;
      }
      pieces[n] = read_piece(copy, slots[n], args.heads.remainder(copy.row_pieces.quotient(at)),
                             copy.row_pieces.remainder(at) * kPieceChannels);
    }
    FOVEAL_UNROLL
    for (int n = 0; n < kBurst; ++n) {
      if (first + n * kThreads < end) to[first + n * kThreads] = pieces[n].widened<T>();
    }
  }
}

Copy copy_of(const Rows& from, const Rows& to, int channels) {
  return {from, to.data, Divisor(channels / kPieceChannels), from.scales && !to.scales};
}

}  // namespace

void copy_cache(const Problem& p, const Problem& dense, const Context& context) {
  constexpr int kMostBlocksPerMultiprocessor = 32;
  const int copies = shares_values(dense) ? 1 : 2;
  const int keys = Tiling::window(p, typical_sequence(p)).size() + kKeyAlignment;
  const int most = kMostBlocksPerMultiprocessor * gpu(p.device).multiprocessors;
  const int blocks_each =
      clamp(ceil_div(keys * p.kv_heads * (p.d / kPieceChannels), kBurst * kThreads), 1,
            ceil_div(most, p.batch * copies));
  launch(p.q.dtype == DType::f16 ? copy_kernel<Half> : copy_kernel<BFloat>,
         {.problem = p,
          .copies = {copy_of(p.k, dense.k, p.d), copy_of(p.v, dense.v, p.dv)},
          .copy_count = Divisor(copies),
          .blocks_each = Divisor(blocks_each),
          .heads = Divisor(p.kv_heads),
          .page_size = Divisor(p.k.token_count),
          .fault_flag = fault_flag(p.device)},
         {p.batch * copies * blocks_each, kThreads}, p.device, context);
}

}  // namespace foveal::cuda::sm90
