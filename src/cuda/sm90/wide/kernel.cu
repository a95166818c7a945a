// Hopper's kernel for head sizes above 256, such as MLA's. One warpgroup computes S and the
// softmax, and hands P through shared memory to two that hold half of O's channels each:
//
//     producer        | load j+1        | load j+2        |
//     scorer          | QK(j) softmax   | QK(j+1) softmax |
//     accumulator 0   | PV(j-1), 0..255 | PV(j), 0..255   |
//     accumulator 1   | PV(j-1), 256..  | PV(j), 256..    |
#include "cuda/sm90/wide/accumulator.cuh"
#include "cuda/sm90/wide/scorer.cuh"

namespace foveal::cuda::sm90::wide {
namespace {

constexpr int kThreads = (2 + kHalves) * kWarpgroupThreads;
constexpr int kProducerRegisters = 56;
constexpr int kScorerRegisters = 104;
constexpr int kAccumulatorRegisters = 176;
static_assert((kProducerRegisters + kScorerRegisters + kHalves * kAccumulatorRegisters) *
                  kWarpgroupThreads <=
              65536);
static_assert(sizeof(Storage) <= kSharedLimit);

template <class T, Loads Kind, Extras With>
__global__ void __launch_bounds__(kThreads, 1)
    wide_kernel(const __grid_constant__ WideArguments args) {
  constexpr bool kTransforms = With == Extras::transforms;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Storage*>(memory);

  const int warp = warp_index();
  if (warp == 2 && elected()) shared.init(args.cluster_size, Kind != Loads::boxes);
  if (warp == 1 && elected()) {
    prefetch_map(args.q);
    prefetch_map(args.k);
    prefetch_map(args.v);
  }
  arrive_in_cluster();
  if (Kind == Loads::boxes && warp == kWarpgroupWarps && args.cluster_size == 1)
    prefetch_first_keys(args, kKeys, !args.shares_values);
  // Warp 0 finds the first tile meanwhile.
  if (warp != 0) {
    await_cluster();
    await_previous_kernel();
  }

  if (warp < kWarpgroupWarps) {
    shrink_registers<kProducerRegisters>();
    if (warp == 0) {
      draw_tiles<Kind != Loads::boxes, With == Extras::shares_prefixes>(args, shared);
      report_layout_faults(args.source, blockIdx.x, gridDim.x, args.schedule.fault_flag);
      report_unusable_scale(args.source.out, args.schedule.fault_flag);
    } else {
      for_each_load(args, shared, [&](const Load& load) {
        if constexpr (Kind == Loads::mixed_rows) {
          gather_mixed_rows(args, shared, load, warp - 1);
        } else if constexpr (Kind == Loads::fp8_rows) {
          gather_fp8_rows(args, shared, load, warp - 1);
        } else if constexpr (Kind == Loads::rows) {
          gather_rows(args, shared, load, warp - 1);
        } else if (load.issuer() == warp - 1) {
          Boxes(args, shared, load).copy();
        }
      });
    }
  } else if (warp < 2 * kWarpgroupWarps) {
    shrink_registers<kScorerRegisters>();
    Scorer<T, Kind, kTransforms>(args, shared, warp - kWarpgroupWarps).run();
  } else {
    grow_registers<kAccumulatorRegisters>();
    if (kTransforms && warp == 2 * kWarpgroupWarps && args.problem.out.swizzled_columns != 0) {
      clear_scale_padding(args.problem.out, blockIdx.x * kWarpSize + lane_index(),
                          gridDim.x * kWarpSize);
    }
    Accumulator<T, Kind, kTransforms>(args, shared, warp - 2 * kWarpgroupWarps).run();
  }
}

template <class T, Loads Kind, Extras With>
const void* kernel_if_built() {
  constexpr bool kIsBFloat = std::is_same_v<T, BFloat>;
  constexpr bool kExists = Kind == Loads::mixed_rows ? kIsBFloat && With != Extras::shares_prefixes
                           : Kind == Loads::fp8_rows ? With != Extras::transforms
                                                     : true;
  constexpr bool kIsSample = kIsBFloat && (With == Extras::none || Kind == Loads::boxes);
  if constexpr (kExists && (kIsSample || !FOVEAL_SAMPLE_KERNELS)) {
    return reinterpret_cast<const void*>(wide_kernel<T, Kind, With>);
  } else {
    return nullptr;
  }
}

template <class T, Loads Kind>
const void* kernel_of(Extras extras) {
  if (extras == Extras::transforms) return kernel_if_built<T, Kind, Extras::transforms>();
  return extras == Extras::none ? kernel_if_built<T, Kind, Extras::none>()
                                : kernel_if_built<T, Kind, Extras::shares_prefixes>();
}

template <class T>
const void* kernel_of(Loads loads, Extras extras) {
  if (loads == Loads::mixed_rows) return kernel_of<T, Loads::mixed_rows>(extras);
  if (loads == Loads::fp8_rows) return kernel_of<T, Loads::fp8_rows>(extras);
  return loads == Loads::rows ? kernel_of<T, Loads::rows>(extras)
                              : kernel_of<T, Loads::boxes>(extras);
}

}  // namespace

Kernel find_kernel(DType dtype, Loads loads, Extras extras) {
  return {dtype == DType::bf16 ? kernel_of<BFloat>(loads, extras) : kernel_of<Half>(loads, extras),
          kThreads, sizeof(Storage)};
}

}  // namespace foveal::cuda::sm90::wide
