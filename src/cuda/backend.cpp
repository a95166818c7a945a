#include "cuda/backend.hpp"

#include <algorithm>
#include <iterator>

#include "core/fail.hpp"
#include "cuda/backward/routes.hpp"
#include "cuda/decomposed/route.hpp"
#include "cuda/ops/operations.hpp"
#include "cuda/ops/qkv_bias.hpp"
#include "cuda/runtime/faults.hpp"
#include "cuda/runtime/memory.hpp"
#include "cuda/runtime/runtime.hpp"
#include "cuda/sm100/routes.hpp"
#include "cuda/sm80/batched.hpp"
#include "cuda/sm80/routes.hpp"
#include "cuda/sm90/routes.hpp"
#include "cuda/timer.hpp"

namespace foveal::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::cuda; }

  [[nodiscard]] std::span<const Route> routes() const override {
    static const std::vector<Route> all = [] {
      std::vector<Route> listed;
#if FOVEAL_WITH_SM90
      listed = {sm90::prefill_route(), sm90::decode_route(), sm90::fp8_route(),
                sm90::wide_route(),    sm90::stream_route(), sm90::copy_route()};
#endif
#if FOVEAL_WITH_SM100
      listed.insert(listed.end(),
                    {sm100::decode_route(), sm100::prefill_route(), sm100::wide_route()});
#endif
      listed.insert(listed.end(), {sm80::prefill_route(), sm80::decode_route(), sm80::short_route(),
                                   sm80::gather_route(), sm80::batched_route()});
      listed.push_back(decomposed_route());
      for (Route& route : listed) route.wrappers.push_back(kBiasPasses);
      std::ranges::move(backward::routes(), std::back_inserter(listed));
      return listed;
    }();
    return all;
  }

  [[nodiscard]] std::vector<std::string> device_names() const override {
    std::vector<std::string> names;
    for (const Gpu& found : gpus()) names.push_back(found.name);
    return names;
  }

  [[nodiscard]] std::byte* allocate(size_t bytes, Device device,
                                    const Context& context) const override {
    return allocate_memory(bytes, device, context);
  }

  void release(std::byte* memory, Device device, const Context& context) const noexcept override {
    release_memory(memory, device, context);
  }

  void copy(void* to, const void* from, size_t bytes, Device device,
            const Context& context) const override {
    const DeviceScope scope(device);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(context)), "copy memory");
    check(cudaStreamSynchronize(stream_of(context)), "finish the stream's work");
  }

  void merge(const MergeProblem& p, const Context& context) const override {
    cuda::merge(p, context);
  }
  void convert(const ConvertProblem& p, const Context& context) const override {
    cuda::convert(p, context);
  }
  void append(const AppendProblem& p, const Context& context) const override {
    cuda::append(p, context);
  }
  void move(const MoveProblem& p, const Context& context) const override { cuda::move(p, context); }
  void sum(const SumProblem& p, const Context& context) const override { cuda::sum(p, context); }
  void make_block_mask(const BlockMaskProblem& p, const Context& context) const override {
    cuda::make_block_mask(p, context);
  }

  [[nodiscard]] FaultCode take_fault(Device device) const override {
    return cuda::take_fault(device);
  }
  [[nodiscard]] std::vector<Device> await_used_devices() const override {
    return cuda::await_used_devices();
  }

  [[nodiscard]] Timer timer(Device device, const Context& context,
                            Operands operands) const override {
    return cuda::timer(device, context, operands);
  }
  [[nodiscard]] bool is_capturing(Device device, const Context& context) const override {
    const DeviceScope scope(device);
    return capture_id(context) >= 0;
  }
  [[nodiscard]] std::string driver_version() const override {
    int number = 0;
    check(cudaDriverGetVersion(&number), "read its driver's version");
    return std::to_string(number);
  }
};

}  // namespace

const Backend& backend() {
  static const CudaBackend instance;
  return instance;
}

}  // namespace foveal::cuda
