// Hopper's kernel for few rows over a long cache, which is bound by memory. Each warp streams its
// own keys and channels through a ring of its own, and multiplies them with mma.sync:
//
//                      channels 0..127   128..255       a team, for one key head
//     keys 0..n        warp 0            warp 1         S is summed across each row of warps,
//     keys n..2n       warp 2            warp 3         and O is joined down each column
#include "cuda/sm90/stream/attention.cuh"

namespace foveal::cuda::sm90::stream {
namespace {

/// Waits for the previous kernel, and forgets what was read before it ended.
FOVEAL_DEVICE void await_inputs() {
  await_previous_kernel();
  asm volatile("fence.acquire.gpu;" ::: "memory");
}

/// The last threads, which have the least to do, check lengths and offsets. Pages are checked as
/// they are read, so this search starts past the last of them.
FOVEAL_DEVICE void report_length_faults(const Arguments& args) {
  const int threads = static_cast<int>(gridDim.x * blockDim.x);
#pragma unroll 1
  for (int64_t index = (gridDim.x - 1 - blockIdx.x) * blockDim.x + threadIdx.x;
       index < args.problem.batch; index += threads) {
    report(find_layout_fault(args.problem, static_cast<int>(index), {.index = kMaxCount}),
           args.schedule.fault_flag);
  }
}

template <class C>
__global__ void __maxnreg__(C::kShape.registers())
    stream_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(128) std::byte memory[];
  const Role role(args.teams);
  Attention<C> attention(args, role, memory);
  prefetch_arguments(args, role.warp, args.teams.block_warps());
  // A block's shared memory may be written only once it has started.
  if (args.cluster_bits > 0) sync_cluster();

    // The early walk may see lengths and pages that are still being written. It only fills caches.
#pragma unroll 1
  for (bool is_early = args.prefetches;; is_early = false) {
    if (!is_early) await_inputs();
    Job job{};
    for (Walk<!C::kShape.is_latent> walk(args, role); walk.next(job, !is_early);) {
      if (is_early) {
        attention.prefetch(job);
        break;
      }
      attention.run(job);
    }
    if (!is_early) break;
  }

  const Problem& p = args.problem;
  if (p.q_offsets && (args.schedule.splits == 1 || args.cluster_bits > 0)) {
    const int warps = args.teams.block_warps();
    zero_padding(p, static_cast<int>(blockIdx.x) * warps + role.warp,
                 static_cast<int>(gridDim.x) * warps);
  }
  if (p.is_ragged()) report_length_faults(args);
}

template <class T, int Index>
const void* search(int shape) {
  if constexpr (Index == kShapes.size()) {
    return nullptr;
  } else {
    constexpr bool kIsBFloat = std::is_same_v<T, BFloat>;
    constexpr bool kIsSample = kIsBFloat && kShapes[Index].format == Format::ds_mla;
    if constexpr ((kIsBFloat || kShapes[Index].format != Format::ds_mla) &&
                  (kIsSample || !FOVEAL_SAMPLE_KERNELS)) {
      if (shape == Index) return reinterpret_cast<const void*>(stream_kernel<Config<T, Index>>);
    }
    return search<T, Index + 1>(shape);
  }
}

}  // namespace

const void* find_kernel(int shape, DType dtype) {
  return dtype == DType::f16 ? search<Half, 0>(shape) : search<BFloat, 0>(shape);
}

}  // namespace foveal::cuda::sm90::stream
