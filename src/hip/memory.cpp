// hipMallocAsync fails or returns cleared memory on several Radeons, so only a capture uses it,
// where nothing else is allowed. Other memory comes from hipMalloc. As hipFree waits for the whole
// device, released blocks are kept for later calls.
#include "hip/memory.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>

namespace foveal::hip {
namespace {

constexpr size_t kMostSpareBytes = size_t{256} << 20;
constexpr size_t kMostSpares = 16;
/// A spare block serves a request of half its size, less this.
constexpr size_t kSlackBytes = 4096;

struct Block {
  void* memory = nullptr;
  size_t bytes = 0;
  /// Recorded after the block's last use.
  hipEvent_t released = nullptr;
};

struct DeviceMemory {
  std::map<void*, Block> in_use;
  /// The oldest first.
  std::vector<Block> spare;
};

struct AllMemory {
  std::mutex mutex;
  std::map<int, DeviceMemory> by_device;
};

AllMemory& all_memory() {
  // Never destroyed: a static object may release its memory later.
  static auto* const all = new AllMemory;
  return *all;
}

void free_spares_beyond(std::vector<Block>& spare, size_t most_bytes, size_t most_blocks) {
  const auto add = [](size_t sum, const Block& block) { return sum + block.bytes; };
  while (spare.size() > most_blocks ||
         std::accumulate(spare.begin(), spare.end(), size_t{0}, add) > most_bytes) {
    const Block oldest = spare.front();
    spare.erase(spare.begin());
    const RelaxedCapture relaxed;
    check(FOVEAL_HIP(hipFree)(oldest.memory), "free memory");
    check(FOVEAL_HIP(hipEventDestroy)(oldest.released), "destroy an event");
  }
}

Block new_block(size_t bytes, std::vector<Block>& spare) {
  using Allocate = hipError_t (*)(void**, size_t);
  const RelaxedCapture relaxed;
  Block block{nullptr, std::max<size_t>(bytes, 1)};
  if (FOVEAL_HIP_AS(Allocate, hipMalloc)(&block.memory, block.bytes) == hipSuccess) return block;
  std::ignore = FOVEAL_HIP(hipGetLastError)();
  free_spares_beyond(spare, 0, 0);
  check(FOVEAL_HIP_AS(Allocate, hipMalloc)(&block.memory, block.bytes), "allocate memory");
  return block;
}

}  // namespace

std::byte* allocate_memory(size_t bytes, Device device, const Context& context) {
  const DeviceScope scope(device);
  if (is_capturing(context)) {
    using Allocate = hipError_t (*)(void**, size_t, hipStream_t);
    void* memory = nullptr;
    check(FOVEAL_HIP_AS(Allocate, hipMallocAsync)(&memory, bytes, stream_of(context)),
          "allocate memory");
    return static_cast<std::byte*>(memory);
  }
  const std::scoped_lock lock(all_memory().mutex);
  DeviceMemory& own = all_memory().by_device[device.index];
  const auto fitting = std::ranges::find_if(own.spare, [&](const Block& block) {
    return block.bytes >= bytes && block.bytes <= 2 * bytes + kSlackBytes;
  });
  Block block;
  if (fitting == own.spare.end()) {
    block = new_block(bytes, own.spare);
  } else {
    check(FOVEAL_HIP(hipStreamWaitEvent)(stream_of(context), fitting->released, 0),
          "order streams");
    block = *fitting;
    own.spare.erase(fitting);
  }
  own.in_use[block.memory] = block;
  return static_cast<std::byte*>(block.memory);
}

void release_memory(std::byte* memory, Device device, const Context& context) {
  const DeviceScope scope(device);
  const std::scoped_lock lock(all_memory().mutex);
  DeviceMemory& own = all_memory().by_device[device.index];
  const auto found = own.in_use.extract(memory);
  if (found.empty())
    return check(FOVEAL_HIP(hipFreeAsync)(memory, stream_of(context)), "free memory");
  Block& block = found.mapped();
  if (block.released == nullptr) {
    check(FOVEAL_HIP(hipEventCreateWithFlags)(&block.released, hipEventDisableTiming),
          "create an event");
  }
  check(FOVEAL_HIP(hipEventRecord)(block.released, stream_of(context)), "record an event");
  own.spare.push_back(block);
  free_spares_beyond(own.spare, kMostSpareBytes, kMostSpares);
}

}  // namespace foveal::hip
