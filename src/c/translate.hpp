// From the C ABI's structs to the C++ API's.
#pragma once

#include <optional>
#include <string_view>

#include "core/fail.hpp"
#include "foveal/foveal.h"
#include "foveal/foveal.hpp"

struct foveal_step {
  foveal::Step step;
};

namespace foveal::c {

template <class T>
T& required(std::string_view name, T* pointer) {
  if (pointer == nullptr) bad_value("{} is null, expected a pointer", name);
  return *pointer;
}

Tensor tensor_from(std::string_view name, const foveal_tensor* tensor);
std::optional<Tensor> optional_tensor_from(const foveal_tensor* tensor);
Cache cache_from(std::string_view name, const foveal_tensor* data, const foveal_tensor* scales,
                 const foveal_tensor* global_scale);
foveal_tensor to_c(const Tensor& tensor);

Call call_from(const foveal_call* call);
BlockMask block_mask_from(const foveal_block_mask* mask);
Gradients gradients_from(const foveal_gradients* gradients);
Append append_from(const foveal_append_call* call);
Move move_from(const foveal_move_call* call);

/// A `Context`, and the pool that stands for the caller's threads in it.
class CallersContext final : public Context, private ThreadPool {
 public:
  explicit CallersContext(const foveal_context* context);
  CallersContext(const CallersContext&) = delete;
  CallersContext& operator=(const CallersContext&) = delete;

 private:
  [[nodiscard]] int size() const override;
  void run(int workers, const std::function<void(int)>& work) override;

  foveal_context given_{};
};

}  // namespace foveal::c
