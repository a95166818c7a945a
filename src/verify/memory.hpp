// Host arrays in any layout. Every byte that nothing fills is poison.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "core/buffer.hpp"
#include "verify/case.hpp"

namespace foveal::verify {

/// Repeated, this is a NaN in f32, f16, bf16 and fp8, and as the scale of a quantized block.
inline constexpr std::byte kPoison{0xFF};
/// The poison on either side of an output. Inputs get none, so that sanitizers see a stray read.
inline constexpr int64_t kGuardBytes = kWorkspaceAlignment;

using Shape = std::vector<int64_t>;
using Index = std::array<int64_t, Tensor::kMaxRank>;

/// Memory that ends after `bytes`, so that a sanitizer sees the first byte beyond. `context` must
/// outlive it.
Buffer allocate_exactly(size_t bytes, Device device, const Context& context);

/// One allocation. Several tensors may be views of it.
struct Block {
  Buffer memory;
  size_t bytes = 0;

  [[nodiscard]] std::byte* data() const { return memory.get(); }
  [[nodiscard]] bool holds(const void* address) const {
    return std::less_equal<const void*>()(data(), address) &&
           std::less<const void*>()(address, data() + bytes);
  }
};

class Memory {
 public:
  Tensor input(DType dtype, const Shape& shape, Layout layout = {}, int offset = 0);
  Tensor output(DType dtype, const Shape& shape, Layout layout = {}, int offset = 0);
  Tensor integers(std::span<const int> values, Layout layout = {});

  [[nodiscard]] const std::vector<Block>& blocks() const { return blocks_; }
  [[nodiscard]] size_t block_of(const Tensor& t) const;

 private:
  Tensor back(Tensor t, int offset, int64_t guard);

  std::vector<Block> blocks_;
};

std::byte* address_of(const Tensor& t, const Index& index);
void for_each_index(const Tensor& t, const std::function<void(const Index&)>& visit);

/// Sets each element of a host tensor of floats, fp8, int32 or booleans.
void fill(const Tensor& t, const std::function<double(const Index&)>& value);
void fill(const Tensor& t, double value);

/// `count` entries of an axis, as a view.
Tensor slice(Tensor t, int axis, int64_t first, int64_t count);

}  // namespace foveal::verify
