// A warp's copies from the cache into its own ring. Lane `n` looks up where a block's row `n` is,
// so any page size, and a list of keys, cost the same.
#pragma once

#include "cuda/schedule/faults.cuh"
#include "cuda/sm90/row_copies.cuh"
#include "cuda/sm90/stream/walk.cuh"
#include "cuda/tma/async.cuh"

namespace foveal::cuda::sm90::stream {

/// Rows lie in panels of 128 bytes, in which their pieces are permuted by the row's number.
template <int Keys>
FOVEAL_DEVICE uint32_t piece_offset(uint32_t row, uint32_t piece) {
  return (piece / 8 * Keys + row) * kPanelRowBytes + (piece % 8 ^ row % 8) * 16;
}

/// `copy_piece` under a policy for L2.
FOVEAL_DEVICE void copy_piece(uint32_t to, const std::byte* from, bool exists, uint64_t policy) {
  asm volatile(
      "{ .reg .pred blank; setp.eq.b32 blank, %2, 0;"
      " cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, blank, %3; }" ::"r"(to),
      "l"(from), "r"(static_cast<int>(exists)), "l"(policy)
      : "memory");
}

/// Lets L2 drop a share of the lines first.
FOVEAL_DEVICE uint64_t evict_first(float share) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, %1;" : "=l"(policy) : "f"(share));
  return policy;
}

template <class C>
class Loader {
 public:
  FOVEAL_DEVICE Loader(const Arguments& args, const Job& job, KeyRange keys, int channel_part)
      : args_(args),
        p_(args.problem),
        job_(job),
        lane_(lane_register()),
        part_(channel_part),
        left_(keys),
        next_(look_up()) {}

  /// Starts to copy the next block, in which rows that do not exist become zeros. It commits even
  /// when no block is left, so that a wait can count.
  FOVEAL_DEVICE void load(std::byte* stage) {
    if (!left_.empty()) {
      // The lookup goes first, or its answer would queue behind the copies.
      const Slot slot = advance();
      const bool exists = is_in_cache(slot);
      if (slot.token >= 0 && !exists)
        report({FaultKind::page_table, job_.sequence.index}, args_.schedule.fault_flag);
      const uint32_t to = shared_address(stage);
      copy_rows(to, p_.k, p_.d, slot, exists);
      if constexpr (kShape.is_latent) {
        copy_tail(to + kShape.tails_offset(), slot, exists);
      } else {
        copy_rows(to + kShape.values_offset(), p_.v, p_.dv, slot, exists);
      }
      if constexpr (kShape.has_scales()) {
        const uint32_t own = to + kShape.scales_offset() + 4 * lane_;
        copy_scale(own, p_.k, p_.d, slot, exists);
        copy_scale(own + 4 * kKeys, p_.v, p_.dv, slot, exists);
      }
      if (kShape.is_latent && p_.indices)
        store(stage + kShape.listed_offset(), __ballot_sync(kWholeWarp, exists));
    }
    commit_copies();
  }

  /// Asks for the next block in L2.
  FOVEAL_DEVICE void prefetch() {
    constexpr int kStep = 64;
    const Slot slot = advance();
    if (!is_in_cache(slot)) return;
    const auto ask = [&](const Rows& rows, int channels) {
      FOVEAL_UNROLL
      for (int byte = lane_ / kKeys * kStep; byte < kShape.row_bytes();
           byte += kWarpSize / kKeys * kStep) {
        if (first_byte() + byte < channels * kElementBytes)
          prefetch_to_l2(rows.row(slot, job_.kv_head) + first_byte() + byte);
      }
    };
    ask(p_.k, p_.d);
    if constexpr (!kShape.is_latent) ask(p_.v, p_.dv);
  }

 private:
  static constexpr Shape kShape = C::kShape;
  static constexpr int kKeys = kShape.block_keys();
  static constexpr int kElementBytes = kShape.is_fp8() ? 1 : 2;
  static constexpr float kNextToNone = 0x1p-10F;
  static constexpr Slot kNoKey{0, -1};

  FOVEAL_DEVICE int first_byte() const { return part_ * kShape.row_bytes(); }
  FOVEAL_DEVICE uint64_t policy() const {
    return evict_first(args_.reads_once && job_.first_member < 0 ? 1 : kNextToNone);
  }
  FOVEAL_DEVICE bool is_in_cache(Slot slot) const {
    return slot.token >= 0 && slot.outer >= 0 && slot.outer < p_.k.outer_count;
  }

  FOVEAL_DEVICE Slot advance() {
    const Slot slot = next_;
    left_.lo += kKeys;
    next_ = look_up();
    return slot;
  }

  /// The lane's key of the next block. Its page is checked only once it has had time to land.
  FOVEAL_DEVICE Slot look_up() const {
    const Sequence& s = job_.sequence;
    int key = left_.lo + lane_ % kKeys;
    if (key >= left_.hi) return kNoKey;
    if (kShape.is_latent && p_.indices) {
      const int query = job_.row(args_, 0).query;
      const Slot slot = query_slot(p_, s, query);
      key = p_.indices.integer(slot.outer, slot.token, key);
      report_if_bad_index(FaultKind::indices, s.index, key, s.keys, args_.schedule.fault_flag);
      if (!window_of(p_, s, query).contains(key)) return kNoKey;
    }
    if (!p_.page_table) return key_slot(p_, s, key);
    return {p_.page_table.integer(s.index, args_.page_size.quotient(key)),
            args_.page_size.remainder(key)};
  }

  /// Eight lanes copy a row, 128 bytes at a time.
  FOVEAL_DEVICE void copy_rows(uint32_t to, const Rows& rows, int channels, Slot slot,
                               bool exists) const {
    constexpr int kRowsPerStep = kWarpSize / 8;
    constexpr uint32_t kMissing = ~0U;
    // In pieces of 16 bytes a row's offset fits in one word, and so in one shuffle.
    const uint32_t own = exists ? slot.outer * static_cast<uint32_t>(rows.outer_stride >> 4) +
                                      slot.token * static_cast<uint32_t>(rows.token_stride >> 4)
                                : kMissing;
    const int piece = lane_ % 8;
    const int byte = first_byte() + piece * 16;
    const std::byte* column = rows.row({}, job_.kv_head) + byte;
    // The swizzle repeats after two steps.
    uint32_t places[2] = {to + piece_offset<kKeys>(lane_ / 8, piece),
                          to + piece_offset<kKeys>(lane_ / 8 + kRowsPerStep, piece)};
    // Keeps the compiler from taking these sums apart, to redo them for each copy.
    asm("" : "+l"(column), "+r"(places[0]), "+r"(places[1]));
    FOVEAL_UNROLL
    for (int first = 0; first < kKeys; first += kRowsPerStep) {
      const uint32_t offset = __shfl_sync(kWholeWarp, own, first + lane_ / 8);
      FOVEAL_UNROLL
      for (int panel = 0; panel * kPanelRowBytes < kShape.row_bytes(); ++panel) {
        copy_piece(
            places[first / kRowsPerStep % 2] + (panel * kKeys + first / 8 * 8) * kPanelRowBytes,
            column + uint64_t{offset} * 16 + panel * kPanelRowBytes,
            offset != kMissing && byte + panel * kPanelRowBytes < channels * kElementBytes,
            policy());
      }
    }
  }

  FOVEAL_DEVICE void copy_tail(uint32_t to, Slot slot, bool exists) const {
    constexpr int kStart =
        kShape.format == Format::ds_mla ? kDsMlaRotaryOffset : kLatentChannels * kElementBytes;
    const std::byte* from = p_.k.row(slot, job_.kv_head) + kStart + part_ * kShape.tail_bytes();
    FOVEAL_UNROLL
    for (int first = 0; first < kShape.tail_bytes(); first += kWarpSize / kKeys * 16) {
      const int byte = first + lane_ / kKeys * 16;
      copy_piece(to + lane_ % kKeys * kShape.tail_bytes() + byte, from + byte, exists, policy());
    }
  }

  FOVEAL_DEVICE void copy_scale(uint32_t to, const Rows& rows, int channels, Slot slot,
                                bool exists) const {
    static_assert(!kShape.has_scales() || kKeys == kWarpSize);
    copy_word(to, rows.scales.at(slot.outer, slot.token, job_.kv_head, part_),
              exists && part_ * kPartChannels < channels);
  }

  const Arguments& args_;
  const Problem& p_;
  const Job& job_;
  const uint32_t lane_;
  const int part_;
  /// From the next block on.
  KeyRange left_;
  Slot next_;
};

}  // namespace foveal::cuda::sm90::stream
