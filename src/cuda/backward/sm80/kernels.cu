// The portable backward kernel. A thread block owns a tile of keys, 16 to a warp, and keeps their
// dK and dV in registers while it walks the queries. Heads wider than a tile's channels go in
// chunks: each has its own tile, which computes S and dP over all of them.
#include "cuda/backward/results.cuh"
#include "cuda/backward/sm80/kernels.hpp"
#include "cuda/backward/sm80/products.cuh"

namespace foveal::cuda::backward::sm80 {
namespace {

template <class Element, int Width, int Keys, Scores Kind>
struct Config {
  using T = Element;
  static constexpr int kWidth = Width;
  static constexpr int kKeys = Keys;
  static constexpr int kQueries = Keys / 2;
  static constexpr int kThreads = Keys / 16 * kWarpSize;
  static constexpr Scores kScores = Kind;
};

template <class C>
struct Storage {
  template <int Tokens, int Channels>
  using Array = PaddedTile<typename C::T, Tokens, Channels>;

  struct Stage {
    Array<C::kQueries, C::kWidth> queries;
    Array<C::kQueries, C::kWidth> d_outs;
    float log2_sums[C::kQueries];
    float deltas[C::kQueries];
    Step step;
  };

  Array<C::kKeys, C::kWidth> keys;
  Array<C::kKeys, C::kWidth> values;
  Array<C::kKeys, C::kQueries> d_scores;
  Stage stages[2];
  Tile tile;
  int ticket;
};

template <class C>
class Worker {
 public:
  FOVEAL_DEVICE Worker(const Job& job, Storage<C>& shared)
      : job_(job), p_(job.problem), shared_(shared), tile_(shared.tile) {}

  FOVEAL_DEVICE void run_tile() {
    Walk<Axis::keys, C::kQueries, C::kKeys> walk(job_, tile_);
    const Step first = walk.take();
    fetch_keys<C::kThreads>(shared_.keys, shared_.values, p_, tile_.sequence, first, tile_.chunk);
    if (threadIdx.x == 0) shared_.stages[0].step = first;
    fetch(shared_.stages[0], first);
    d_k_.clear();
    d_v_.clear();
    await_stage();
    for (int n = 0;; n ^= 1) {
      Stage& stage = shared_.stages[n];
      const bool ends_tile = !walk;
      Stage& next = shared_.stages[n ^ 1];
      if (!ends_tile) {
        const Step coming = walk.take();
        if (threadIdx.x == 0) next.step = coming;
        if (!fetches_late()) fetch(next, coming);
      }
      step(stage, [&] {
        if (!ends_tile && fetches_late()) fetch(next, next.step);
      });
      await_stage();
      // The same thread is the next to write this step's place.
      if (threadIdx.x == 0 && !stage.step.is_last_turn)
        end_turn(turns_of(stage.step), stage.step.turn);
      if (ends_tile) break;
    }
    finish_keys<T, C::kWidth>(job_, tile_, OfKeys::k, first_row_, d_k_);
    finish_keys<T, C::kWidth>(job_, tile_, OfKeys::v, first_row_, d_v_);
  }

 private:
  using T = typename C::T;
  using Stage = typename Storage<C>::Stage;
  /// A warp's part of dQ is 16 queries by half of the channels.
  static constexpr int kShare = C::kWidth / 2;

  /// Half of the warps start their copies in the middle of a step. Then each half does so under the
  /// other's products.
  FOVEAL_DEVICE bool fetches_late() const { return first_row_ >= C::kKeys / 2; }

  template <class Midway>
  FOVEAL_DEVICE void step(Stage& stage, Midway midway) {
    const Step& step = stage.step;
    // In another warp than the one that ends the last turn, so that their waits overlap.
    if (threadIdx.x == kWarpSize) await_turn(turns_of(step), step.turn);
    Fragment<C::kQueries> scores;
    Fragment<C::kQueries> gradients;
    scores.clear();
    gradients.clear();
    multiply(stage, scores, gradients);  // S^T = K Q^T, dP^T = V dO^T

    // P = exp(S - lse), dS = P (dP - delta)
    Patch<T, Axis::keys, C::kQueries>(job_, tile_.sequence, step, first_row_)
        .template differentiate<C::kScores>(scores, gradients, stage.log2_sums, stage.deltas);
    Weights<T, C::kQueries> probs;
    Weights<T, C::kQueries> d_scores;
    probs.assign(scores);
    probs.add_weighted(d_v_, stage.d_outs);  // dV += P^T dO
    d_scores.assign(gradients);
    d_scores.write(shared_.d_scores, first_row_);
    __syncthreads();
    midway();

    const int warp = first_row_ / 16;
    auto& earlier = reinterpret_cast<Spill<kShare>*>(
        job_.query_sums + sum_index(step) * kSpanQueries * C::kWidth)[warp];
    Fragment<kShare> d_q;
    d_q.clear();
    if (step.turn > 0) earlier.read(d_q, [](float& x, float sum) { x = sum; });
    d_scores.add_weighted(d_k_, stage.queries);  // dK += dS^T Q

    add_query_gradient(d_q, warp / 2 * 16, warp % 2 * kShare);  // dQ += dS K
    if (step.is_last_turn) {
      write_gradient<T>(
          job_, d_q,
          query_target<T>(p_, tile_.sequence, step.head, step.first_query + warp / 2 * 16,
                          tile_.chunk * C::kWidth + warp % 2 * kShare));
    } else {
      earlier.write(d_q);
    }
  }

  FOVEAL_DEVICE void add_query_gradient(Fragment<kShare>& d_q, int first_query,
                                        int first_channel) const {
    constexpr int kRun = 32;
    FOVEAL_UNROLL
    for (int run = 0; run < C::kKeys / kRun; ++run) {
      Weights<T, kRun> d_scores;
      d_scores.read_transposed(shared_.d_scores.template part<kRun>(run), first_query);
      d_scores.add_weighted(d_q, shared_.keys.template part<kRun>(run), first_channel);
    }
  }

  /// Leaves the tile's own chunk of every operand in shared memory.
  FOVEAL_DEVICE void multiply(Stage& stage, Fragment<C::kQueries>& scores,
                              Fragment<C::kQueries>& gradients) {
    const int chunks = C::kScores == Scores::general ? job_.deal.chunks : 1;
    const bool is_careful = C::kScores == Scores::general && job_.is_careful;
#pragma unroll 1
    for (int n = 1; n <= chunks; ++n) {
      if (chunks > 1 || is_careful) load_chunk(stage, (tile_.chunk + n) % chunks);
      add_dots(scores, shared_.keys, first_row_, stage.queries);
      add_dots(gradients, shared_.values, first_row_, stage.d_outs);
    }
    if (!is_careful) return;
    // From here on these meet zeros for what is hidden. A NaN that counts is in the weights.
    __syncthreads();
    shared_.keys.template clear_non_finite<C::kThreads>();
    stage.queries.template clear_non_finite<C::kThreads>();
    stage.d_outs.template clear_non_finite<C::kThreads>();
    __syncthreads();
  }

  FOVEAL_DEVICE void load_chunk(Stage& stage, int chunk) {
    const Sequence& s = tile_.sequence;
    __syncthreads();
    fetch_keys<C::kThreads>(shared_.keys, shared_.values, p_, s, stage.step, chunk);
    fetch_queries<C::kThreads>(stage.queries, stage.d_outs, p_, s, stage.step, chunk);
    commit_copies();
    await_stage();
  }

  FOVEAL_DEVICE void fetch(Stage& stage, const Step& step) {
    if (C::kScores != Scores::general || job_.deal.chunks == 1) {
      fetch_queries<C::kThreads>(stage.queries, stage.d_outs, p_, tile_.sequence, step, 0);
    }
    if (const int row = threadIdx.x * 4; row < C::kQueries) {
      const auto copy = [&](float* to, const float* from) {
        cuda::sm80::copy_async<16>(shared_address(to + row),
                                   reinterpret_cast<const std::byte*>(from + step.row + row));
      };
      copy(stage.log2_sums, job_.log2_sums);
      copy(stage.deltas, job_.deltas);
    }
    commit_copies();
  }

  /// Each chunk has its own sums, in spans.
  FOVEAL_DEVICE int64_t sum_index(const Step& step) const {
    return int64_t{tile_.chunk} * p_.heads * job_.spans() + step.row / kSpanQueries;
  }
  FOVEAL_DEVICE int* turns_of(const Step& step) const {
    return job_.deal.query_turns + sum_index(step);
  }
  FOVEAL_DEVICE static void await_stage() {
    await_copies<0>();
    __syncthreads();
  }

  const Job& job_;
  const BackwardProblem& p_;
  Storage<C>& shared_;
  const Tile& tile_;
  const int first_row_ = warp_index() * 16;

  Fragment<C::kWidth> d_k_;
  Fragment<C::kWidth> d_v_;
};

template <class C>
__global__ void __launch_bounds__(C::kThreads)
    backward_kernel(const __grid_constant__ Arguments args) {
  const Job& job = args.job;
  extern __shared__ __align__(16) std::byte memory[];
  auto& shared = *reinterpret_cast<Storage<C>*>(memory);
  await_previous_kernel();
  if (job.flags->has_bad_layout || (job.is_careful && !job.flags->is_spoiled)) return;
  while (true) {
    __syncthreads();
    if (threadIdx.x == 0) {
      shared.ticket = atomicAdd(job.deal.next_ticket, 1);
      if (shared.ticket < job.deal.tickets()) shared.tile = tile_of(job, shared.ticket);
    }
    __syncthreads();
    if (shared.ticket >= job.deal.tickets()) return;
    if (shared.tile.first_token < shared.tile.sequence.keys) Worker<C>(job, shared).run_tile();
  }
}

template <class T, int Width, int Keys, Scores Kind>
Kernel kernel_of() {
  using C = Config<T, Width, Keys, Kind>;
  return {.function = reinterpret_cast<const void*>(backward_kernel<C>),
          .threads = C::kThreads,
          .shared_bytes = sizeof(Storage<C>),
          .queries = C::kQueries,
          .keys = Keys,
          .channels = Width,
          .scores = Kind,
          .blocks_per_multiprocessor = 128 / Keys};
}

template <class T>
Kernel search(int channels, Scores kind, int shared_bytes) {
  if constexpr (sizeof(T) == 2 && !FOVEAL_SAMPLE_KERNELS) {
    if (kind == Scores::plain && channels <= 64) return kernel_of<T, 64, 128, Scores::plain>();
    if (kind == Scores::plain && channels <= 128) {
      const Kernel large = kernel_of<T, 128, 128, Scores::plain>();
      return large.shared_bytes <= shared_bytes ? large : kernel_of<T, 128, 64, Scores::plain>();
    }
    if (channels > 64) return kernel_of<T, 128, 64, Scores::general>();
  }
  return kernel_of<T, 64, 64, Scores::general>();
}

}  // namespace

template <DType Type>
Kernel find_kernel(int channels, Scores kind, int shared_bytes) {
  return search<ElementOf<Type>>(channels, kind, shared_bytes);
}

template Kernel find_kernel<DType::FOVEAL_DTYPE>(int, Scores, int);

}  // namespace foveal::cuda::backward::sm80
