// The bias's gradient on Hopper, for a bias that TMA can bring. A thread block keeps 128 queries by
// 128 keys of the bias in shared memory, and of its gradient in registers.
#include "cuda/backward/bias_sum.cuh"
#include "cuda/backward/sm90/queue.cuh"

namespace foveal::cuda::backward::sm90 {
namespace {

constexpr int kSide = 2 * kSlabRows;
constexpr int kFirstTurnBarrier = 1;

/// A stage holds the operands of one product: Q and K, or dO and V.
template <int Channels>
struct Storage {
  static constexpr int kStages = Channels > 64 ? 2 : 5;

  struct Stage {
    SharedTile<kSlabRows, Channels> of_queries[2];
    SharedTile<kSide, Channels> of_keys;
  };

  SharedTile<kSlabRows, kSide> bias[2];
  Stage stages[kStages];
  /// `log2_sums` with Q, and `deltas` with dO.
  float terms[kStages][kSide];
  WorkQueue queue;
  Ring<kStages> ring;
  Barrier bias_landed;

  FOVEAL_DEVICE void init() {
    queue.ring.init(kConsumerWarps + 1);
    ring.init(kConsumerWarps);
    bias_landed.init(1);
    fence_async_proxy();
  }
};

FOVEAL_DEVICE void find_members(const TmaJob& args, WorkQueue& queue) {
  WorkCursor at;
  for_each_member(args.job, args.bias_sum, [&](const Sequence& s, const Step& step) {
    queue.publish(at, {.sequence = s, .head = step.head / args.job.problem.group()}, step);
  });
  queue.publish_end(at);
}

template <int Channels>
FOVEAL_DEVICE void load_operands(const TmaJob& args, Storage<Channels>& shared) {
  const Problem& p = args.job.problem;
  if (elected()) {
    const auto [sequence, head, query, key] = own_block(args.bias_sum).at;
    shared.bias_landed.arrive_expecting(sizeof(shared.bias));
    copy_slabs(shared.bias, args.bias, {sequence, query * kSide, head, key * kSide},
               shared.bias_landed);
  }
  Cursor<Storage<Channels>::kStages> stage_at;
  for (WorkCursor at; const Work* work = shared.queue.await(at); shared.queue.release(at)) {
    const auto load = [&](const CUtensorMap& of_queries, const CUtensorMap& of_keys,
                          const float* terms) {
      shared.ring.await_empty(stage_at);
      if (elected()) {
        auto& stage = shared.stages[stage_at.stage];
        Barrier& landed = shared.ring.full[stage_at.stage];
        landed.arrive_expecting(sizeof(stage) + sizeof(shared.terms[0]));
        copy_in(shared.terms[stage_at.stage], terms + work->step.row, landed);
        copy_slabs(stage.of_queries, of_queries, query_coord(p, *work), landed);
        copy_tile(stage.of_keys, of_keys, key_coord(p, *work, work->tile.head), landed);
      }
      stage_at.advance();
    };
    load(args.q, args.k, args.job.log2_sums);
    load(args.d_out, args.v, args.job.deltas);
  }
}

template <class T, int Channels>
FOVEAL_DEVICE void sum_members(const TmaJob& args, Storage<Channels>& shared, int warp) {
  const Job& job = args.job;
  const int slab = warp / kWarpgroupWarps;
  Cursor<Storage<Channels>::kStages> stage_at;
  const auto start = [&](Fragment<kSide>& dots, auto at) {
    shared.ring.await_full(at);
    start_scores<T>(dots, shared.stages[at.stage].of_queries[slab],
                    shared.stages[at.stage].of_keys);
  };
  Fragment<kSide> sums;
  sums.clear();
  if (slab == 1) arrive_named<2 * kWarpgroupThreads>(kFirstTurnBarrier);
  shared.bias_landed.wait(0);
  for (WorkCursor at; const Work* work = shared.queue.await(at); shared.queue.release(at)) {
    const Patch<T, Axis::queries, kSide> patch(job, work->tile.sequence, work->step, warp * 16);
    Fragment<kSide> scores;
    Fragment<kSide> gradients;
    start(scores, stage_at);            // S = Q K^T
    start(gradients, stage_at.next());  // dP = dO V^T
    await_product<1>(scores);
    scale_and_add<T>(scores, job.problem.scale, shared.bias[slab], warp * 16 % kSlabRows);
    patch.subtract_maxes(scores);
    // The warpgroups take turns at the exponentials, so that each one's run under the other's rest.
    sync_named<2 * kWarpgroupThreads>(kFirstTurnBarrier + slab);
    patch.template exponentiate<Scores::biased>(scores, shared.terms[stage_at.stage]);
    pin(scores);
    shared.ring.release(stage_at);
    shared.ring.await_full(stage_at);
    arrive_named<2 * kWarpgroupThreads>(kFirstTurnBarrier + 1 - slab);
    await_product<0>(gradients);
    patch.subtract_deltas(gradients, shared.terms[stage_at.stage]);
    multiply(gradients, scores);  // dS = P (dP - delta)
    if (work->step.is_partial) patch.hide(gradients, 0);
    sums.for_each([&](int row, int n, float& x) { x += gradients(row, n); });
    shared.ring.release(stage_at);
  }
  // A bias of -inf hides even a NaN.
  Fragment<kSide> bias;
  bias.clear();
  scale_and_add<T>(bias, 0, shared.bias[slab], warp * 16 % kSlabRows);
  sums.for_each([&](int row, int n, float& x) { x = bias(row, n) == -kInfinity ? 0 : x; });
  write_bias_sums(job.problem, args.bias_sum, sums, warp * 16);
}

template <class T, int Channels>
__global__ void __launch_bounds__(kThreads, 1) bias_gradient(const __grid_constant__ TmaJob args) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Storage<Channels>*>(memory);
  const int warp = warp_index();
  if (warp == 0 && elected()) shared.init();
  __syncthreads();
  await_previous_kernel();
  if (args.job.flags->has_bad_layout) return;
  if (warp < kWarpgroupWarps) {
    Registers<>::for_producers();
    if (warp == 0) find_members(args, shared.queue);
    if (warp == 1) load_operands(args, shared);
  } else {
    Registers<>::for_consumers();
    sum_members<T>(args, shared, warp - kWarpgroupWarps);
  }
}

template <class T, int Channels>
Kernel kernel_of() {
  static_assert(sizeof(Storage<Channels>) <= kSharedLimit);
  return {.function = reinterpret_cast<const void*>(bias_gradient<T, Channels>),
          .threads = kThreads,
          .shared_bytes = sizeof(Storage<Channels>),
          .queries = kSide,
          .keys = kSide,
          .scores = Scores::biased,
          .launch = launch_with_maps};
}

}  // namespace

template <DType Type>
Kernel bias_kernel(int channels) {
  using T = ElementOf<Type>;
  if constexpr (!FOVEAL_SAMPLE_KERNELS) {
    if (channels <= 64) return channels <= 32 ? kernel_of<T, 32>() : kernel_of<T, 64>();
  }
  return kernel_of<T, 128>();
}

template Kernel bias_kernel<DType::FOVEAL_DTYPE>(int);

}  // namespace foveal::cuda::backward::sm90
