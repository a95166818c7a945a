// A team's shared memory, and the copies that keep it filled. Keys and values take turns: while
// one is multiplied, the place that the other has just left is refilled.
#pragma once

#include "cuda/sm80/loader.cuh"
#include "cuda/sm80/operands.cuh"
#include "cuda/tiles.cuh"

namespace foveal::cuda::sm80 {

template <class C>
class Pipeline {
 public:
  static_assert(sizeof(Tile) <= kHeaderBytes);

  /// `warp` counts within the team.
  FOVEAL_DEVICE Pipeline(const Arguments& args, std::byte* memory, int warp)
      : args_(args), p_(args.problem), memory_(memory), warp_(warp) {
    // No copy writes the channels that pad a head to whole groups.
#pragma unroll 1
    for (int at = (warp * kWarpSize + lane_index()) * 16; at < args.team_bytes;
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
    const Row row =
        row_of(args_.schedule.tiling, tile(), first_row() + lane_index() % C::kWarpRows);
    fetch_rows<C>(own_queries(), p_.q, args_.q,
                  {query_slot(p_, tile().sequence, row.query), row.head, row.exists});
#pragma unroll 1
    for (int turn = 0; turn < 2 * stages(); ++turn) {
      const bool is_values = turn % 2 != 0;
      fetch(is_values ? p_.v : p_.k, is_values ? args_.v : args_.k, turn / 2, turn / 2);
    }
    stage_ = stages() - 1;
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
    stage_ = stage_ + 1 >= stages() ? 0 : stage_ + 1;
    await(args_.k);
    if (block > 0) fetch(p_.v, args_.v, block - 1 + stages(), vacated);
    return {block_of(args_.k, stage_), pitch_of(args_.k)};
  }

  FOVEAL_DEVICE const std::byte* await_values(int block) {
    await(args_.v);
    fetch(p_.k, args_.k, block + stages(), stage_);
    return block_of(args_.v, stage_);
  }

 private:
  FOVEAL_DEVICE int warps() const { return C::kIsFixed ? kFixedWarps : args_.team_warps; }
  FOVEAL_DEVICE int stages() const { return C::kIsFixed ? 1 : args_.stages; }
  FOVEAL_DEVICE int pitch_of(const Source& source) const {
    return C::kIsFixed ? operand_pitch(C::kDv, sizeof(typename C::T)) : source.pitch;
  }
  FOVEAL_DEVICE std::byte* block_of(const Source& source, int stage) const {
    return memory_ + source.offset + (C::kIsFixed ? 0 : stage * C::kKeys * source.pitch);
  }

  FOVEAL_DEVICE Run own_queries() const {
    const int pitch = pitch_of(args_.q);
    return {memory_ + kHeaderBytes + first_row() * pitch, pitch, C::kWarpRows};
  }
  /// The number of warps is a power of two.
  FOVEAL_DEVICE int keys_per_warp() const { return C::kKeys >> (31 - __clz(warps())); }
  FOVEAL_DEVICE Run own_keys(const Source& source, int stage) const {
    const int pitch = pitch_of(source);
    return {block_of(source, stage) + warp_ * keys_per_warp() * pitch, pitch, keys_per_warp()};
  }

  FOVEAL_DEVICE void await_oldest() const {
    if (stages() == 1) await_copies<0>();
    if (stages() == 2) await_copies<2>();
    if (stages() == 3) await_copies<4>();
  }

  FOVEAL_DEVICE void await(const Source& source) const {
    await_oldest();
    if (C::kIsSplit && !C::kIsFixed && source.format != Format::operand) {
      __syncwarp();
      widen_rows(own_keys(source, stage_), source.format, source.channels, source.scales_offset);
    }
    sync();
  }

  /// Commits also when there is no such block, so that `await` can count.
  FOVEAL_DEVICE void fetch(const Rows& rows, const Source& source, int block, int stage) const {
    const Tile& t = tile();
    if (block < t.blocks) {
      const int first_key = t.first_key + block * C::kKeys;
      if (C::kIsFixed && !p_.page_table && first_key >= t.keys.lo &&
          first_key + C::kKeys <= t.keys.hi) {
        fetch_whole_block(rows, source, first_key);
      } else {
        const int key = first_key + warp_ * keys_per_warp() + lane_index();
        const bool exists = t.keys.contains(key) && lane_index() < keys_per_warp();
        fetch_rows<C>(own_keys(source, stage), rows, source,
                      {exists ? slot_of(key) : Slot{}, t.kv_head, exists});
      }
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

  /// Evenly spaced keys need no lookups: each thread copies one column of pieces.
  FOVEAL_DEVICE void fetch_whole_block(const Rows& rows, const Source& source,
                                       int first_key) const {
    constexpr int kColumns = C::kDv * sizeof(typename C::T) / 16;
    constexpr int kRows = kFixedWarps * kWarpSize / kColumns;
    const int column = static_cast<int>(threadIdx.x) % kColumns;
    const int row = static_cast<int>(threadIdx.x) / kColumns;
    const Sequence& s = tile().sequence;
    const Slot slot{p_.kv_offsets ? 0 : s.index, s.first_key + first_key + row};
    const std::byte* from = rows.row(slot, tile().kv_head) + source.first_byte + column * 16;
    const uint32_t to = shared_address(block_of(source, 0)) + row * pitch_of(source) + column * 16;
    if (column >= source.pieces) return;
    FOVEAL_UNROLL
    for (int key = 0; key < C::kKeys; key += kRows, from += kRows * rows.token_stride) {
      copy_async<16>(to + key * pitch_of(source), from);
    }
  }

  const Arguments& args_;
  const Problem& p_;
  std::byte* const memory_;
  const int warp_;
  int stage_ = 0;
};

}  // namespace foveal::cuda::sm80
