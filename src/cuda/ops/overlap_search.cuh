// The search of core/overlap_search.hpp.
#pragma once

#include "core/overlap_search.hpp"
#include "cuda/ops/row_kernel.cuh"
#include "cuda/schedule/faults.cuh"

namespace foveal::cuda {

/// A use of a page. In a list of slots or destinations, each counts as a page of one slot.
struct alignas(16) Claim {
  /// Negative for none.
  int page = -1;
  /// The first slot that is written. In a lookup, the last that is in use.
  int slot = 0;
  /// Who uses it: a sequence and the entry of its page table, or a token and 0.
  int owner = 0;
  int entry = 0;
};

/// A hash table of one chunk's writes, with a linked list for each bucket.
class WriteTable {
 public:
  /// All of the block's threads build it from `write_of(n)`, for `n` below `size`.
  template <class WriteOf>
  FOVEAL_DEVICE WriteTable(std::byte* memory, int size, const WriteOf& write_of)
      : writes_(reinterpret_cast<Claim*>(memory)),
        links_(reinterpret_cast<int*>(writes_ + size)),
        buckets_(links_ + size),
        size_(size) {
    static_assert(sizeof(Claim) + 2 * sizeof(int) == OverlapGrid::kBytesPerWrite);
    for (int n = threadIdx.x; n < size; n += kRowThreads) {
      writes_[n] = write_of(n);
      buckets_[n] = -1;
    }
    __syncthreads();
    for (int n = threadIdx.x; n < size; n += kRowThreads) {
      if (writes_[n].page >= 0) links_[n] = atomicExch(bucket_of(writes_[n].page), n);
    }
    __syncthreads();
  }

  /// The owner of another's write to the slots that `used` covers, or -1.
  [[nodiscard]] FOVEAL_DEVICE int overwriter_of(const Claim& used) const {
    for (int n = *bucket_of(used.page); n >= 0; n = links_[n]) {
      const Claim write = writes_[n];
      const bool is_own = write.owner == used.owner && write.entry == used.entry;
      if (write.page == used.page && write.slot <= used.slot && !is_own) return write.owner;
    }
    return -1;
  }

 private:
  /// Fibonacci hashing, since pages often come at a stride.
  [[nodiscard]] FOVEAL_DEVICE int* bucket_of(int page) const {
    return buckets_ + (static_cast<uint32_t>(page) * 0x9E3779B1U >> 24 & (size_ - 1));
  }

  Claim* writes_;
  int* links_;
  int* buckets_;
  int size_;
};

/// One of a search's blocks. All of its threads make the same call.
struct OverlapSearch {
  OverlapGrid grid;
  int block;
  /// Shared memory of `grid.table_bytes()`.
  std::byte* memory;
  FaultCode* fault_flag;

  /// Reports `kind` if two of `count` entries have one `target(entry)`, which is negative for none.
  template <class Target>
  FOVEAL_DEVICE void find_repeated_target(FaultKind kind, int count, const Target& target) const {
    const auto claim_of = [&](int entry) { return Claim{target(entry), 0, entry}; };
    const WriteTable table = table_of(count, claim_of);
    // Later chunks look for this one's entries in turn.
    const int end = min(first_write() + grid.chunk_size, count);
    share_out(1, [&](int /*list*/, Searcher searcher) {
      return look_up(table, kind, end, searcher, claim_of);
    });
  }

  /// Reports a sequence whose new tokens land on old or new ones of any sequence.
  FOVEAL_DEVICE void find_shared_slot(const AppendProblem& p) const {
    const int page_size = p.k.to.token_count;
    const auto tokens = static_cast<int>(clamp<int64_t>(slot_count(p.k.from), 0, kMaxCount));
    const WriteTable table = table_of(tokens, [&](int token) {
      const Slot source = slot_numbered(p.k.from, token);
      const Destination to = destination_of(p, source);
      if (!to.exists) return Claim{};
      const TokenPlace place = place_of(p, source);
      const auto position = static_cast<int>(place.position);
      // A sequence's first new token in a page stands for the rest.
      if (to.slot.token > 0 && position > p.kv_lengths.integer(place.sequence)) return Claim{};
      return Claim{to.slot.outer, to.slot.token, place.sequence, position / page_size};
    });
    share_out(p.batch, [&](int sequence, Searcher searcher) {
      const int64_t wanted =
          int64_t{p.kv_lengths.integer(sequence)} + new_tokens(p, p.k.from, sequence);
      const auto keys = static_cast<int>(clamp<int64_t>(wanted, 0, p.capacity));
      const auto claim_of = [&](int entry) {
        return Claim{p.page_table.integer(sequence, entry), keys - 1 - entry * page_size, sequence,
                     entry};
      };
      return look_up(table, FaultKind::append_repeated_page, ceil_div(keys, page_size), searcher,
                     claim_of);
    });
  }

 private:
  [[nodiscard]] FOVEAL_DEVICE int first_write() const {
    return block / grid.slices * grid.chunk_size;
  }

  template <class ClaimOf>
  [[nodiscard]] FOVEAL_DEVICE WriteTable table_of(int count, const ClaimOf& claim_of) const {
    const int first = first_write();
    return {memory, grid.chunk_size,
            [&](int n) { return first + n < count ? claim_of(first + n) : Claim{}; }};
  }

  template <class Find>
  FOVEAL_DEVICE void share_out(int lists, const Find& find) const {
    search_sequences(lists, block % grid.slices * kRowWarps + warp_index(), grid.slices * kRowWarps,
                     fault_flag, find);
  }

  template <class ClaimOf>
  static FOVEAL_DEVICE Fault look_up(const WriteTable& table, FaultKind kind, int count,
                                     Searcher searcher, const ClaimOf& claim_of) {
    constexpr int kLoadsInFlight = 4;
    for (int first = searcher.index; first < count; first += kLoadsInFlight * searcher.count) {
      Claim used[kLoadsInFlight];
      FOVEAL_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        used[i] = claim_of(min(first + i * searcher.count, count - 1));
      }
      FOVEAL_UNROLL
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (const int owner = table.overwriter_of(used[i]); owner >= 0) return {kind, owner};
      }
    }
    return {};
  }
};

/// The launch's dynamic shared memory.
FOVEAL_DEVICE std::byte* table_memory() {
  extern __shared__ __align__(16) std::byte table[];
  return table;
}

}  // namespace foveal::cuda
