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
  if (C::kSlabs == 1 && warp == kWarpgroupWarps + 1) prefetch_first_keys(args, C::kKeys, true);
  if (warp != 0) await_previous_kernel();

  if (warp < kWarpgroupWarps) {
    if constexpr (C::kSlabs > 1) shrink_registers<C::kProducerRegisters>();
    if constexpr (C::kFp8 == Fp8::none) {
      if (warp == 0) draw_tiles(args, shared);
      if (warp == 1) load_keys(args, shared);
      if (warp == 2) load_values(args, shared);
    } else {
      if (warp == 0) draw_and_load(args, shared);
      if (warp == 1 || warp == 2) prepare_blocks(args.problem, shared, warp - 1);
    }
    if (warp == 3) move_slabs(args, shared);
  } else {
    if constexpr (C::kSlabs > 1) grow_registers<C::kConsumerRegisters>();
    constexpr int kConsumerWarps = C::kSlabs * kWarpgroupWarps;
    report_layout_faults(args.problem, blockIdx.x * kConsumerWarps + warp - kWarpgroupWarps,
                         gridDim.x * kConsumerWarps, args.schedule.fault_flag);
    std::conditional_t<C::kFp8 == Fp8::all, Fp8Consumer<C>, Consumer<C>>(args, shared,
                                                                         warp - kWarpgroupWarps)
        .run();
  }
}

namespace {

template <class T, int Index, Scores Kind>
Kernel kernel_if_built() {
  constexpr Shape kShape = kShapes[Index];
  constexpr bool kIsBFloat = std::is_same_v<T, BFloat>;
  constexpr bool kIsSample =
      (Index == 0 || kShape.fp8 != Fp8::none) && kIsBFloat && Kind == Scores::plain;
  // Fp8 queries give bf16.
  if constexpr (kShape.serves(Kind) && (kIsBFloat || kShape.fp8 != Fp8::all) &&
                (kIsSample || !FOVEAL_SAMPLE_KERNELS)) {
    using C = Config<T, Index, Kind>;
    static_assert(sizeof(Storage<C>) <= kSharedLimit);
    return {reinterpret_cast<const void*>(attention_kernel<C>), C::kThreads, sizeof(Storage<C>)};
  } else {
    return {};
  }
}

template <class T, int Index>
Kernel search(int shape, Scores kind) {
  if constexpr (Index >= kShapes.size()) {
    return {};
  } else {
    if (shape != Index) return search<T, Index + FOVEAL_SM90_PARTS>(shape, kind);
    if (kind == Scores::biased) return kernel_if_built<T, Index, Scores::biased>();
    return kind == Scores::general ? kernel_if_built<T, Index, Scores::general>()
                                   : kernel_if_built<T, Index, Scores::plain>();
  }
}

}  // namespace

template <int Part>
Kernel find_kernel(int shape, DType dtype, Scores kind) {
  return dtype == DType::f16 ? search<Half, Part>(shape, kind) : search<BFloat, Part>(shape, kind);
}

template Kernel find_kernel<FOVEAL_PART>(int, DType, Scores);

}  // namespace foveal::cuda::sm90
