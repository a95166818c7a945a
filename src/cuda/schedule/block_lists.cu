// The pass that writes `BlockLists` from a dense mask or bias.
#include "cuda/runtime/runtime.hpp"
#include "cuda/schedule/block_list.cuh"

namespace foveal::cuda {
namespace {

/// A thread block has a power of two of threads: at least one for each row of a tile.
constexpr int kLeastThreads = 256;
constexpr int kMostThreads = 1024;
/// The rows whose loads a thread has in flight together.
constexpr int kBurst = 8;
constexpr int kPieceBytes = sizeof(uint4);

/// A finding in a bias: an entry that is neither hidden nor faint.
constexpr uint32_t kIsStrong = 4;

/// Reads rows in pieces of 16 bytes. In an aligned array they are whole, and one load each.
template <bool IsAligned>
struct MaskReader {
  static constexpr int kPieceKeys = kPieceBytes;
  static constexpr bool kIsBias = false;
  static constexpr uint32_t kAllFindings = kPartial;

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

  /// True flags that share no bit make their block partial, which only costs time.
  FOVEAL_DEVICE static uint32_t findings(const uint4 (&pieces)[kBurst]) {
    uint32_t any = 0;
    uint32_t all = ~0U;
    for (const auto& [x, y, z, w] : pieces) {
      any |= x | y | z | w;
      all &= x & y & z & w;
    }
    return (any != 0 ? kShowsAKey : 0) | (nonzero_bytes(all) != 0x80808080U ? kChangesAScore : 0);
  }
};

/// `Hidden` is a word of -inf, and `Faint` one of `faint_bias`.
template <int ElementBytes, uint32_t Hidden, uint32_t Faint>
struct BiasReader {
  static constexpr int kPieceKeys = kPieceBytes / ElementBytes;
  static constexpr bool kIsBias = true;
  static constexpr uint32_t kAllFindings = kPartial | kIsStrong;

  FOVEAL_DEVICE static uint4 read(const Problem& /*p*/, const std::byte* row, int key) {
    return load<uint4>(row + int64_t{key} * ElementBytes);
  }

  FOVEAL_DEVICE static uint32_t findings(uint32_t word) {
    constexpr uint32_t kMagnitudes = ElementBytes == 2 ? 0x7FFF7FFFU : 0x7FFFFFFFU;
    // As unsigned numbers, the faint ones lie between those two.
    const bool is_faint = ElementBytes == 2 ? __vminu2(__vmaxu2(word, Faint), Hidden) == word
                                            : word >= Faint && word <= Hidden;
    return (word != Hidden ? kShowsAKey : 0) | ((word & kMagnitudes) != 0 ? kChangesAScore : 0) |
           (is_faint ? 0 : kIsStrong);
  }

  FOVEAL_DEVICE static uint32_t findings(const uint4 (&pieces)[kBurst]) {
    uint32_t found = 0;
    for (const auto& [x, y, z, w] : pieces)
      found |= findings(x) | findings(y) | findings(z) | findings(w);
    return found;
  }
};

/// One list: the rows of the mask that a row tile reads, against all keys.
template <class Reader>
class Sorter : ListedRows {
 public:
  FOVEAL_DEVICE Sorter(const Problem& p, const Schedule& schedule, int list)
      : ListedRows(schedule, list),
        p_(p),
        lists_(schedule.block_lists),
        block_keys_(schedule.tiling.block_keys),
        writer_(schedule, warp_index() == 0 ? list : lists_.lists() + list) {}

  FOVEAL_DEVICE void run() {
    __shared__ uint32_t findings[kSpanBlocks];
    for (int first_key = 0; first_key < p_.max_keys; first_key += kSpanKeys) {
      const int keys = min(p_.max_keys - first_key, kSpanKeys);
      const int blocks = ceil_div(keys, block_keys_.value());
      for (int block = thread(); block < blocks; block += threads()) findings[block] = 0;
      __syncthreads();
      sort_blocks(findings, first_key, keys);
      __syncthreads();
      if (warp_index() == 0) writer_.add(findings, first_key, blocks, kShowsAKey);
      if constexpr (!Reader::kIsBias) {
        pack_span(findings, first_key, keys);
      } else if (lists_.magnitudes != nullptr) {
        const bool may_skip = all_rows_see_a_zero(findings, first_key, blocks);
        if (warp_index() == 1)
          writer_.add(findings, first_key, blocks, may_skip ? kIsStrong : kShowsAKey);
      }
      __syncthreads();
    }
  }

 private:
  FOVEAL_DEVICE static int thread() { return static_cast<int>(threadIdx.x); }
  FOVEAL_DEVICE static int threads() { return static_cast<int>(blockDim.x); }

  FOVEAL_DEVICE const std::byte* row(int head, int query) const {
    return sorted_array(p_).at(sequence, first_head + head, first_query + query, 0);
  }

  /// A block that is known to be partial is not read further, so a real bias costs little.
  FOVEAL_DEVICE void sort_blocks(uint32_t* findings, int first_key, int keys) const {
    const int pieces = ceil_div(keys, Reader::kPieceKeys);
    const int bursts = ceil_div(queries, kBurst);
    for (int head = 0; head < heads; ++head) {
      for (int item = thread(); item < pieces * bursts; item += threads()) {
        const auto [piece, burst] = take_digit(item, pieces);
        const int key = piece * Reader::kPieceKeys;
        uint32_t& known = findings[block_keys_.quotient(key)];
        const uint32_t before = *static_cast<volatile uint32_t*>(&known);
        if (before == Reader::kAllFindings) continue;
        uint4 loaded[kBurst];
        FOVEAL_UNROLL
        for (int n = 0; n < kBurst; ++n) {
          const int query = min(burst * kBurst + n, queries - 1);
          loaded[n] = Reader::read(p_, row(head, query), first_key + key);
        }
        const uint32_t found = Reader::findings(loaded);
        if ((found & ~before) != 0) atomicOr(&known, found);
      }
    }
  }

  /// Whether each row has a bias of 0 at a key that it sees, in this span or an earlier one. A
  /// thread takes a row. Without faint blocks the answer does not matter, and nothing is read.
  FOVEAL_DEVICE bool all_rows_see_a_zero(const uint32_t* findings, int first_key, int blocks) {
    bool has_faint = false;
    for (int block = thread(); block < blocks; block += threads()) {
      has_faint |= findings[block] == kPartial;
    }
    if (__syncthreads_or(has_faint ? 1 : 0) == 0) return false;
    if (thread() >= queries) sees_a_zero_ = true;
    const KeyRange seen = window_of(p_, sequence_of(p_, sequence), first_query + thread());
    for (int block = 0; block < blocks && !sees_a_zero_; ++block) {
      if ((findings[block] & kIsStrong) == 0) continue;
      const int start = first_key + block * block_keys_.value();
      const int lo = max(start, seen.lo);
      const int hi = min(start + block_keys_.value(), seen.hi);
      // Padding is at one end of a block, so the other end is tried first.
      const auto is_zero = [&](int key) {
        return p_.bias.number(sequence, first_head, first_query + thread(), key) == 0;
      };
      sees_a_zero_ = lo < hi && is_zero(hi - 1);
#pragma unroll 8
      for (int key = sees_a_zero_ ? hi : lo; key < hi; ++key) sees_a_zero_ |= is_zero(key);
    }
    return __syncthreads_and(sees_a_zero_ ? 1 : 0) != 0;
  }

  FOVEAL_DEVICE void pack_span(const uint32_t* findings, int first_key, int keys) const {
    __shared__ uint32_t seen[kSpanKeys / kWordKeys];
    const int words = round_up(keys, kBitGroupKeys) / kWordKeys;
    for (int word = thread(); word < words; word += threads()) seen[word] = 0;
    __syncthreads();
    pack_bits(findings, first_key, keys, seen);
    __syncthreads();
    uint32_t* kept =
        keys_seen_by_list(lists_, static_cast<int>(blockIdx.x)) + first_key / kWordKeys;
    for (int word = thread(); word < words; word += threads()) kept[word] = seen[word];
  }

  /// Warps share out the rows of each group of keys that has a partial block, a row a lane.
  FOVEAL_DEVICE void pack_bits(const uint32_t* findings, int first_key, int keys,
                               uint32_t* seen) const {
    const int warps = threads() / kWarpSize;
    const int rows = heads * queries;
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
        for (int run = (warp_index() - runs_before) & (warps - 1); run < runs; run += warps) {
          const int index = run * kWarpSize + lane_index();
          uint32_t words[4] = {};
          if (index < rows) pack_group(index / queries, index % queries, key, words);
          FOVEAL_UNROLL
          for (int word = 0; word < 4; ++word) {
            const uint32_t any = __reduce_or_sync(kWholeWarp, words[word]);
            if (lane_index() == 0) atomicOr(&seen[(key - first_key) / kWordKeys + word], any);
          }
        }
        runs_before += runs;
      }
    }
  }

  FOVEAL_DEVICE void pack_group(int head, int query, int first_key, uint32_t (&words)[4]) const {
    FOVEAL_UNROLL
    for (int piece = 0; piece < kBitGroupKeys / kPieceBytes; ++piece) {
      const int key = first_key + piece * kPieceBytes;
      const auto [x, y, z, w] =
          key < p_.max_keys ? Reader::read(p_, row(head, query), key) : uint4{};
      const uint32_t shown = bits_of(x) | bits_of(y) << 4 | bits_of(z) << 8 | bits_of(w) << 12;
      words[piece / 2] |= shown << piece % 2 * kPieceBytes;
    }
    const int first = lists_.first_word(sequence, first_head + head, first_query + query);
    reinterpret_cast<uint4*>(lists_.bits + first)[first_key / kBitGroupKeys] = {words[0], words[1],
                                                                                words[2], words[3]};
  }

  const Problem& p_;
  const BlockLists& lists_;
  const Divisor& block_keys_;
  /// Warp 0 writes the list, and warp 1 its twin without faint blocks.
  ListWriter writer_;
  bool sees_a_zero_ = false;
};

template <class Reader>
__global__ void __launch_bounds__(kMostThreads)
    sort_kernel(const __grid_constant__ ScheduledProblem args) {
  Sorter<Reader> sorter(args.problem, args.schedule, static_cast<int>(blockIdx.x));
  begin_lists(args.schedule);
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

bool has_use_for_block_lists(const Problem& p, int tile_rows, int block_keys) {
  // The lists and the bits are indexed in 31 bits, also where rows are padded to whole groups.
  constexpr double kMostKeys = 0x1p33;
  // A real bias gains nothing from the pass, so the call has to be long enough not to notice it.
  constexpr double kLeastBiasedProducts = 1e11;
  if (!sorted_array(p) || p.lists_keys() || p.batch == 0 || p.max_queries == 0 || p.max_keys == 0)
    return false;
  if (p.block_mask) {
    const auto extent = [&](int axis, int full) {
      return sorted_array(p).strides[axis] == 0 ? 1.0 : full;
    };
    // GQA packing may leave some rows of a tile idle.
    const double row_tiles = 1.25 * p.group() * (1.0 * p.max_queries / tile_rows + 1);
    return extent(0, p.batch) * extent(1, p.kv_heads) * row_tiles *
               (1.0 * p.max_keys / block_keys + 2) <
           0x1p31;
  }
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
  if (p.block_mask) return kLeastSeconds;
  const double bytes = distinct_elements(p) * stride_bytes(sorted_array(p).dtype);
  return kLeastSeconds + bytes / gpu(p.device).memory_rate;
}

void write_block_lists(const Problem& p, const Schedule& schedule, const Context& context) {
  if (p.block_mask) return list_masked_blocks(p, schedule, context);
  auto* kernel =
      has_whole_pieces(p) ? sort_kernel<MaskReader<true>> : sort_kernel<MaskReader<false>>;
  if (!p.mask && p.bias.dtype == DType::f32)
    kernel = sort_kernel<BiasReader<4, 0xFF800000U, 0xCE000000U>>;
  if (!p.mask && p.bias.dtype == DType::f16)
    kernel = sort_kernel<BiasReader<2, 0xFC00FC00U, 0xFBC0FBC0U>>;
  if (!p.mask && p.bias.dtype == DType::bf16)
    kernel = sort_kernel<BiasReader<2, 0xFF80FF80U, 0xCE00CE00U>>;
  // A second round of a few lists would not keep the memory busy, so all run at once if they can.
  const int lists = schedule.block_lists.lists();
  int threads = kMostThreads;
  while (threads > kLeastThreads && lists > gpu(p.device).multiprocessors * kMostThreads / threads)
    threads /= 2;
  launch(kernel, {p, schedule}, {lists, threads}, p.device, context);
  if (schedule.block_lists.magnitudes != nullptr) bound_operands(p, schedule, context);
}

}  // namespace foveal::cuda
