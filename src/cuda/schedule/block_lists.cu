// The pass that writes `BlockLists`. A thread block takes one list.
#include "cuda/runtime/runtime.hpp"
#include "cuda/schedule/tiles.cuh"

namespace foveal::cuda {
namespace {

constexpr int kThreads = 512;
/// The keys that are sorted at a time, and the fewest in a block.
constexpr int kSpanKeys = 32768;
constexpr int kLeastBlockKeys = 16;
/// The rows whose loads a thread has in flight together.
constexpr int kBurst = 8;
constexpr int kPieceBytes = sizeof(uint4);

/// What has been found in a block so far. One that has both is partial.
constexpr uint32_t kShowsAKey = 1;
constexpr uint32_t kChangesAScore = 2;
constexpr uint32_t kPartial = kShowsAKey | kChangesAScore;

/// Reads rows in pieces of 16 bytes. In an aligned array they are whole, and one load each.
template <bool IsAligned>
struct MaskReader {
  static constexpr int kPieceKeys = kPieceBytes;

  /// Keys past the end repeat the last one.
  FOVEAL_DEVICE static uint4 read(const Problem& p, const std::byte* row, int key) {
    if constexpr (IsAligned) return load<uint4>(row + key);
    uint32_t words[4] = {};
    if (p.mask.strides[3] == 1 && key > 0 && key + kPieceKeys + 4 <= p.max_keys) {
      const auto skew = static_cast<uint32_t>(reinterpret_cast<uintptr_t>(row) % 4);
      const auto* around = reinterpret_cast<const uint32_t*>(row + key - skew);
      for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(around[i], around[i + 1], skew * 8);
    } else {
      for (int i = 0; i < kPieceKeys; ++i) {
        const int64_t at = min(key + i, p.max_keys - 1) * p.mask.strides[3];
        words[i / 4] |= uint32_t{load<uint8_t>(row + at)} << i % 4 * 8;
      }
    }
    return {words[0], words[1], words[2], words[3]};
  }

  FOVEAL_DEVICE static uint32_t findings(uint32_t word) {
    return (word != 0 ? kShowsAKey : 0) | (nonzero_bytes(word) != 0x80808080U ? kChangesAScore : 0);
  }
};

/// `Hidden` is a word of -inf.
template <int ElementBytes, uint32_t Hidden>
struct BiasReader {
  static constexpr int kPieceKeys = kPieceBytes / ElementBytes;

  FOVEAL_DEVICE static uint4 read(const Problem& /*p*/, const std::byte* row, int key) {
    return load<uint4>(row + int64_t{key} * ElementBytes);
  }

  FOVEAL_DEVICE static uint32_t findings(uint32_t word) {
    constexpr uint32_t kMagnitudes = ElementBytes == 2 ? 0x7FFF7FFFU : 0x7FFFFFFFU;
    return (word != Hidden ? kShowsAKey : 0) | ((word & kMagnitudes) != 0 ? kChangesAScore : 0);
  }
};

/// One list: the rows of the mask that a row tile reads, against all keys.
template <class Reader>
class Sorter {
 public:
  FOVEAL_DEVICE Sorter(const Problem& p, const Schedule& schedule, int list)
      : p_(p), lists_(schedule.block_lists), block_keys_(schedule.tiling.block_keys), list_(list) {
    const auto [row_tile, head_of_batch] = take_digit(list, lists_.row_tiles);
    const auto [kv_head, sequence] = take_digit(head_of_batch, lists_.kv_heads);
    const Tiling& tiling = schedule.tiling;
    sequence_ = sequence;
    heads_ = lists_.heads / lists_.kv_heads;
    first_head_ = kv_head * heads_;
    first_query_ = tiling.first_query(row_tile * tiling.slabs);
    queries_ = tiling.last_query({.queries = lists_.queries}, row_tile) + 1 - first_query_;
  }

  FOVEAL_DEVICE void run() {
    __shared__ uint32_t findings[kSpanKeys / kLeastBlockKeys];
    for (int first_key = 0; first_key < p_.max_keys; first_key += kSpanKeys) {
      const int keys = min(p_.max_keys - first_key, kSpanKeys);
      const int blocks = ceil_div(keys, block_keys_.value());
      for (int block = thread(); block < blocks; block += kThreads) findings[block] = 0;
      __syncthreads();
      sort_blocks(findings, first_key, keys);
      __syncthreads();
      if (warp_index() == 0) list_blocks(findings, first_key, blocks);
      if constexpr (Reader::kPieceKeys == kPieceBytes) pack_bits(findings, first_key, keys);
      __syncthreads();
    }
  }

 private:
  FOVEAL_DEVICE static int thread() { return static_cast<int>(threadIdx.x); }

  FOVEAL_DEVICE const std::byte* row(int head, int query) const {
    return sorted_array(p_).at(sequence_, first_head_ + head, first_query_ + query, 0);
  }

  /// A block that is known to be partial is not read further, so a real bias costs little.
  FOVEAL_DEVICE void sort_blocks(uint32_t* findings, int first_key, int keys) const {
    const int pieces = ceil_div(keys, Reader::kPieceKeys);
    const int bursts = ceil_div(queries_, kBurst);
    for (int head = 0; head < heads_; ++head) {
      for (int item = thread(); item < pieces * bursts; item += kThreads) {
        const auto [piece, burst] = take_digit(item, pieces);
        const int key = piece * Reader::kPieceKeys;
        uint32_t& known = findings[block_keys_.quotient(key)];
        const uint32_t before = *static_cast<volatile uint32_t*>(&known);
        if (before == kPartial) continue;
        uint4 loaded[kBurst];
        FOVEAL_UNROLL
        for (int n = 0; n < kBurst; ++n) {
          const int query = min(burst * kBurst + n, queries_ - 1);
          loaded[n] = Reader::read(p_, row(head, query), first_key + key);
        }
        uint32_t found = 0;
        for (const auto& [x, y, z, w] : loaded) {
          found |=
              Reader::findings(x) | Reader::findings(y) | Reader::findings(z) | Reader::findings(w);
        }
        if ((found & ~before) != 0) atomicOr(&known, found);
      }
    }
  }

  /// One warp compacts the blocks that show a key.
  FOVEAL_DEVICE void list_blocks(const uint32_t* findings, int first_key, int blocks) {
    BlockEntry* entries = lists_.entries + list_ * lists_.blocks;
    int32_t* ranks = lists_.ranks + list_ * (lists_.blocks + 1) + block_keys_.quotient(first_key);
    for (int first = 0; first < blocks; first += kWarpSize) {
      const int block = first + lane_index();
      const uint32_t found = block < blocks ? findings[block] : 0;
      const uint32_t shown = __ballot_sync(kWholeWarp, (found & kShowsAKey) != 0);
      const int rank = listed_ + __popc(shown & ((1U << lane_index()) - 1));
      if (block < blocks) ranks[block] = rank;
      if ((found & kShowsAKey) != 0) {
        entries[rank] =
            first_key + block * block_keys_.value() + (found == kPartial ? kPartialBlock : 0);
      }
      listed_ += __popc(shown);
    }
    if (lane_index() == 0) ranks[blocks] = listed_;
    __syncwarp();
  }

  /// Warps share out the rows of each group of keys that has a partial block, a row a lane.
  FOVEAL_DEVICE void pack_bits(const uint32_t* findings, int first_key, int keys) const {
    constexpr int kWarps = kThreads / kWarpSize;
    const int rows = heads_ * queries_;
    const int runs = ceil_div(rows, kWarpSize);
    int runs_before = 0;
    for (int first = 0; first < keys; first += kWarpSize * kBitGroupKeys) {
      bool is_partial = false;
      const int own = first + lane_index() * kBitGroupKeys;
      for (int key = own; key < min(own + kBitGroupKeys, keys); key += block_keys_.value()) {
        is_partial |= findings[block_keys_.quotient(key)] == kPartial;
      }
      for (uint32_t left = __ballot_sync(kWholeWarp, is_partial); left != 0; left &= left - 1) {
        const int key = first_key + first + (__ffs(static_cast<int>(left)) - 1) * kBitGroupKeys;
        for (int run = (warp_index() - runs_before) & (kWarps - 1); run < runs; run += kWarps) {
          const int index = run * kWarpSize + lane_index();
          if (index < rows) pack_group(index / queries_, index % queries_, key);
        }
        runs_before += runs;
      }
    }
  }

  FOVEAL_DEVICE void pack_group(int head, int query, int first_key) const {
    uint32_t words[4] = {};
    FOVEAL_UNROLL
    for (int piece = 0; piece < kBitGroupKeys / kPieceBytes; ++piece) {
      const int key = first_key + piece * kPieceBytes;
      const auto [x, y, z, w] =
          key < p_.max_keys ? Reader::read(p_, row(head, query), key) : uint4{};
      const uint32_t flags[4] = {x, y, z, w};
      FOVEAL_UNROLL
      for (int i = 0; i < 4; ++i) {
        // Of every 8 keys, each lane of a quad has two.
        const uint32_t four = bits_of(flags[i]);
        const int place = (piece * 2 + i / 2) * 2;
        words[i % 2 * 2] |= (four & 3) << place;
        words[i % 2 * 2 + 1] |= four >> 2 << place;
      }
    }
    const int first = lists_.first_word(sequence_, first_head_ + head, first_query_ + query);
    reinterpret_cast<uint4*>(lists_.bits + first)[first_key / kBitGroupKeys] = {words[0], words[1],
                                                                                words[2], words[3]};
  }

  const Problem& p_;
  const BlockLists& lists_;
  const Divisor& block_keys_;
  int list_;
  int sequence_;
  int first_head_;
  int heads_;
  int first_query_;
  int queries_;
  int listed_ = 0;
};

template <class Reader>
__global__ void __launch_bounds__(kThreads, 2)
    sort_kernel(const __grid_constant__ ScheduledProblem args) {
  Sorter<Reader> sorter(args.problem, args.schedule, static_cast<int>(blockIdx.x));
  await_previous_kernel();
  uint32_t* const counter = args.schedule.counter;
  if (blockIdx.x == 0 && threadIdx.x == 0 && counter != nullptr) *counter = 0;
  sorter.run();
}

bool has_whole_pieces(const Problem& p) {
  const View<4>& array = sorted_array(p);
  const int64_t element = stride_bytes(array.dtype);
  const auto offsets = reinterpret_cast<uint64_t>(array.data) | array.strides[0] |
                       array.strides[1] | array.strides[2] | p.max_keys * element;
  return array.strides[3] == element && offsets % kPieceBytes == 0;
}

/// The elements of the mask or bias, without those that are broadcast.
double distinct_elements(const Problem& p) {
  const int extents[] = {p.batch, p.heads, p.max_queries};
  double count = p.max_keys;
  for (int axis = 0; axis < 3; ++axis)
    count *= sorted_array(p).strides[axis] == 0 ? 1 : extents[axis];
  return count;
}

}  // namespace

bool has_use_for_block_lists(const Problem& p) {
  // The lists and the bits are indexed in 31 bits, also where rows are padded to whole groups.
  constexpr double kMostKeys = 0x1p33;
  // A real bias gains nothing from the pass, so the call has to be long enough not to notice it.
  constexpr double kLeastBiasedProducts = 1e11;
  if (!sorted_array(p) || p.lists_keys() || p.batch == 0 || p.max_queries == 0 || p.max_keys == 0)
    return false;
  const double padding = 1.0 * round_up(p.max_keys, kBitGroupKeys) / p.max_keys;
  if (distinct_elements(p) * padding > kMostKeys) return false;
  // A mask that hides whole rows would take quadratic memory as bits.
  if (p.mask) return p.mask.strides[3] != 0 || p.max_keys == 1;
  // A bias that stands for a mask is the same for all heads.
  const double products = 1.0 * p.query_tokens() * p.heads * p.max_keys * (p.d + p.dv);
  return p.bias.strides[1] == 0 && products >= kLeastBiasedProducts && !p.batch_invariant &&
         has_whole_pieces(p);
}

double block_lists_seconds(const Problem& p) {
  constexpr double kLeastSeconds = 4e-6;
  const double bytes = distinct_elements(p) * stride_bytes(sorted_array(p).dtype);
  return kLeastSeconds + bytes / gpu(p.device).memory_rate;
}

void write_block_lists(const Problem& p, const Schedule& schedule, const Context& context) {
  auto* kernel =
      has_whole_pieces(p) ? sort_kernel<MaskReader<true>> : sort_kernel<MaskReader<false>>;
  if (!p.mask && p.bias.dtype == DType::f32) kernel = sort_kernel<BiasReader<4, 0xFF800000U>>;
  if (!p.mask && p.bias.dtype == DType::f16) kernel = sort_kernel<BiasReader<2, 0xFC00FC00U>>;
  if (!p.mask && p.bias.dtype == DType::bf16) kernel = sort_kernel<BiasReader<2, 0xFF80FF80U>>;
  launch(kernel, {p, schedule}, {schedule.block_lists.lists(), kThreads}, p.device, context);
}

}  // namespace foveal::cuda
