// Attention over at most 64 keys is bound by memory. So this kernel has no schedule and no online
// softmax: a thread block copies one item's operands while it computes the one before.
//
// The bias and the masks become one term for each score, which stays in registers. A block takes
// the same head of many sequences, so a bias that the batch shares is read once.
#include "cuda/epilogue/epilogue.cuh"
#include "cuda/schedule/faults.cuh"
#include "cuda/sm80/batched.hpp"
#include "cuda/sm80/instructions.cuh"

namespace foveal::cuda::sm80 {
namespace {

constexpr int kWarpRows = 16;

template <class T, int Keys, int Channels>
class Batched {
 public:
  FOVEAL_DEVICE Batched(const BatchedArguments& args, uint32_t memory)
      : args_(args), p_(args.problem), memory_(memory), first_row_(warp_index() * kWarpRows) {}

  FOVEAL_DEVICE void run() {
    int number = static_cast<int>(blockIdx.x);
    Item item = item_of(number);
    start_copies(item, 0);
    int known_terms = -1;
    for (int stage = 0; number < args_.items; stage ^= 1) {
      number += static_cast<int>(gridDim.x);
      const Item next = item_of(min(number, args_.items - 1));
      if (number < args_.items) start_copies(next, stage ^ 1);
      const int terms = (args_.terms_vary_by_head ? item.head : 0) * tiles() + item.tile;
      if (args_.terms_vary_by_sequence || terms != known_terms) find_terms(item);
      known_terms = terms;
      number < args_.items ? await_copies<1>() : await_copies<0>();
      __syncthreads();
      if (first_query(item) < p_.max_queries && !attend<false>(item, stage)) [[unlikely]]
        attend<true>(item, stage);
      __syncthreads();
      item = next;
    }
  }

 private:
  static constexpr int kRowBytes = BatchedShape{Keys, Channels}.row_bytes();
  static constexpr bool kIsHalf = std::is_same_v<T, Half>;
  /// P is this many octaves too large, which keeps f16's small probabilities exact.
  static constexpr int kLift = kIsHalf ? 14 : 0;

  struct Item {
    int sequence;
    int head;
    int tile;
  };

  FOVEAL_DEVICE static int tile_rows() {
    return static_cast<int>(blockDim.x) / kWarpSize * kWarpRows;
  }
  FOVEAL_DEVICE int tiles() const { return args_.query_tiles.value(); }
  FOVEAL_DEVICE int first_query(const Item& item) const {
    return item.tile * tile_rows() + first_row_;
  }

  FOVEAL_DEVICE Item item_of(int number) const {
    const int in_sequence = args_.sequence_items.remainder(number);
    return {args_.sequence_items.quotient(number), args_.query_tiles.quotient(in_sequence),
            args_.query_tiles.remainder(in_sequence)};
  }

  FOVEAL_DEVICE uint32_t keys_at(int stage) const {
    return memory_ + stage * (2 * Keys + tile_rows()) * kRowBytes;
  }
  FOVEAL_DEVICE uint32_t values_at(int stage) const { return keys_at(stage) + Keys * kRowBytes; }
  FOVEAL_DEVICE uint32_t queries_at(int stage) const { return values_at(stage) + Keys * kRowBytes; }

  /// Fills `room` rows with the `count` that start at `first`, and with zeros.
  FOVEAL_DEVICE static void copy_rows(uint32_t to, int room, const Rows& rows, Slot first, int head,
                                      int count, int channels) {
    constexpr uint32_t kPieces = Channels / 8;
    const uint32_t piece = threadIdx.x % kPieces;
    const auto step = static_cast<int>(blockDim.x / kPieces);
    auto row = static_cast<int>(threadIdx.x / kPieces);
    if (piece * 8 >= channels) count = 0;
    const std::byte* from = rows.row(first, head) + (row * rows.token_stride + piece * 16);
    const int64_t stride = step * rows.token_stride;
    to += row * kRowBytes + piece * 16;
#pragma unroll 1
    do {
      copy_async<16>(to, from, row >= count);
      // Or the compiler would multiply anew for each row.
      asm volatile("add.s64 %0, %0, %1;" : "+l"(from) : "l"(stride));
      to += step * kRowBytes;
      row += step;
    } while (row < room);
  }

  FOVEAL_DEVICE void start_copies(const Item& item, int stage) const {
    const int keys =
        p_.kv_lengths ? clamp(p_.kv_lengths.integer(item.sequence), 0, p_.max_keys) : p_.max_keys;
    const int kv_head = args_.group.quotient(item.head);
    const int query = item.tile * tile_rows();
    copy_rows(queries_at(stage), tile_rows(), p_.q, {item.sequence, query}, item.head,
              p_.max_queries - query, p_.d);
    copy_rows(keys_at(stage), Keys, p_.k, {item.sequence, 0}, kv_head, keys, p_.d);
    copy_rows(values_at(stage), Keys, p_.v, {item.sequence, 0}, kv_head, keys, p_.dv);
    commit_copies();
  }

  FOVEAL_DEVICE Row row_of(const Item& item, int row) const {
    const int query = first_query(item) + row_in_warp(row);
    return {min(query, p_.max_queries - 1), item.head, query < p_.max_queries};
  }

  FOVEAL_DEVICE void find_terms(const Item& item) {
    const Sequence s = sequence_of(p_, item.sequence);
    const Row rows[2] = {row_of(item, 0), row_of(item, 1)};
    terms_.clear();
    add_score_terms<T>(terms_, 1, p_, s, rows, 0, DenseReads(p_));
    hide_outside(terms_, {visible_keys(p_, s, rows[0].query), visible_keys(p_, s, rows[1].query)},
                 0);
  }

  /// Unless it `IsCareful`, it gives up on a huge score and on anything that is not finite, which
  /// may come from a hidden key. Returns whether it has written the rows.
  template <bool IsCareful>
  FOVEAL_DEVICE bool attend(const Item& item, int stage) const {
    // S = scale * Q K^T + terms
    Fragment<Keys> scores = multiply_keys(stage);
    const float scale = p_.scale;
    scores.for_each([&](int row, int n, float& x) {
      x = IsCareful && terms_(row, n) == -kInfinity ? -kInfinity : fmaf(x, scale, terms_(row, n));
    });

    // P = exp(S - m)
    RowStats stats[2] = {{row_max(scores, 0)}, {row_max(scores, 1)}};
    const float tops[2] = {stats[0].max == -kInfinity ? 0 : stats[0].max,
                           stats[1].max == -kInfinity ? 0 : stats[1].max};
    const float offsets[2] = {fmaf(-tops[0], kLog2E, kLift), fmaf(-tops[1], kLog2E, kLift)};
    if (!IsCareful &&
        __any_sync(kWholeWarp, fmaxf(fabsf(offsets[0]), fabsf(offsets[1])) > kLargeOffset))
      return false;
    scores.for_each([&](int row, int, float& x) {
      x = fast_exp2(IsCareful ? fmaf(x - tops[row], kLog2E, kLift) : fmaf(x, kLog2E, offsets[row]));
    });
    constexpr float kUnlift = 1.0F / (1 << kLift);
    stats[0].sum = quad_sum(lane_sum(scores, 0)) * kUnlift;
    stats[1].sum = quad_sum(lane_sum(scores, 1)) * kUnlift;
    Operand<T, Keys> probs;
    probs.assign(scores);

    // O = P V
    Fragment<Channels> output{};
    if constexpr (IsCareful) mark_seen_non_finite(output, stage);
    for_each_value_pair(stage, [&](int key, int channel, uint32_t first, uint32_t second) {
      multiply_add<T>(&output.values[channel / 2], &probs.pairs[key / 4],
                      IsCareful ? first & ~not_finite(first) : first,
                      IsCareful ? second & ~not_finite(second) : second);
    });
    if (!IsCareful && may_be_spoiled(output, stats, false)) return false;

    const Row rows[2] = {row_of(item, 0), row_of(item, 1)};
    Normalizer normalizers[2] = {Normalizer(stats[0]), Normalizer(stats[1])};
    if (p_.sinks || p_.lse) {
      FOVEAL_UNROLL
      for (int row = 0; row < 2; ++row) {
        normalizers[row] = Normalizer(p_, item.head, stats[row]);
        if (p_.lse && rows[row].exists && first_column() == 0)
          store(p_.lse.at(item.sequence, rows[row].query, item.head), normalizers[row].lse());
      }
    }
    std::byte* const first = p_.out.row({item.sequence, 0}, item.head);
    FOVEAL_UNROLL
    for (int row = 0; row < 2; ++row) {
      store_row<T>(output, row, normalizers[row].factor * kUnlift,
                   first + rows[row].query * p_.out.token_stride, rows[row].exists ? p_.dv : 0);
    }
    return true;
  }

  FOVEAL_DEVICE Fragment<Keys> multiply_keys(int stage) const {
    const int lane = lane_index();
    const uint32_t queries =
        queries_at(stage) + (first_row_ + lane % 16) * kRowBytes + lane / 16 * 16;
    const uint32_t keys =
        keys_at(stage) + (lane / 16 * 8 + lane % 8) * kRowBytes + lane / 8 % 2 * 16;
    Fragment<Keys> dots{};
    FOVEAL_UNROLL
    for (int channel = 0; channel < Channels; channel += 16) {
      uint32_t q[4];
      load_matrices(q, queries + 2 * channel);
      FOVEAL_UNROLL
      for (int key = 0; key < Keys; key += 16) {
        uint32_t k[4];
        load_matrices(k, keys + key * kRowBytes + 2 * channel);
        multiply_add<T>(&dots.values[key / 2], q, k[0], k[1]);
        multiply_add<T>(&dots.values[key / 2 + 4], q, k[2], k[3]);
      }
    }
    return dots;
  }

  /// Calls `visit(key, channel, first, second)` with the right operand for 16 keys by 8 channels.
  template <class Visit>
  FOVEAL_DEVICE void for_each_value_pair(int stage, Visit visit) const {
    const uint32_t values =
        values_at(stage) + lane_index() % 16 * kRowBytes + lane_index() / 16 * 16;
    FOVEAL_UNROLL
    for (int key = 0; key < Keys; key += 16) {
      FOVEAL_UNROLL
      for (int channel = 0; channel < Channels; channel += 16) {
        uint32_t v[4];
        load_transposed(v, values + key * kRowBytes + 2 * channel);
        visit(key, channel, v[0], v[1]);
        visit(key, channel + 8, v[2], v[3]);
      }
    }
  }

  /// All ones in each half of a pair that is NaN or infinite.
  FOVEAL_DEVICE static uint32_t not_finite(uint32_t pair) {
    constexpr uint32_t kExponents = kIsHalf ? 0x7C007C00U : 0x7F807F80U;
    return __vcmpeq2(pair & kExponents, kExponents);
  }

  /// Puts NaN into a zeroed output where its row sees a value that is not finite.
  FOVEAL_DEVICE void mark_seen_non_finite(Fragment<Channels>& output, int stage) const {
    Fragment<Keys> is_seen = terms_;
    is_seen.for_each([](int, int, float& x) { x = x == -kInfinity ? 0 : 1; });
    Operand<T, Keys> seen;
    seen.assign(is_seen);
    const uint32_t ones = pack<T>(1, 1);
    for_each_value_pair(stage, [&](int key, int channel, uint32_t first, uint32_t second) {
      multiply_add<T>(&output.values[channel / 2], &seen.pairs[key / 4], not_finite(first) & ones,
                      not_finite(second) & ones);
    });
    output.for_each([](int, int, float& x) { x = x > 0 ? nanf("") : 0; });
  }

  const BatchedArguments& args_;
  const Problem& p_;
  const uint32_t memory_;
  const int first_row_;
  /// What is added to the warp's scores, and -inf at hidden keys.
  Fragment<Keys> terms_;
};

template <class T, int Keys, int Channels>
__global__ void __launch_bounds__(kBatchedWarps* kWarpSize, BatchedShape{Keys, Channels}.blocks())
    batched_kernel(const __grid_constant__ BatchedArguments args) {
  extern __shared__ __align__(16) std::byte memory[];
  await_previous_kernel();
  Batched<T, Keys, Channels>(args, shared_address(memory)).run();
  if (warp_index() == 0) report_layout_faults(args.problem, blockIdx.x, gridDim.x, args.fault_flag);
}

template <class T, int Keys, int Channels>
const void* kernel_if_built() {
  if constexpr (!FOVEAL_SAMPLE_KERNELS || (std::is_same_v<T, BFloat> && Keys + Channels == 64)) {
    return reinterpret_cast<const void*>(batched_kernel<T, Keys, Channels>);
  }
  return nullptr;
}

template <class T, int Keys>
const void* kernel_with(int channels) {
  if (channels == 32) return kernel_if_built<T, Keys, 32>();
  return channels == 64 ? kernel_if_built<T, Keys, 64>() : kernel_if_built<T, Keys, 128>();
}

template <class T>
const void* kernel_with(BatchedShape shape) {
  return shape.keys == 32 ? kernel_with<T, 32>(shape.channels) : kernel_with<T, 64>(shape.channels);
}

}  // namespace

const void* batched_kernel_for(DType dtype, BatchedShape shape) {
  return dtype == DType::f16 ? kernel_with<Half>(shape) : kernel_with<BFloat>(shape);
}

}  // namespace foveal::cuda::sm80
