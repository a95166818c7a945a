#include <chrono>

#include "core/buffer.hpp"

namespace foveal {

Timer Backend::timer(Device device, const Context& context, Operands /*operands*/) const {
  const std::shared_ptr<std::byte> word =
      foveal::allocate(*this, sizeof(uint32_t), device, context);
  const auto finish_stream = [this, word, device, &context] {
    uint32_t unused = 0;
    copy(&unused, word.get(), sizeof unused, device, context);
    return std::chrono::steady_clock::now();
  };
  return [finish_stream](const std::function<void()>& work) {
    const auto start = finish_stream();
    work();
    return std::chrono::duration<double>(finish_stream() - start).count();
  };
}

}  // namespace foveal
