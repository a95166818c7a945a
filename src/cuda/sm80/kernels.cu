// The portable kernel, and the part of its instantiations that FOVEAL_PART names.
#include "cuda/schedule/faults.cuh"
#include "cuda/schedule/tile_walk.cuh"
#include "cuda/sm80/attention.cuh"

namespace foveal::cuda::sm80 {

template <class C>
__global__ void __maxnreg__(C::kRegisters)
    attention_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(128) std::byte memory[];
  const bool works_alone = (C::kIsFixed ? C::kWarps : args.worker_warps) == 1;
  const int block_workers = works_alone ? static_cast<int>(blockDim.x) / kWarpSize : 1;
  const int worker_in_block = works_alone ? warp_index() : 0;
  const int warp = works_alone ? 0 : warp_index();
  const int worker = static_cast<int>(blockIdx.x) * block_workers + worker_in_block;
  Pipeline<C> pipeline(args, memory + worker_in_block * args.worker_bytes, warp);
  await_previous_kernel();
  if (worker >= args.schedule.workers) return;

  TileWalk<C::Blocks::kCanSkip ? Walk::skips_blocks : Walk::plain> walk(args.problem, args.schedule,
                                                                        worker);
  while (true) {
    pipeline.sync();
    if (warp == 0) {
      Tile tile = pipeline.tile();
      if (!walk.next(tile)) tile.blocks = 0;
      __syncwarp();
      if (lane_index() == 0) pipeline.tile() = tile;
    }
    pipeline.sync();
    if (uniform(pipeline.tile().blocks) == 0) break;
    Attention<C>(args, pipeline).run();
  }

  if (warp == 0)
    report_layout_faults(args.problem, worker, args.schedule.workers, args.schedule.fault_flag);
}

namespace {

template <class T, int Index, bool Drops>
const void* kernel_if_built() {
  constexpr bool kIsSample = (Index == 0 && std::is_same_v<T, BFloat>) || Index == (Drops ? 4 : 3);
  if constexpr ((!Drops || has_dropout_kernel(Index)) && (kIsSample || !FOVEAL_SAMPLE_KERNELS)) {
    return reinterpret_cast<const void*>(attention_kernel<Config<T, Index, Drops>>);
  } else {
    return nullptr;
  }
}

template <int Index, bool Drops>
const void* search(int shape, DType dtype) {
  if constexpr (Index >= kShapes.size()) {
    return nullptr;
  } else {
    if (shape != Index) return search<Index + FOVEAL_SM80_PARTS, Drops>(shape, dtype);
    if constexpr (kShapes[Index].math == Math::split) {
      return kernel_if_built<float, Index, Drops>();
    } else {
      return dtype == DType::f16 ? kernel_if_built<Half, Index, Drops>()
                                 : kernel_if_built<BFloat, Index, Drops>();
    }
  }
}

}  // namespace

template <int Part>
const void* find_kernel(int shape, DType dtype, bool drops) {
  return drops ? search<Part, true>(shape, dtype) : search<Part, false>(shape, dtype);
}

template const void* find_kernel<FOVEAL_PART>(int, DType, bool);

}  // namespace foveal::cuda::sm80
