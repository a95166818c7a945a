#include "webgpu/gpu.hpp"

#include <deque>

#include "core/fail.hpp"

namespace foveal::webgpu {
namespace {

struct Entry {
  Entry(Adapter found, const void* added_as) : adapter(std::move(found)), identity(added_as) {}

  Adapter adapter;
  const void* identity;
  std::recursive_mutex turn;
  /// Set once, under both `turn` and the registry's mutex.
  std::unique_ptr<Gpu> gpu;
};

struct Registry {
  Registry() {
    Adapters adapters = find_adapters();
    for (Adapter& adapter : adapters.found) entries.emplace_back(std::move(adapter), nullptr);
    why_none = adapters.why_none;
  }

  std::mutex mutex;
  std::deque<Entry> entries;
  std::string why_none;
};

Registry& registry() {
  // Never destroyed: at exit the driver may be gone before it.
  static auto* const all = new Registry;
  return *all;
}

Entry& entry_of(Device device) {
  if (const Refusal absence = absence_of(device)) fail(ErrorKind::unsupported, "{}", *absence);
  const std::scoped_lock lock(registry().mutex);
  return registry().entries[device.index];
}

bool awaits_reports(int index) {
  const std::scoped_lock lock(registry().mutex);
  const std::deque<Entry>& entries = registry().entries;
  return index >= 0 && index < std::ssize(entries) && entries[index].gpu &&
         entries[index].gpu->awaits_reports;
}

/// `check` asks every back end, and should not load a WebGPU library for a program that never used
/// it.
std::atomic<bool> has_opened_any = false;

}  // namespace

Gpu::Gpu(const Adapter& adapter)
    : facts(adapter.facts), driver(adapter.open()), memory(*driver, facts.buffer_bytes) {
  for (Handle& placeholder : placeholders) placeholder = driver->create_buffer(kPlaceholderBytes);
  fault_word = driver->create_buffer(sizeof(FaultCode));
}

Session::Session(Device device) {
  Entry& entry = entry_of(device);
  turn_ = std::unique_lock(entry.turn);
  if (!entry.gpu) {
    auto opened = std::make_unique<Gpu>(entry.adapter);
    const std::scoped_lock lock(registry().mutex);
    entry.gpu = std::move(opened);
    has_opened_any = true;
  }
  gpu_ = entry.gpu.get();
}

std::vector<std::string> gpu_names() {
  const std::scoped_lock lock(registry().mutex);
  std::vector<std::string> names;
  for (const Entry& entry : registry().entries) names.push_back(entry.adapter.facts.name);
  return names;
}

Refusal absence_of(Device device) {
  const std::scoped_lock lock(registry().mutex);
  const auto count = std::ssize(registry().entries);
  if (count == 0) return "there is no WebGPU adapter: " + registry().why_none;
  if (device.kind == DeviceKind::webgpu && device.index >= 0 && device.index < count) return {};
  return fmt::format("{} is not among the {} WebGPU devices", name(device), count);
}

const Facts& facts_of(Device device) { return entry_of(device).adapter.facts; }

// A device that fails in these two is lost, and has no more reports. So the flag is cleared first.

FaultCode take_fault(Device device) {
  if (!awaits_reports(device.index)) return 0;
  const Session gpu(device);
  gpu->awaits_reports = false;
  const Reports reports = gpu->driver->take_reports();
  gpu->awaits_reports = reports.more_to_come;
  return reports.first == 0 ? 0 : ~reports.first;
}

std::vector<Device> await_used_devices() {
  std::vector<Device> used;
  const auto count = has_opened_any ? std::ssize(gpu_names()) : 0;
  for (int index = 0; index < count; ++index) {
    if (!awaits_reports(index)) continue;
    const Session gpu(used.emplace_back(Device{DeviceKind::webgpu, index}));
    gpu->awaits_reports = false;
    gpu->driver->await_reports();
    gpu->awaits_reports = true;
  }
  return used;
}

Device add_gpu(const void* identity, const std::function<Adapter()>& describe) {
  const std::scoped_lock lock(registry().mutex);
  std::deque<Entry>& entries = registry().entries;
  int index = 0;
  while (index < std::ssize(entries) && entries[index].identity != identity) ++index;
  if (index == std::ssize(entries)) entries.emplace_back(describe(), identity);
  return {DeviceKind::webgpu, index};
}

}  // namespace foveal::webgpu
