// Hopper's backward kernel for head sizes from 129 to 512. One gradient of 64 rows by 256 channels
// fills a warpgroup's registers, so there are two passes, and the warpgroups have different jobs:
//
//                      warpgroup 0                        warpgroup 1
//     over keys        S^T = K Q^T, P, dV += P^T dO       dP^T = V dO^T, dS, dK += dS^T Q
//     over queries     S = Q K^T, P                       dP = dO V^T, dS, dQ += dS K
//
// P goes from the first to the second through shared memory, so the second runs half a step behind.
// Beyond 256 channels, two thread blocks of a cluster take half of them each, and trade their
// shares of S and dP.
#include "cuda/backward/results.cuh"
#include "cuda/backward/sm90/queue.cuh"

namespace foveal::cuda::backward::sm90 {
namespace {

constexpr int kSide = kSlabRows;
constexpr int kStages = 2;
constexpr int kChunk = 256;

template <class Element, int D, int Dv, Scores Kind, Axis Own>
struct Config {
  using T = Element;
  static constexpr int kBlocks = D > kChunk ? 2 : 1;
  static constexpr int kD = D / kBlocks;
  static constexpr int kDv = Dv / kBlocks;
  static constexpr Scores kScores = Kind;
  static constexpr Axis kOwn = Own;
  static constexpr bool kOwnsKeys = Own == Axis::keys;
};

/// What stays for the whole tile, on the side of S or of dP.
template <int Channels>
struct Tiles {
  SharedTile<kSide, Channels> own;

  /// The other block's share of the product. In that of S, P then takes its place.
  Spill<kSide> inbox[kWarpgroupWarps];
};

/// How the operands of S, or of dP, arrive.
struct Feed {
  /// `log2_sums` with S, and `deltas` with dP.
  float terms[kStages][kSide];
  Barrier own_landed;
  Barrier inbox_landed;
  Ring<kStages> ring;
};

template <class C>
struct Storage {
  Tiles<C::kD> of_scores;
  Tiles<C::kDv> of_gradients;
  SharedTile<kSide, C::kD> buffers[2][kStages];
  alignas(16) Feed feeds[2];
  WorkQueue queue;
  Barrier weights_written;
  /// The second warpgroup of the block that this one writes to has emptied its inboxes.
  Barrier inboxes_free;

  /// A step needs its rows for S much longer than those for dP. So the two trade buffers on every
  /// lap, which leaves each load a whole step's time.
  template <int Side>
  FOVEAL_DEVICE auto& streamed(Cursor<kStages> at) {
    return buffers[Side ^ at.parity][at.stage].template part < Side == 0 ? C::kD : C::kDv > (0);
  }

  FOVEAL_DEVICE void init() {
    queue.ring.init(kConsumerWarps + 2);
    for (Feed& feed : feeds) {
      feed.own_landed.init(1);
      feed.inbox_landed.init(kWarpgroupWarps);
    }
    feeds[0].ring.init(kConsumerWarps);
    feeds[1].ring.init(C::kOwnsKeys ? kConsumerWarps : kWarpgroupWarps);
    weights_written.init(kWarpgroupWarps);
    inboxes_free.init(kWarpgroupWarps);
    fence_async_proxy();
  }
};

template <int Side, class C, int Channels>
FOVEAL_DEVICE void load_operands(const Problem& p, Storage<C>& shared, Tiles<Channels>& tiles,
                                 const CUtensorMap& of_queries, const CUtensorMap& of_keys,
                                 const float* terms) {
  WorkQueue& queue = shared.queue;
  Feed& feed = shared.feeds[Side];
  Cursor<kStages> stage_at;
  bool is_first = true;
  for (WorkCursor at; const Work* work = queue.await(at); queue.release(at), is_first = false) {
    const int first_channel = work->tile.chunk * Channels;
    const int kv_head = C::kOwnsKeys ? work->tile.head : work->tile.head / p.group();
    const auto copy = [&](SharedTile<kSide, Channels>& to, bool are_keys, Barrier& landed) {
      copy_rows(to, 0, are_keys ? of_keys : of_queries,
                are_keys ? key_coord(p, *work, kv_head, first_channel)
                         : query_coord(p, *work, first_channel),
                landed);
    };
    shared.feeds[1 - Side].ring.await_empty(stage_at);
    if (elected()) {
      if (is_first) {
        feed.own_landed.arrive_expecting(sizeof(tiles.own));
        copy(tiles.own, C::kOwnsKeys, feed.own_landed);
      }
      Barrier& landed = feed.ring.full[stage_at.stage];
      landed.arrive_expecting(sizeof(tiles.own) + sizeof(feed.terms[0]));
      copy(shared.template streamed<Side>(stage_at), !C::kOwnsKeys, landed);
      copy_in(feed.terms[stage_at.stage], terms + work->step.row, landed);
    }
    stage_at.advance();
  }
}

/// Writes to the same place in the other block of the cluster, and counts on its barrier there.
FOVEAL_DEVICE void send(const Fragment<kSide>& share, Spill<kSide>& inbox, Barrier& landed) {
  const auto in_other = [](uint32_t address) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(1 - rank_in_cluster()));
    return address;
  };
  const uint32_t to = in_other(shared_address(&inbox.quads[0][lane_register()]));
  const uint32_t barrier = in_other(landed.address());
  FOVEAL_UNROLL
  for (int i = 0; i < kSide / 8; ++i) {
    const float* x = &share.values[4 * i];
    asm volatile(
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
        "[%5];" ::"r"(to + static_cast<uint32_t>(i * sizeof(inbox.quads[0]))),
        "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"(barrier)
        : "memory");
  }
}

template <class C>
class Consumer {
 public:
  FOVEAL_DEVICE Consumer(const Job& job, Storage<C>& shared, int warp)
      : job_(job), shared_(shared), warp_(warp) {}

  FOVEAL_DEVICE void run_first() {
    Fragment<C::kDv> d_v;
    const auto find_probs = [&](const Own& patch, Fragment<kSide>& scores) {
      Fragment<kSide> slopes;
      slopes.for_each([](int, int, float& x) { x = 1; });
      patch.template finish_scores<C::kScores>(scores, slopes);
      patch.template exponentiate<C::kScores>(scores, shared_.feeds[0].terms[stage_at_.stage]);
      multiply(slopes, scores);
      hand_on(slopes);
      if constexpr (C::kOwnsKeys && C::kScores == Scores::general) patch.drop(scores, patch.kept());
    };
    if (walk<0, C::kOwnsKeys>(shared_.of_scores, d_v, find_probs) && C::kOwnsKeys) {
      finish_keys<T, kChunk>(job_, shared_.queue.tile, OfKeys::v, warp_ * 16, d_v);
    }
  }

  FOVEAL_DEVICE void run_second() {
    Fragment<C::kD> sums;
    const auto find_d_scores = [&](const Own& patch, Fragment<kSide>& gradients) {
      if constexpr (C::kScores == Scores::general) patch.drop(gradients, patch.kept());
      patch.subtract_deltas(gradients, shared_.feeds[1].terms[stage_at_.stage]);
      multiply_by_weights(gradients);
    };
    if (!walk<1, true>(shared_.of_gradients, sums, find_d_scores)) return;
    const Tile& tile = shared_.queue.tile;
    if constexpr (C::kOwnsKeys) {
      finish_keys<T, kChunk>(job_, tile, OfKeys::k, warp_ * 16, sums);
    } else {
      write_gradient<T>(job_, sums,
                        query_target<T>(job_.problem, tile.sequence, tile.head,
                                        tile.first_token + warp_ * 16, tile.chunk * kChunk));
    }
  }

 private:
  using T = typename C::T;
  using Own = Patch<T, C::kOwn, kSide>;

  /// In each step: the dot products over its own operands, `weigh(patch, dots)`, and if it `Sums`,
  /// the other warpgroup's streamed rows with those weights. Returns whether there is a tile.
  template <int Side, bool Sums, int Depth, int Width, class Weigh>
  FOVEAL_DEVICE bool walk(Tiles<Depth>& own, Fragment<Width>& sums, Weigh weigh) {
    WorkQueue& queue = shared_.queue;
    Feed& feed = shared_.feeds[Side];
    WorkCursor at;
    if (queue.await(at) == nullptr) return false;
    Fragment<kSide> dots;
    feed.own_landed.wait(0);
    // Its own rows stay in registers where the sums leave room, which halves the reads.
    constexpr bool kHolds = Depth / 4 + (Sums ? Width / 2 : 0) <= 128;
    Operand<T, Depth> held;
    FOVEAL_UNROLL
    for (int c = 0; kHolds && c < Depth; c += 16)
      load_matrices(&held.pairs[c / 4], own.own.matrix_address(warp_ * 16, c));
    const auto start_dots = [&](Cursor<kStages> stage) {
      feed.ring.await_full(stage);
      if constexpr (!kHolds) {
        start_scores<T>(dots, own.own, shared_.template streamed<Side>(stage));
      } else {
        start_scores(dots, held, shared_.template streamed<Side>(stage));
      }
    };
    start_dots(stage_at_);
    sums.clear();
    await_product<0>(dots);
    while (true) {
      const Work& work = queue.slots[at.stage];
      const bool ends_tile = uniform(work.step.ends_tile);
      if constexpr (C::kBlocks > 1) add_other_share(dots, own.inbox[warp_], feed.inbox_landed);
      weigh(Own(job_, work.tile.sequence, work.step, warp_ * 16), dots);
      // The second warpgroup needs no such wait: the first had those rows before it wrote P.
      if (Sums && Side == 0) shared_.feeds[1].ring.await_full(stage_at_);
      release(Side);
      Operand<T, kSide> weights;
      if constexpr (Sums) {
        weights.assign(dots);

        start_output<Width>(sums, weights, shared_.template streamed<1 - Side>(stage_at_));
      }
      if (ends_tile) break;
      start_dots(stage_at_.next());
      if constexpr (Sums) {
        await_product<1>(sums);
        release(1 - Side);
      }
      stage_at_.advance();
      parity_ ^= 1;
      queue.release(at);
      queue.ring.await_full(at);
      await_product<0>(dots);
    }
    await_product<0>(sums);
    return true;
  }

  FOVEAL_DEVICE void add_other_share(Fragment<kSide>& dots, Spill<kSide>& inbox, Barrier& landed) {
    shared_.inboxes_free.wait(parity_ ^ 1);
    send(dots, inbox, landed);
    if (elected()) landed.arrive_expecting(sizeof(inbox));
    landed.wait(parity_);
    inbox.add_to(dots);
  }

  FOVEAL_DEVICE void hand_on(const Fragment<kSide>& weights) {
    // In a cluster, the other block has waited for this before it sent its share.
    if constexpr (C::kBlocks == 1) shared_.inboxes_free.wait(parity_ ^ 1);
    shared_.of_scores.inbox[warp_].write(weights);
    __syncwarp();
    if (elected()) shared_.weights_written.arrive();
  }

  FOVEAL_DEVICE void multiply_by_weights(Fragment<kSide>& gradients) {
    shared_.weights_written.wait(parity_);
    shared_.of_scores.inbox[warp_].read(gradients, [](float& x, float weight) { x *= weight; });
    // An arrival in another block can overtake this one's loads.
    if constexpr (C::kBlocks > 1) __threadfence_block();
    __syncwarp();
    if (!elected()) return;
    C::kBlocks == 1 ? shared_.inboxes_free.arrive()
                    : shared_.inboxes_free.arrive_in_block(1 - rank_in_cluster());
  }

  FOVEAL_DEVICE void release(int side) {
    __syncwarp();
    if (elected()) shared_.feeds[side].ring.empty[stage_at_.stage].arrive();
  }

  const Job& job_;
  Storage<C>& shared_;
  const int warp_;
  Cursor<kStages> stage_at_;
  /// Of the step.
  uint32_t parity_ = 0;
};

/// A cluster takes the tile of its number. A part can wait for the one before it, since NVIDIA's
/// GPUs start clusters in that order.
template <class C>
__global__ void __launch_bounds__(kThreads, 1) wide_pass(const __grid_constant__ TmaJob args) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Storage<C>*>(memory);
  const Job& job = args.job;
  const int warp = warp_index();
  if (warp == 0 && elected()) shared.init();
  __syncthreads();
  if constexpr (C::kBlocks > 1) arrive_in_cluster(), await_cluster();
  await_previous_kernel();
  if (job.flags->has_bad_layout) return;
  if (warp < kWarpgroupWarps) {
    Registers<>::for_producers();
    if (warp == 0) {
      WorkCursor at;
      shared.queue.template publish_tile<C::kOwn, kSide, kSide>(at, job, blockIdx.x);
      shared.queue.publish_end(at);
    } else if (warp == 1) {
      load_operands<0>(job.problem, shared, shared.of_scores, args.q, args.k, job.log2_sums);
    } else if (warp == 2) {
      load_operands<1>(job.problem, shared, shared.of_gradients, args.d_out, args.v, job.deltas);
    }
  } else {
    Registers<>::for_consumers();
    Consumer<C> consumer(job, shared, warp % kWarpgroupWarps);
    warp < 2 * kWarpgroupWarps ? consumer.run_first() : consumer.run_second();
  }
  // The other block may still arrive at this one's barriers.
  if constexpr (C::kBlocks > 1) arrive_in_cluster(), await_cluster();
}

template <class T, int D, int Dv, Scores Kind, Axis Own>
Kernel kernel_of() {
  if constexpr (FOVEAL_SAMPLE_KERNELS && (D != 512 || Kind != Scores::plain)) {
    return {};
  } else {
    using C = Config<T, D, Dv, Kind, Own>;
    static_assert(sizeof(Storage<C>) <= kSharedLimit);
    return {.function = reinterpret_cast<const void*>(wide_pass<C>),
            .threads = kThreads,
            .shared_bytes = sizeof(Storage<C>),
            .queries = kSide,
            .keys = kSide,
            .channels = kChunk,
            .scores = Kind,
            .is_persistent = false,
            .cluster = C::kBlocks > 1 ? C::kBlocks : 0,
            .launch = launch_with_maps};
  }
}

template <class T, Scores Kind, Axis Own>
Kernel search(int d, int dv) {
  if constexpr (Kind == Scores::plain) {
    if (d <= 192 && dv <= 128) return kernel_of<T, 192, 128, Kind, Own>();
  }
  return std::max(d, dv) <= kChunk ? kernel_of<T, 256, 256, Kind, Own>()
                                   : kernel_of<T, 512, 512, Kind, Own>();
}

template <class T, Scores Kind>
Kernel search(int d, int dv, bool owns_keys) {
  return owns_keys ? search<T, Kind, Axis::keys>(d, dv) : search<T, Kind, Axis::queries>(d, dv);
}

}  // namespace

template <DType Type>
Kernel wide_kernel(int d, int dv, Scores kind, bool owns_keys) {
  return kind == Scores::plain ? search<ElementOf<Type>, Scores::plain>(d, dv, owns_keys)
                               : search<ElementOf<Type>, Scores::general>(d, dv, owns_keys);
}

template Kernel wide_kernel<DType::FOVEAL_DTYPE>(int, int, Scores, bool);

}  // namespace foveal::cuda::backward::sm90
