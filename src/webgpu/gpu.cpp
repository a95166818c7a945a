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

}  // namespace

Gpu::Gpu(const Adapter& adapter)
    : facts(adapter.facts), driver(adapter.open()), memory(*driver, facts.buffer_bytes) {
  for (Handle& placeholder : placeholders) placeholder = driver->create_buffer(kPlaceholderBytes);
}

Session::Session(Device device) {
  Entry& entry = entry_of(device);
  turn_ = std::unique_lock(entry.turn);
  if (!entry.gpu) entry.gpu = std::make_unique<Gpu>(entry.adapter);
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

Device add_gpu(const void* identity, const std::function<Adapter()>& describe) {
  const std::scoped_lock lock(registry().mutex);
  std::deque<Entry>& entries = registry().entries;
  int index = 0;
  while (index < std::ssize(entries) && entries[index].identity != identity) ++index;
  if (index == std::ssize(entries)) entries.emplace_back(describe(), identity);
  return {DeviceKind::webgpu, index};
}

}  // namespace foveal::webgpu
