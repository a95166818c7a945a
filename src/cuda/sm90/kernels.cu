// The Hopper kernel, and the part of its instantiations that FOVEAL_PART names.
#include "cuda/schedule/faults.cuh"
#include "cuda/sm90/consumer.cuh"
#include "cuda/sm90/fp8_consumer.cuh"
#include "cuda/sm90/fp8_producer.cuh"
#include "cuda/sm90/producer.cuh"
#include "cuda/sm90/slabs.cuh"

namespace foveal::cuda::sm90 {

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1)
    attention_kernel(const __grid_constant__ TmaArguments args) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Storage<C>*>(memory);

  const int warp = warp_index();
  if (warp == 0 && elected()) shared.init();
  if (warp == 1 && elected()) {
    prefetch_map(args.q);
    prefetch_map(args.k);
    prefetch_map(args.v);
    if (C::kStagesOutput) prefetch_map(args.out);
  }
  __syncthreads();
  // Other calls read their arguments while the previous kernel still runs, or are long.
  if (C::kSlabs == 1 && warp > 0 && args.problem.is_ragged())
    prefetch_arguments(args, warp - 1, C::kThreads / kWarpSize - 1);
  if (C::kSlabs == 1 && warp == kWarpgroupWarps + 1) prefetch_first_keys(args, C::kKeys, true);
  if (warp != 0) await_previous_kernel();

  if (warp < kWarpgroupWarps) {
    if constexpr (C::kSlabs > 1) shrink_registers<C::kProducerRegisters>();
    if constexpr (!C::kLoadsCodes) {
      if (warp == 0) draw_tiles(args, shared);
      if (warp == 1 && !args.gathers) load_keys(args, shared);
      if (warp == 2 && !args.gathers) load_values(args, shared);
      if constexpr (C::kFp8 == Fp8::none) {
        if (warp == 1 && args.gathers) gather_blocks<C, true>(args, shared);
        if (warp == 2 && args.gathers) gather_blocks<C, false>(args, shared);
      }
    } else {
      if (warp == 0) draw_and_load(args, shared);
      if (warp == 1 || warp == 2) prepare_blocks(args, shared, warp - 1);
    }
    if (warp == 3) move_slabs(args, shared);
    if (warp == 0)
      report_layout_faults(args.problem, blockIdx.x, gridDim.x, args.schedule.fault_flag);
  } else {
    if constexpr (C::kSlabs > 1) grow_registers<C::kConsumerRegisters>();
    std::conditional_t<C::kFp8 == Fp8::all, Fp8Consumer<C>, Consumer<C>>(args, shared,
                                                                         warp - kWarpgroupWarps)
        .run();
  }
}

namespace {

template <class T, int Index, Scores Kind, Blocks Taken>
Kernel kernel_if_built() {
  constexpr Shape kShape = kShapes[Index];
  constexpr bool kIsBFloat = std::is_same_v<T, BFloat>;
  constexpr bool kIsSample =
      (Index == 0 || (kShape.fp8 != Fp8::none && kShape.d == 128 && kShape.slabs == 3)) &&
      kIsBFloat && Kind == Scores::plain;
  // Fp8 queries give bf16.
  if constexpr (kShape.serves(Kind, Taken) && (kIsBFloat || kShape.fp8 != Fp8::all) &&
                (kIsSample || !FOVEAL_SAMPLE_KERNELS)) {
    using C = Config<T, Index, Kind, Taken>;
    static_assert(sizeof(Storage<C>) <= kSharedLimit);
    return {reinterpret_cast<const void*>(attention_kernel<C>), C::kThreads, sizeof(Storage<C>)};
  } else {
    return {};
  }
}

template <class T, int Index, Blocks Taken>
Kernel search(int shape, Scores kind) {
  if constexpr (Index >= kShapes.size()) {
    return {};
  } else {
    if (shape != Index) return search<T, Index + FOVEAL_SM90_PARTS, Taken>(shape, kind);
    if (kind == Scores::biased) return kernel_if_built<T, Index, Scores::biased, Taken>();
    if (kind == Scores::dropped) return kernel_if_built<T, Index, Scores::dropped, Taken>();
    return kind == Scores::general ? kernel_if_built<T, Index, Scores::general, Taken>()
                                   : kernel_if_built<T, Index, Scores::plain, Taken>();
  }
}

template <class T, int Part>
Kernel search(int shape, Scores kind, Blocks blocks) {
  if (blocks == Blocks::cascaded) return search<T, Part, Blocks::cascaded>(shape, kind);
  return blocks == Blocks::listed ? search<T, Part, Blocks::listed>(shape, kind)
                                  : search<T, Part, Blocks::all>(shape, kind);
}

}  // namespace

template <int Part>
Kernel find_kernel(int shape, DType dtype, Scores kind, Blocks blocks) {
  return dtype == DType::f16 ? search<Half, Part>(shape, kind, blocks)
                             : search<BFloat, Part>(shape, kind, blocks);
}

template Kernel find_kernel<FOVEAL_PART>(int, DType, Scores, Blocks);

}  // namespace foveal::cuda::sm90
