// Hopper's backward kernel for head sizes up to 128: all three gradients in one pass, with five
// products a step. A tile is 128 keys, of which each consumer warpgroup owns 64.
//
// The second warpgroup starts its dot products after the first, so that each one's exponentials run
// under products of the other. They meet for dQ, which needs the dS of both:
//
//     warpgroup 0   | S dP |    P, dS    | dV dK |  share dS  | dQ | hand on dQ |
//     warpgroup 1          | S dP |    P, dS    | dV dK, share | dQ | hand on dQ |
//
// A product of 64 columns with both operands in shared memory takes all of its bandwidth, and any
// other access waits for the end. So what the exponentials need is in registers before S starts.
#include "cuda/backward/sm90/one_pass_producers.cuh"

namespace foveal::cuda::backward::sm90 {
namespace {

/// A step's flags in a register. A vote makes them uniform without a trip to shared memory.
class Facts {
 public:
  FOVEAL_DEVICE explicit Facts(const Step& step)
      : bits_(step.is_last_turn | step.is_partial << 1 | step.ends_tile << 2 |
              (step.turn > 0) << 3) {}
  FOVEAL_DEVICE bool is_last_turn() const { return has(1); }
  FOVEAL_DEVICE bool is_partial() const { return has(2); }
  FOVEAL_DEVICE bool ends_tile() const { return has(4); }
  FOVEAL_DEVICE bool has_earlier_turns() const { return has(8); }

 private:
  FOVEAL_DEVICE bool has(int bit) const { return __any_sync(kWholeWarp, bits_ & bit); }

  int bits_;
};

template <class C>
class Consumer {
 public:
  FOVEAL_DEVICE Consumer(const Job& job, OnePassStorage<C>& shared, int warp)
      : job_(job), shared_(shared), warp_(warp), slab_(warp / kWarpgroupWarps) {}

  FOVEAL_DEVICE void run() {
    while (shared_.queue.await(work_at_) != nullptr) {
      d_k_.clear();
      d_v_.clear();
      shared_.key_ring.await_full(key_at_);
      for (Facts facts(work().step);; shared_.queue.release(work_at_)) {
        const Facts next = step(facts);
        if (facts.ends_tile()) break;
        facts = next;
      }
      finish_keys<T, C::kChannels>(job_, work().tile, OfKeys::k, warp_ * 16, d_k_);
      finish_keys<T, C::kChannels>(job_, work().tile, OfKeys::v, warp_ * 16, d_v_);
      shared_.queue.release(work_at_);
    }
  }

 private:
  using T = typename C::T;
  using Scored = Fragment<C::kQueries>;
  using Weights = Operand<T, C::kQueries>;
  /// Whether the terms are read before the dot products.
  static constexpr bool kReadsAhead = C::kQueries == 64 && C::kScores == Scores::plain;
  /// Whether dS is stored before the products that use it from registers. Each way gains 2%.
  static constexpr bool kSharesFirst = C::kQueries > 64;
  // Named barriers: warpgroup 0, or 1, has started its dot products, or has shared its dS.
  static constexpr int kFirstStartedBarrier = 1;
  static constexpr int kFirstSharedBarrier = 3;

  /// Returns the facts of the next step, if the tile has one.
  FOVEAL_DEVICE Facts step(Facts facts) {
    auto& own = shared_.key_stages[key_at_.stage];
    auto& stage = shared_.query_stages[query_at_.stage];
    Scored scores;
    Scored gradients;
    shared_.query_ring.await_full(query_at_);
    const auto log2_sums = read_terms(gradients);
    if (slab_ == 1) await_other_start();
    start_scores<T>(scores, own.keys[slab_], stage.queries);                   // S^T = K Q^T
    start_scores<T, kReadsAhead>(gradients, own.values[slab_], stage.d_outs);  // dP^T = V dO^T
    arrive_named<2 * kWarpgroupThreads>(kFirstStartedBarrier + slab_);

    differentiate(facts, scores, gradients, log2_sums);  // P = exp(S - lse), dS = P (dP - delta)
    Weights probs;
    Weights d_scores;
    probs.assign(scores);
    d_scores.assign(gradients);

    if (slab_ == 0) await_other_start();

    if constexpr (kSharesFirst) share(d_scores);
    start_output<C::kChannels>(d_v_, probs, stage.d_outs);      // dV += P^T dO
    start_output<C::kChannels>(d_k_, d_scores, stage.queries);  // dK += dS^T Q
    if constexpr (!kSharesFirst) share(d_scores);
    // Each warpgroup looks ahead where it would otherwise wait.
    Facts next = facts;
    if (slab_ == 0 && !facts.ends_tile()) next = look_ahead();
    sync_named<2 * kWarpgroupThreads>(kFirstSharedBarrier + 1 - slab_);

    Fragment<C::kShare> d_q;
    start_query_gradient(d_q, own.keys);  // dQ = dS K
    await_product<1>(d_k_);
    pin(d_v_);
    shared_.query_ring.release(query_at_);
    if (slab_ == 1 && !facts.ends_tile()) next = look_ahead();
    shared_.sum_ring.await_full(sum_at_);
    await_product<0>(d_q);
    if constexpr (C::kScores == Scores::biased) shared_.bias_ring.release(score_at_);
    if (facts.ends_tile()) shared_.key_ring.release(key_at_);
    hand_on(facts, d_q);
    return next;
  }

  FOVEAL_DEVICE const Work& work() const { return shared_.queue.slots[work_at_.stage]; }
  FOVEAL_DEVICE const auto& terms() const { return shared_.terms[query_at_.stage]; }
  FOVEAL_DEVICE Patch<T, Axis::keys, C::kQueries> patch() const {
    return {job_, work().tile.sequence, work().step, warp_ * 16};
  }

  FOVEAL_DEVICE Facts look_ahead() {
    shared_.queue.ring.await_full(work_at_.next());
    return Facts(shared_.queue.slots[work_at_.next().stage].step);
  }

  /// The other warpgroup has then also finished the last step's dQ, and so reads that dS no more.
  FOVEAL_DEVICE void await_other_start() const {
    sync_named<2 * kWarpgroupThreads>(kFirstStartedBarrier + 1 - slab_);
  }

  /// Returns the `log2_sums`. Reading ahead, it also starts dP from -delta.
  FOVEAL_DEVICE auto read_terms(Scored& gradients) const {
    if constexpr (kReadsAhead) {
      gradients.for_each([](int, int, float& x) { x = -0.0F; });
      patch().subtract_deltas(gradients, terms().deltas);
      pin(gradients);
      return ColumnTerms<C::kQueries>(terms().log2_sums);
    } else {
      return terms().log2_sums;
    }
  }

  template <class Terms>
  FOVEAL_DEVICE void differentiate(Facts facts, Scored& scores, Scored& gradients,
                                   const Terms& log2_sums) {
    if constexpr (C::kScores == Scores::general) {
      await_product<0>(gradients);
      pin(scores);
      patch().template differentiate<C::kScores>(scores, gradients, log2_sums, terms().deltas);
    } else {
      await_product<1>(scores);
      if constexpr (C::kScores == Scores::biased) {
        scale_and_add_bias(scores);
        patch().subtract_maxes(scores);
      }
      patch().template exponentiate<C::kScores>(scores, log2_sums);
      pin(scores);
      // This branch also keeps ptxas from moving the wait for dP ahead of the exponentials.
      if (facts.is_partial()) patch().hide(scores, 0);
      await_product<0>(gradients);
      if constexpr (!kReadsAhead) patch().subtract_deltas(gradients, terms().deltas);
      multiply(gradients, scores);
    }
  }

  /// Where a lane points to move 16 queries of the warp's keys, transposed.
  FOVEAL_DEVICE uint32_t score_address(int first_query, uint32_t lane) const {
    return shared_.d_scores[score_at_.stage][first_query / kSlabRows].piece_address(
               lane % 8 + lane / 16 * 8, warp_ * 16 + lane / 8 % 2 * 8) +
           first_query % kSlabRows * kPanelRowBytes;
  }

  FOVEAL_DEVICE void scale_and_add_bias(Scored& scores) {
    shared_.bias_ring.await_full(score_at_);
    const int lane = lane_register();
    FOVEAL_UNROLL
    for (int query = 0; query < C::kQueries; query += 16) {
      uint32_t pairs[4];
      load_transposed(pairs, score_address(query, lane));
      FOVEAL_UNROLL
      for (int i = 0; i < 8; ++i) {
        const float2 pair = unpack<T>(pairs[i / 2]);
        float& x = scores.values[query / 2 + i];
        x = fmaf(x, job_.problem.scale, i % 2 == 0 ? pair.x : pair.y);
      }
    }
  }

  /// dQ needs the dS of both warpgroups.
  FOVEAL_DEVICE void share(const Weights& d_scores) {
    const int lane = lane_register();
    FOVEAL_UNROLL
    for (int query = 0; query < C::kQueries; query += 16) {
      store_transposed(score_address(query, lane), &d_scores.pairs[query / 4]);
    }
    fence_async_proxy();
    arrive_named<2 * kWarpgroupThreads>(kFirstSharedBarrier + slab_);
  }

  FOVEAL_DEVICE void start_query_gradient(Fragment<C::kShare>& d_q,
                                          const SharedTile<kSlabRows, C::kChannels> (&keys)[2]) {
    const auto& d_scores = shared_.d_scores[score_at_.stage][C::kSplitsQueries ? slab_ : 0];
    const auto keys_from = [&](int key) {
      return keys[key / kSlabRows].token_slice(key % kSlabRows, C::kSplitsQueries ? 0 : slab_);
    };
    using Product = Wgmma<T, C::kShare>;
    begin_product(d_q);
    Product::template issue<true, false>(d_q, d_scores.channel_slice(0), keys_from(0));
    FOVEAL_UNROLL
    for (int key = 16; key < C::kKeys; key += 16) {
      Product::template issue<true, true>(d_q, d_scores.channel_slice(key), keys_from(key));
    }
    end_product();
  }

  FOVEAL_DEVICE void hand_on(Facts facts, Fragment<C::kShare>& d_q) {
    auto& sums = shared_.query_sums[sum_at_.stage][warp_];
    if (!facts.is_last_turn()) {
      sums.write(d_q);

    } else if (facts.has_earlier_turns()) {
      sums.add_to(d_q);
    }
    __syncwarp();
    shared_.sum_ring.release(sum_at_);
    if (!facts.is_last_turn()) return;
    const Step& step = work().step;
    const int query = step.first_query + warp_ * 16 % C::kQueries;
    const int channel = C::kSplitsQueries ? 0 : slab_ * C::kShare;
    write_gradient<T>(
        job_, d_q, query_target<T>(job_.problem, work().tile.sequence, step.head, query, channel));
  }

  const Job& job_;
  OnePassStorage<C>& shared_;
  const int warp_;
  const int slab_;
  WorkCursor work_at_;
  Cursor<C::kKeyStages> key_at_;
  Cursor<C::kQueryStages> query_at_;
  Cursor<C::kScoreStages> score_at_;
  Cursor<kSumStages> sum_at_;
  Fragment<C::kChannels> d_k_;
  Fragment<C::kChannels> d_v_;
};

template <class C>
__global__ void __launch_bounds__(kThreads, 1) one_pass(const __grid_constant__ TmaJob args) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<OnePassStorage<C>*>(memory);
  const int warp = warp_index();
  if (warp == 0 && elected()) shared.init();
  __syncthreads();
  await_previous_kernel();
  if (warp < kWarpgroupWarps) {
    Registers<C::kProducerRegisters>::for_producers();
    if (warp == 0) draw_tiles<C>(args.job, shared.queue);
    if (warp == 1) load_operands(args, shared);
    if (warp >= 2) pass_on_query_sums(args.job, shared, warp - 2);
  } else {
    Registers<C::kProducerRegisters>::for_consumers();
    Consumer<C>(args.job, shared, warp - kWarpgroupWarps).run();
  }
}

template <class T, int Channels, Scores Kind>
Kernel kernel_of() {
  using C = OnePass<T, Channels, Kind>;
  static_assert(sizeof(OnePassStorage<C>) <= kSharedLimit);
  if constexpr (FOVEAL_SAMPLE_KERNELS && (Channels != 128 || Kind != Scores::plain)) {
    return {};
  } else {
    return {.function = reinterpret_cast<const void*>(one_pass<C>),
            .threads = kThreads,
            .shared_bytes = sizeof(OnePassStorage<C>),
            .queries = C::kQueries,
            .keys = C::kKeys,
            .channels = C::kSumChannels,
            .scores = Kind,
            .launch = launch_with_maps};
  }
}

template <class T, Scores Kind>
Kernel search(int channels) {
  if constexpr (Kind != Scores::general) {
    if (channels <= 32) return kernel_of<T, 32, Kind>();
  }
  if constexpr (Kind == Scores::plain) {
    if (channels > 64 && channels <= 96) return kernel_of<T, 96, Kind>();
  }
  return channels <= 64 ? kernel_of<T, 64, Kind>() : kernel_of<T, 128, Kind>();
}

}  // namespace

template <DType Type>
Kernel one_pass_kernel(int channels, Scores kind) {
  using T = ElementOf<Type>;
  if (kind == Scores::biased) return search<T, Scores::biased>(channels);
  return kind == Scores::plain ? search<T, Scores::plain>(channels)
                               : search<T, Scores::general>(channels);
}

template Kernel one_pass_kernel<DType::FOVEAL_DTYPE>(int, Scores);

}  // namespace foveal::cuda::backward::sm90
