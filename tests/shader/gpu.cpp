#include "shader/gpu.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <stdexcept>
#include <utility>

#include "shader/kernels/layout.h"

namespace foveal::model {
namespace {

constexpr std::align_val_t kAlignment{256};

void* load_module() {
  const char* path = std::getenv("FOVEAL_MODEL");
  if (path == nullptr)
    throw std::runtime_error("FOVEAL_MODEL is not set, expected a module's path");
  void* library = dlopen(path, RTLD_NOW);
  if (library == nullptr) throw std::runtime_error(dlerror());
  return library;
}

}  // namespace

Gpu::Gpu()
    : library_(load_module()),
      module_(static_cast<const Module*>(dlsym(library_, "foveal_module"))) {}

Gpu& Gpu::instance() {
  static Gpu gpu;
  return gpu;
}

void* Gpu::kernel(const char* name) const { return dlsym(library_, name); }

std::byte* Gpu::allocate(std::size_t bytes) {
  void* memory = ::operator new(bytes, kAlignment, std::nothrow);
  const std::scoped_lock lock(mutex_);
  if (memory != nullptr) allocations_[reinterpret_cast<std::uintptr_t>(memory)] = bytes;
  return static_cast<std::byte*>(memory);
}

void Gpu::release(std::byte* memory) {
  const std::scoped_lock lock(mutex_);
  allocations_.erase(reinterpret_cast<std::uintptr_t>(memory));
  ::operator delete(memory, kAlignment);
}

void Gpu::expect_allocated(Region region) {
  const std::scoped_lock lock(mutex_);
  if (!allocations_.contains(region.begin)) throw std::runtime_error("a buffer has been released");
}

std::vector<Region> Gpu::all_regions() {
  const std::scoped_lock lock(mutex_);
  std::vector<Region> all;
  for (const auto& [begin, bytes] : allocations_) all.push_back({begin, begin + bytes, true});
  return all;
}

void Gpu::launch(void* kernel, const void* arguments, kernels::Features features, Launch launch) {
  if (kernel == nullptr) throw std::runtime_error("there is no such kernel");
  if (launch.shared_bytes > module_->family.shared_bytes || launch.shared_bytes % 16 != 0) {
    throw std::runtime_error("the GPU has no threadgroup memory of that size");
  }
  if (launch.groups < 1 || launch.threads < 1 || launch.threads > kernels::kMostThreads) {
    throw std::runtime_error("the kernels are not built for that grid");
  }
  const std::scoped_lock lock(mutex_);
  launch.lanes = module_->family.lanes;
  launch.seed = launches_++;
  const Counts counts = module_->launch(kernel, arguments, features, launch);
  counts_.device_bytes += counts.device_bytes;
  counts_.barriers += counts.barriers;
}

Counts Gpu::take_counts() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(counts_, {});
}

}  // namespace foveal::model
