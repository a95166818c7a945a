#include "metal/backend.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <mutex>
#include <set>

#include "core/fail.hpp"
#include "foveal/metal.h"
#include "foveal/metal.hpp"
#include "metal/driver.hpp"

namespace foveal::metal {
namespace {

using driver::Handle;

const foveal_metal_stream* stream_of(const Context& context) {
  return static_cast<const foveal_metal_stream*>(context.stream);
}

void expect_complete(const foveal_metal_stream& stream) {
  if (stream.command_buffer == nullptr) {
    bad_value("the stream's command_buffer is null, expected an MTLCommandBuffer");
  }
  for (size_t i = 0; i < stream.buffer_count; ++i) {
    if (stream.buffers == nullptr || stream.buffers[i] == nullptr) {
      bad_value("the stream's buffers[{}] is null, expected an MTLBuffer", i);
    }
  }
}

/// The GPU has an address space of its own, so a buffer and a host array may have the same number.
/// `copy` tells them apart by this bit, which neither space uses and `allocate` and `borrow` set.
constexpr uintptr_t kOwnMark = uintptr_t{1} << 54;

uintptr_t unmarked(const void* address) { return reinterpret_cast<uintptr_t>(address) & ~kOwnMark; }

/// Unsigned, so an address before the buffer is far past its end.
size_t offset_in(driver::Extent buffer, const void* address) {
  return unmarked(address) - buffer.gpu_address;
}

bool holds(Handle buffer, const void* address) {
  const driver::Extent extent = driver::extent(buffer);
  return offset_in(extent, address) < extent.bytes;
}

/// The first with version 3.1 of the kernels' language.
constexpr int kOldestSystem = 14;

std::vector<shader::Gpu> find_usable_gpus() {
  std::vector<shader::Gpu> all = driver::find_gpus();
  if (const int version = driver::system_version(); version < kOldestSystem) {
    for (shader::Gpu& found : all) {
      found.refusal =
          fmt::format("it needs macOS {} or later, and this is macOS {}", kOldestSystem, version);
    }
  }
  return all;
}

std::byte* marked_start(Handle buffer) {
  return reinterpret_cast<std::byte*>(driver::extent(buffer).gpu_address | kOwnMark);
}

class MetalBackend final : public shader::Backend {
 public:
  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::metal; }
  [[nodiscard]] std::span<const Route> routes() const override { return routes_; }

  [[nodiscard]] std::span<const shader::Gpu> gpus() const override {
    static const std::vector<shader::Gpu> all = find_usable_gpus();
    return all;
  }
  [[nodiscard]] std::string absence() const override { return "Metal finds no GPU"; }

  /// Lists a caller's buffer among Foveal's own, once for each loan.
  [[nodiscard]] std::shared_ptr<std::byte> borrow(Handle buffer) const {
    std::ignore = gpu({DeviceKind::metal, 0});
    if (buffer == nullptr) bad_value("the buffer is null, expected an MTLBuffer");
    std::byte* start = marked_start(buffer);
    std::unique_lock lock(mutex_);
    const auto entry = buffers_.emplace(start, driver::Object(buffer, [](Handle) {}));
    lock.unlock();
    return {start, [this, entry](std::byte*) {
              const std::scoped_lock ending(mutex_);
              buffers_.erase(entry);
            }};
  }

  [[nodiscard]] std::byte* allocate(size_t bytes, Device device, const Context&) const override {
    std::ignore = gpu(device);
    const driver::Object buffer = driver::new_buffer(std::max<size_t>(bytes, 1));
    if (!buffer) fail(ErrorKind::out_of_memory, "Metal could not allocate {} bytes", bytes);
    std::byte* address = marked_start(buffer.get());
    const std::scoped_lock lock(mutex_);
    buffers_.emplace(address, buffer);
    return address;
  }

  void release(std::byte* memory, Device, const Context& context) const noexcept override {
    const std::scoped_lock lock(mutex_);
    const auto entry = buffers_.extract(memory);
    const foveal_metal_stream* stream = stream_of(context);
    if (stream == nullptr || stream->command_buffer == nullptr) return;
    // A command buffer need not retain what it uses.
    driver::keep_until_completed(entry.mapped(), stream->command_buffer);
  }

  void copy(void* to, const void* from, size_t bytes, Device,
            const Context& context) const override {
    if (stream_of(context) != nullptr) {
      fail(ErrorKind::unsupported, "a call in the caller's command buffer cannot copy host arrays");
    }
    std::memcpy(on_host(to), on_host(from), bytes);
  }

  /// The caller has yet to commit the command buffer, so nothing in it can be awaited.
  [[nodiscard]] bool is_capturing(Device, const Context& context) const override {
    return stream_of(context) != nullptr;
  }

  [[nodiscard]] kernels::Address for_kernels(std::byte* address) const override {
    return reinterpret_cast<kernels::Address>(unmarked(address));
  }

  [[nodiscard]] std::byte* fault_word(Device device, const Context& context) const override {
    std::call_once(fault_word_made_, [&] {
      fault_word_ = allocate(sizeof(FaultCode), device, {});
      fault_on_host_ = new (on_host(fault_word_)) std::atomic<FaultCode>(0);
    });
    if (const foveal_metal_stream* stream = stream_of(context)) {
      expect_complete(*stream);
      const std::scoped_lock lock(mutex_);
      used_queues_.insert(driver::queue_of(stream->command_buffer));
    }
    return fault_word_;
  }

  [[nodiscard]] FaultCode take_fault(Device /*device*/) const override {
    std::atomic<FaultCode>* word = fault_on_host_;
    return word == nullptr || *word == 0 ? 0 : word->exchange(0);
  }

  /// Work without a command buffer of the caller's has been awaited already. The queues are kept,
  /// since their command buffers may yet be committed.
  [[nodiscard]] std::vector<Device> await_used_devices() const override {
    if (fault_on_host_ == nullptr) return {};
    std::unique_lock lock(mutex_);
    const std::set queues = used_queues_;
    lock.unlock();
    for (const driver::Object& queue : queues) driver::await_committed(queue.get());
    return {{DeviceKind::metal, 0}};
  }

  void dispatch(const shader::Dispatch& d, Device device, const Context& context) const override {
    std::ignore = gpu(device);
    const foveal_metal_stream* stream = stream_of(context);
    if (stream != nullptr) expect_complete(*stream);
    std::map<Handle, bool> used;
    for (const shader::Use& use : d.uses) used[buffer_at(use.address, stream)] |= use.writes;
    driver::encode({pipeline(d), d.arguments, d.grid, std::move(used)},
                   stream != nullptr ? stream->command_buffer : nullptr);
  }

 private:
  /// Null unless `allocate` or `borrow` gave the memory there.
  Handle own_buffer_at(const void* address) const {
    const std::scoped_lock lock(mutex_);
    auto found = buffers_.upper_bound(address);
    if (found == buffers_.begin()) return nullptr;
    Handle buffer = (--found)->second.get();
    return holds(buffer, address) ? buffer : nullptr;
  }

  void* on_host(const void* address) const {
    Handle buffer = own_buffer_at(address);
    if (buffer == nullptr) return const_cast<void*>(address);
    std::byte* contents = driver::contents(buffer);
    if (contents == nullptr) {
      fail(ErrorKind::unsupported,
           "the call has to read a private MTLBuffer, expected a shared one");
    }
    return contents + offset_in(driver::extent(buffer), address);
  }

  Handle buffer_at(const void* address, const foveal_metal_stream* stream) const {
    for (size_t i = 0; stream != nullptr && i < stream->buffer_count; ++i) {
      if (!holds(stream->buffers[i], address)) continue;
      if (driver::tracks_hazards(stream->buffers[i])) return stream->buffers[i];
      bad_value("the stream's buffers[{}] is untracked, expected one whose hazards Metal tracks",
                i);
    }
    if (Handle buffer = own_buffer_at(address)) return buffer;
    bad_value("a tensor's data is {}, expected a gpuAddress in one of the stream's buffers",
              address);
  }

  Handle pipeline(const shader::Dispatch& d) const {
    const auto constants = std::bit_cast<driver::Constants>(d.features);
    const std::scoped_lock lock(mutex_);
    driver::Object& built = pipelines_[{d.kernel, constants}];
    if (!built) built = driver::new_pipeline(d.kernel, constants);
    return built.get();
  }

  std::vector<Route> routes_ = shader::fused_routes(DeviceKind::metal);
  mutable std::mutex mutex_;
  mutable std::multimap<const void*, driver::Object> buffers_;
  mutable std::map<std::pair<std::string, driver::Constants>, driver::Object> pipelines_;

  mutable std::once_flag fault_word_made_;
  mutable std::byte* fault_word_ = nullptr;
  mutable std::atomic<std::atomic<FaultCode>*> fault_on_host_ = nullptr;
  /// Those of the callers' command buffers whose kernels may report a fault.
  mutable std::set<driver::Object> used_queues_;
};

}  // namespace

const Backend& backend() {
  // Never destroyed: at exit the driver may be gone, and kernels may still write the fault word.
  static const auto* const instance = new MetalBackend;
  return *instance;
}

std::shared_ptr<std::byte> borrow(void* buffer) {
  return static_cast<const MetalBackend&>(backend()).borrow(buffer);
}

}  // namespace foveal::metal
