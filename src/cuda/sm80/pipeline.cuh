// A worker's shared memory, and the copies that keep it filled. Keys and values take turns: while
// one is multiplied, the place that the other has just left is refilled:
//
//     tensor cores   | QK(j)      | softmax, PV(j) | QK(j+1)      |
//     cp.async       | load V(j)  | load K(j+1)    | load V(j+1)  |
#pragma once

#include "cuda/schedule/key_blocks.cuh"
#include "cuda/schedule/tiles.cuh"
#include "cuda/sm80/loader.cuh"
#include "cuda/sm80/operands.cuh"

namespace foveal::cuda::sm80 {

template <class C>
class Pipeline {
 public:
  static_assert(sizeof(Tile) <= kHeaderBytes);

  /// `warp` counts within the worker.
  FOVEAL_DEVICE Pipeline(const Arguments& args, std::byte* memory, int warp)
      : args_(args), p_(args.problem), memory_(memory), warp_(warp) {
    // No copy writes the channels that pad a head to whole groups.
#pragma unroll 1
    for (int at = (warp * kWarpSize + lane_index()) * 16; at < args.worker_bytes;
         at += warps() * kWarpSize * 16) {
      store(memory + at, uint4{});
    }
  }

  FOVEAL_DEVICE Tile& tile() const { return *reinterpret_cast<Tile*>(memory_); }
  FOVEAL_DEVICE int first_row() const { return warp_ * C::kWarpRows; }

  FOVEAL_DEVICE void sync() const {
    if (warps() == 1) {
      __syncwarp();
    } else {
      __syncthreads();
    }
  }

  /// Asks for the tile's queries and for as many blocks as there is room for.
  FOVEAL_DEVICE void start() {
    fetch_queries();
    if constexpr (C::kWarps > 1) find_whole_blocks();
#pragma unroll 1
    for (int turn = 0; turn < 2 * C::kStages; ++turn) {
      fetch(turn % 2 != 0, turn / 2, turn / 2);
    }
    stage_ = C::kStages - 1;
  }

  /// Only for changing the queries: they are also there once the first keys are.
  FOVEAL_DEVICE Run await_queries() const {
    await_oldest();
    __syncwarp();
    return own_queries();
  }

  FOVEAL_DEVICE Matrix queries() const {
    const Run run = own_queries();
    return {run.first, run.pitch};
  }

  FOVEAL_DEVICE Matrix await_keys(int block) {
    const int vacated = stage_;
    stage_ = C::kStages == 1 || stage_ == C::kStages - 1 ? 0 : stage_ + 1;
    await(args_.k);
    if (block > 0) fetch(kValues, block - 1 + C::kStages, vacated);
    return {block_of(args_.k, stage_), pitch_of(args_.k)};
  }

  FOVEAL_DEVICE const std::byte* await_values(int block) {
    await(args_.v);
    fetch(kKeys, block + C::kStages, stage_);
    return block_of(args_.v, stage_);
  }

 private:
  static constexpr bool kKeys = false;
  static constexpr bool kValues = true;
  static constexpr int kOperandBytes = C::kDv * sizeof(typename C::T);
  static constexpr int kOperandPitch = operand_pitch(C::kDv, sizeof(typename C::T));

  FOVEAL_DEVICE int warps() const { return C::kIsFixed ? C::kWarps : args_.worker_warps; }
  FOVEAL_DEVICE int pitch_of(const Source& source) const {
    if (!C::kIsFixed) return source.pitch;
    return C::kFormat == Format::operand ? kOperandPitch : quantized_pitch(C::kDv);
  }
  FOVEAL_DEVICE std::byte* block_of(const Source& source, int stage) const {
    return memory_ + source.offset + (C::kStages == 1 ? 0 : stage * C::kKeys * pitch_of(source));
  }

  FOVEAL_DEVICE Run own_queries() const {
    constexpr int kFixedPitch = kOperandPitch + (C::kKeepsSplitQueries ? kOperandBytes : 0);
    const int pitch = C::kIsFixed ? kFixedPitch : args_.q.pitch;
    return {memory_ + kHeaderBytes + first_row() * pitch, pitch, C::kWarpRows};
  }
  /// A worker has 1, 2 or 4 warps.
  FOVEAL_DEVICE int keys_per_warp() const { return C::kKeys >> (warps() >> 1); }
  FOVEAL_DEVICE Run own_keys(const Source& source, int stage) const {
    const int pitch = pitch_of(source);
    return {block_of(source, stage) + warp_ * keys_per_warp() * pitch, pitch, keys_per_warp()};
  }

  FOVEAL_DEVICE void await_oldest() const { await_copies<2 * C::kStages - 2>(); }

  FOVEAL_DEVICE void await(const Source& source) const {
    await_oldest();
    if (C::kIsSplit && C::format(source) != Format::operand) {
      __syncwarp();
      widen_rows(own_keys(source, stage_), source.format, source.channels, source.scales_offset);
    }
    sync();
  }

  FOVEAL_DEVICE void fetch_queries() const {
    const Row row =
        row_of(args_.schedule.tiling, tile(), first_row() + lane_index() % C::kWarpRows);
    const Place own{query_slot(p_, tile().sequence, row.query), row.head, row.exists};
    if constexpr (C::kIsFixed) {
      copy_fixed_rows<16, kOperandBytes, C::kWarpRows>(
          own_queries(), address_of(p_.q, args_.q, own), args_.q.pieces);
    } else {
      fetch_rows<C::kIsSplit>(own_queries(), p_.q, args_.q, own);
    }
  }

  /// How many blocks lie between the tile's first and its `block`th, hidden ones included.
  FOVEAL_DEVICE int position_of(int block) const {
    if (!C::Blocks::kCanSkip || !args_.schedule.block_lists) return block;
    if (block >= uniform(tile().blocks)) return -1;
    return uniform(C::Blocks::first_key_of(args_.schedule, tile(), block) - tile().first_key) /
           C::kKeys;
  }

  /// Commits also when there is no such block, so that `await` can count.
  FOVEAL_DEVICE void fetch(bool is_values, int block, int stage) const {
    const Rows& rows = is_values ? p_.v : p_.k;
    const Source& source = is_values ? args_.v : args_.k;
    const int position = position_of(block);
    if (C::kWarps > 1 && whole_blocks_.contains(position)) [[likely]] {
      const std::byte* first = is_values ? first_value_ : first_key_;
      if constexpr (C::kWarps > 1) fetch_whole_block(first, rows, source, position, stage);
    } else if (block < uniform(tile().blocks)) {
      const int key =
          tile().first_key + position * C::kKeys + warp_ * keys_per_warp() + lane_index();
      const bool exists = tile().keys.contains(key) && lane_index() < keys_per_warp();
      const Place own{exists ? slot_of(key) : Slot{}, tile().kv_head, exists};
      const Run run = own_keys(source, stage);
      if constexpr (C::kIsFixed) {
        copy_fixed_rows<C::kUnit, C::kRowBytes, C::kKeys / C::kWarps>(
            run, address_of(rows, source, own), source.pieces);
      } else {
        fetch_rows<C::kIsSplit>(run, rows, source, own);
      }
      if (C::format(source) == Format::scaled_fp8) fetch_scales(run, rows, source, own);
    }
    commit_copies();
  }

  /// `key_slot`, without its division.
  FOVEAL_DEVICE Slot slot_of(int key) const {
    const Sequence& s = tile().sequence;
    if (!p_.page_table) return key_slot(p_, s, key);
    const int page = p_.page_table.integer(s.index, args_.page_size.quotient(key));
    return {clamp(page, 0, p_.k.outer_count - 1), args_.page_size.remainder(key)};
  }

  // Evenly spaced keys need no lookups: each thread copies one column of pieces.
  static constexpr int kColumns = C::kRowBytes / 16;
  FOVEAL_DEVICE static int own_column() { return static_cast<int>(threadIdx.x % kColumns); }
  FOVEAL_DEVICE static int own_row() { return static_cast<int>(threadIdx.x / kColumns); }

  FOVEAL_DEVICE void find_whole_blocks() {
    const Tile& t = tile();
    whole_blocks_ = {uniform(t.first_key < t.keys.lo ? 1 : 0),
                     uniform(p_.page_table ? 0 : (t.keys.hi - t.first_key) / C::kKeys)};
    const Slot slot{p_.kv_offsets ? 0 : t.sequence.index,
                    t.sequence.first_key + t.first_key + own_row()};
    first_key_ = p_.k.row(slot, t.kv_head) + own_column() * 16;
    first_value_ = p_.v.row(slot, t.kv_head) + own_column() * 16;
  }

  FOVEAL_DEVICE void fetch_whole_block(const std::byte* first, const Rows& rows,
                                       const Source& source, int block, int stage) const {
    static_assert(C::kUnit == 16 && C::kFormat != Format::scaled_fp8);
    constexpr int kRows = C::kWarps * kWarpSize / kColumns;
    const uint32_t to =
        shared_address(block_of(source, stage)) + own_row() * pitch_of(source) + own_column() * 16;
    const std::byte* from = first + block * C::kKeys * rows.token_stride;
    FOVEAL_UNROLL
    for (int key = 0; key < C::kKeys; key += kRows, from += kRows * rows.token_stride) {
      copy_async<16>(to + key * pitch_of(source), from, own_column() >= source.pieces);
    }
  }

  const Arguments& args_;
  const Problem& p_;
  std::byte* const memory_;
  const int warp_;
  int stage_ = 0;
  /// The blocks whose keys all exist and are evenly spaced, and this thread's piece of block 0.
  KeyRange whole_blocks_;
  const std::byte* first_key_ = nullptr;
  const std::byte* first_value_ = nullptr;
};

}  // namespace foveal::cuda::sm80
