// WebGPU has buffers and no pointers, so each buffer is given a range of made-up addresses.
#pragma once

#include <map>

#include "core/portable.hpp"
#include "webgpu/driver.hpp"

namespace foveal::webgpu {

/// One device's buffers.
class Memory {
 public:
  Memory(Driver& driver, uint64_t largest_buffer)
      : driver_(&driver), largest_buffer_(largest_buffer) {}

  std::byte* allocate(uint64_t bytes);
  /// Released with its last owner, which must be within the same session.
  std::shared_ptr<std::byte> scratch(uint64_t bytes);
  /// An address for a buffer that is the caller's.
  std::byte* borrow(Handle buffer, uint64_t bytes);
  /// Work that has been submitted may still use the memory: the queue keeps the order.
  void release(std::byte* memory) noexcept;

  [[nodiscard]] bool holds(const void* address) const;
  /// The whole words around some bytes. Throws unless they lie in one buffer.
  [[nodiscard]] Stretch find(const void* address, uint64_t bytes) const;

  void write(std::byte* to, const void* from, size_t bytes);
  void read(void* to, const std::byte* from, size_t bytes);

 private:
  struct Block {
    Handle buffer;
    uint64_t capacity = 0;
    /// What was asked for. The rest holds nothing.
    uint64_t bytes = 0;
    bool is_borrowed = false;
  };
  using Blocks = std::map<std::uintptr_t, Block>;

  Block take(uint64_t bytes);
  std::byte* place(Block block);
  [[nodiscard]] Blocks::const_iterator block_at(const void* address) const;

  Driver* driver_;
  uint64_t largest_buffer_;
  Blocks blocks_;
  /// Released buffers, oldest first. A new one would cost a driver call and a clearing.
  std::vector<Block> spare_;
};

}  // namespace foveal::webgpu
