// The Blackwell kernel, with a warp for each job. S, P and O live in tensor memory, and S has two
// buffers, so the tensor cores work on one step while the scorers take the softmax of the last:
//
//     issuer    | QK(j) | PV(j-1) | QK(j+1) | PV(j) | QK(j+2) |
//     scorers           |   softmax(j)      |  softmax(j+1)   |
#pragma once

#include "cuda/sm100/gatherer.cuh"
#include "cuda/sm100/issuer.cuh"
#include "cuda/sm100/loaders.cuh"
#include "cuda/sm100/scorer.cuh"

namespace foveal::cuda::sm100 {

template <class C>
__global__ void __launch_bounds__(C::kMostThreads, 1)
    attention_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Storage<C>*>(memory);
  const int warp = warp_index();
  TensorMemory tensor_memory(shared.mailbox, kTensorColumns);
  if (warp == kIssuingWarp) tensor_memory.allocate();
  if (warp == kDrawingWarp && elected()) shared.init(args);
  if (warp == kKeyWarp && elected()) {
    prefetch_map(args.q);
    prefetch_map(args.k);
    prefetch_map(args.v);
  }
  __syncwarp();
  fence_before_sync();
  sync_block();
  fence_after_sync();
  // This admits the next kernel. Any sooner, it could take the columns and then wait for this one.
  if (warp != kDrawingWarp) await_previous_kernel();

  if (warp == kDrawingWarp) {
    draw_tiles(args, shared);
    report_layout_faults(args.source, blockIdx.x, gridDim.x, args.schedule.fault_flag);
    report_unusable_scale(args.source.out, args.schedule.fault_flag);
  } else if (warp == kIssuingWarp) {
    Issuer<C>(args, shared, tensor_memory.address()).run();
  } else if (warp == kKeyWarp || warp == kValueWarp) {
    const bool of_keys = warp == kKeyWarp;
    if (!args.gathers && (of_keys || !args.shares_values)) Loader<C>(args, shared, of_keys).run();
  } else if (warp < C::kFirstGatherer) {
    if (warp == kFirstScorer && args.problem.out.swizzled_columns != 0) {
      clear_scale_padding(args.problem.out, blockIdx.x * kWarpSize + lane_index(),
                          gridDim.x * kWarpSize);
      __syncwarp();
    }
    Scorer<C>(args, shared, tensor_memory.address(), warp - kFirstScorer).run();
  } else if constexpr (C::kCanGather) {
    Gatherer<C>(args, shared, warp - C::kFirstGatherer).run();
  }

  __syncwarp();
  fence_before_sync();
  sync_block();
  fence_after_sync();
  if (warp == kIssuingWarp) tensor_memory.release();
}

template <class T, int ShapeIndex>
Kernel kernel_of(bool gathers) {
  using C = Config<T, ShapeIndex>;
  // With more than half of the shared memory, no second block can come to wait for the columns.
  static_assert(sizeof(Storage<C>) <= kSharedLimit && 2 * sizeof(Storage<C>) > kSharedLimit);
  return {reinterpret_cast<const void*>(attention_kernel<C>),
          gathers ? C::kMostThreads : C::kFirstGatherer * kWarpSize, sizeof(Storage<C>),
          kArchitecture};
}

template <int ShapeIndex>
Kernel find_kernel(DType dtype, bool gathers) {
#if !FOVEAL_SAMPLE_KERNELS
  if (dtype == DType::f16) return kernel_of<Half, ShapeIndex>(gathers);
#endif
  return dtype == DType::bf16 ? kernel_of<BFloat, ShapeIndex>(gathers) : Kernel{};
}

}  // namespace foveal::cuda::sm100
