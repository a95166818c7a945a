// A GPU made of the model and the module that FOVEAL_MODEL names.
#pragma once

#include <map>
#include <mutex>

#include "shader/module.hpp"

namespace foveal::model {

/// So that small cases split their keys, and large ones do not.
inline constexpr int kProcessors = 4;

/// Its calls may come from any thread. They throw `std::runtime_error`.
class Gpu {
 public:
  static Gpu& instance();

  [[nodiscard]] const Module& module() const { return *module_; }
  /// Null if the module has none of that name.
  [[nodiscard]] void* kernel(const char* name) const;

  /// Null if there is not that much.
  std::byte* allocate(std::size_t bytes);
  void release(std::byte* memory);
  void expect_allocated(Region region);
  std::vector<Region> all_regions();

  /// Sets the launch's lanes and seed. Each launch has another order of threads.
  void launch(void* kernel, const void* arguments, kernels::Features features, Launch launch);
  /// Since the last call.
  Counts take_counts();

 private:
  Gpu();

  void* library_;
  const Module* module_;
  std::mutex mutex_;
  std::map<std::uintptr_t, std::size_t> allocations_;
  std::uint64_t launches_ = 0;
  Counts counts_;
};

}  // namespace foveal::model
