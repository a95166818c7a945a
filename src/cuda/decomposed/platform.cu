// The decomposed route on CUDA.
#include "cuda/backend.hpp"
#include "cuda/decomposed/route.hpp"
#include "cuda/runtime/runtime.hpp"
#include "decomposed/cta.hpp"
#include "decomposed/platform.hpp"

namespace foveal::cuda {
namespace {

using namespace decomposed;

struct Threads {
  __device__ static float exchange(float x, int distance) {
    return __shfl_xor_sync(~0U, x, distance);
  }
  __device__ static void sync() { __syncthreads(); }
};

template <class AnyJob>
__global__ void __launch_bounds__(kMostThreads) job_kernel(const __grid_constant__ AnyJob job) {
  __shared__ float partials[kMostGroups];
  job.run(Cta<Threads>{{},
                       static_cast<int>(blockIdx.x),
                       static_cast<int>(threadIdx.x),
                       static_cast<int>(blockDim.x),
                       partials});
}

template <class AnyJob>
void launch_job(const AnyJob& job, const Context& context) {
  void* argument = const_cast<AnyJob*>(&job);
  check(cudaLaunchKernel(reinterpret_cast<const void*>(job_kernel<AnyJob>), dim3(job.ctas()),
                         dim3(job.threads()), &argument, 0,
                         static_cast<cudaStream_t>(context.stream)),
        "launch a kernel");
}

class CudaPlatform final : public Platform {
  [[nodiscard]] const Backend& backend() const override { return cuda::backend(); }

  [[nodiscard]] Refusal absent(Device device) const override {
    if (Refusal reason = cuda::absent(device)) return reason;
    if (gpu(device).architecture >= FOVEAL_OLDEST_ARCHITECTURE) return std::nullopt;
    return "this build has no kernels for so old a GPU";
  }

  /// Measured on an H100, and scaled by what data sheets give for a multiprocessor of the others.
  [[nodiscard]] Rates rates(Device device) const override {
    const Gpu& found = gpu(device);
    const double tensor = found.architecture / 10 == 9 || found.architecture / 10 == 10 ? 5e12
                          : found.architecture == 80                                    ? 2.2e12
                                                                                        : 0.9e12;
    return {found.memory_rate, tensor * found.multiprocessors, 0.35e12 * found.multiprocessors};
  }

  void with_device(Device device, const std::function<void()>& work) const override {
    const DeviceScope scope(device);
    work();
  }

  void launch(const Job& job, Device /*device*/, const Context& context) const override {
    std::visit([&](const auto& any) { launch_job(any, context); }, job);
  }

  [[nodiscard]] std::unique_ptr<GemmLibrary> open_library() const override {
    return open_cublaslt();
  }
};

const Platform& platform() {
  static const CudaPlatform instance;
  return instance;
}

}  // namespace

Route decomposed_route() {
  return route_on<platform>("cuda.decomposed",
                            "cuBLASLt GEMMs around a softmax: dense inputs of any head size",
                            Evidence::hardware);
}

}  // namespace foveal::cuda
