#include "webgpu/memory.hpp"

#include <algorithm>
#include <numeric>

#include "core/fail.hpp"

namespace foveal::webgpu {
namespace {

/// Where pointers have 64 bits, no host memory has these addresses.
constexpr std::uintptr_t kFirstAddress = std::uintptr_t{1} << (sizeof(void*) == 8 ? 60 : 12);
/// The alignment of a buffer's address, and the least gap to the next.
constexpr uint64_t kSpacing = 4096;
constexpr uint64_t kMostSpareBytes = uint64_t{512} << 20;
constexpr size_t kMostSpares = 64;

std::uintptr_t number_of(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }

}  // namespace

Memory::Block Memory::take(uint64_t bytes) {
  const auto waste = [&](const Block& block) { return block.capacity - bytes; };
  // A buffer that is too small wraps around to the greatest waste.
  const auto best = std::ranges::min_element(spare_, {}, waste);
  if (best != spare_.end() && waste(*best) <= bytes / 2 + kSpacing) {
    Block block = std::move(*best);
    spare_.erase(best);
    block.bytes = bytes;
    return block;
  }
  const uint64_t capacity = round_up<uint64_t>(std::max<uint64_t>(bytes, 1), 256);
  try {
    return {driver_->create_buffer(capacity), capacity, bytes};
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::out_of_memory || spare_.empty()) throw;
  }
  spare_.clear();
  return {driver_->create_buffer(capacity), capacity, bytes};
}

std::byte* Memory::place(Block block) {
  uint64_t address = kFirstAddress;
  for (const auto& [start, taken] : blocks_) {
    if (address + block.capacity + kSpacing <= start) break;
    address = round_up(start + taken.capacity + kSpacing, kSpacing);
  }
  if (address + block.capacity > UINTPTR_MAX) {
    fail(ErrorKind::out_of_memory, "no addresses are left for {} bytes", block.bytes);
  }
  blocks_.emplace(address, std::move(block));
  return reinterpret_cast<std::byte*>(static_cast<std::uintptr_t>(address));
}

std::byte* Memory::allocate(uint64_t bytes) {
  if (bytes > largest_buffer_ / 256 * 256) {
    fail(ErrorKind::out_of_memory, "an array needs {} bytes, and this device's buffers hold {}",
         bytes, largest_buffer_);
  }
  return place(take(bytes));
}

std::shared_ptr<std::byte> Memory::scratch(uint64_t bytes) {
  return {allocate(bytes), [this](std::byte* memory) { release(memory); }};
}

std::byte* Memory::borrow(Handle buffer, uint64_t bytes) {
  return place({std::move(buffer), bytes, bytes, true});
}

void Memory::release(std::byte* memory) noexcept {
  auto node = blocks_.extract(number_of(memory));
  if (node.empty() || node.mapped().is_borrowed || node.mapped().capacity > kMostSpareBytes) return;
  spare_.push_back(std::move(node.mapped()));
  const auto add = [](uint64_t sum, const Block& block) { return sum + block.capacity; };
  while (spare_.size() > kMostSpares ||
         std::accumulate(spare_.begin(), spare_.end(), uint64_t{0}, add) > kMostSpareBytes) {
    spare_.erase(spare_.begin());
  }
}

Memory::Blocks::const_iterator Memory::block_at(const void* address) const {
  auto block = blocks_.upper_bound(number_of(address));
  if (block == blocks_.begin()) return blocks_.end();
  --block;
  return number_of(address) - block->first < block->second.capacity ? block : blocks_.end();
}

bool Memory::holds(const void* address) const { return block_at(address) != blocks_.end(); }

Stretch Memory::find(const void* address, uint64_t bytes) const {
  const auto block = block_at(address);
  if (block == blocks_.end()) {
    bad_value("an array is at {}, expected an address in a buffer of this WebGPU device", address);
  }
  const uint64_t begin = number_of(address) - block->first;
  if (begin + bytes > block->second.bytes) {
    bad_value("an array ends at byte {} of its WebGPU buffer, expected at most {}", begin + bytes,
              block->second.bytes);
  }
  return {block->second.buffer, begin / 4 * 4, round_up<uint64_t>(begin % 4 + bytes, 4)};
}

void Memory::write(std::byte* to, const void* from, size_t bytes) {
  if (bytes == 0) return;
  const Stretch words = find(to, bytes);
  if (words.bytes == bytes) return driver_->write(words, from);
  const size_t lead = number_of(to) % 4;
  const auto& [start, block] = *block_at(to);
  std::vector<std::byte> whole(words.bytes);
  const bool has_neighbours = lead != 0 || number_of(to) + bytes != start + block.bytes;
  if (has_neighbours) driver_->read(whole.data(), words);
  std::memcpy(&whole[lead], from, bytes);
  driver_->write(words, whole.data());
}

void Memory::read(void* to, const std::byte* from, size_t bytes) {
  if (bytes == 0) return;
  const Stretch words = find(from, bytes);
  if (words.bytes == bytes) return driver_->read(to, words);
  std::vector<std::byte> whole(words.bytes);
  driver_->read(whole.data(), words);
  std::memcpy(to, &whole[number_of(from) % 4], bytes);
}

}  // namespace foveal::webgpu
