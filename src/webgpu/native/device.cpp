#include "webgpu/native/device.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "core/fail.hpp"
#include "platform/fork.hpp"
#include "webgpu/native/errors.hpp"
#include "webgpu/native/implementation.hpp"
#include "webgpu/native/reports.hpp"

namespace foveal::webgpu {
namespace {

using std::uint32_t;
using std::uint64_t;

/// Transfers go in pieces of this size, which bounds the memory that stages them.
constexpr uint64_t kTransferBytes = uint64_t{32} << 20;
/// How many submissions are timed between two waits.
constexpr uint32_t kTimedSubmissions = 256;

/// The deleter that marks a buffer as the caller's.
struct GiveBack {
  void operator()(WGPUBuffer buffer) const { wgpu().BufferRelease(buffer); }
};

class NativeDriver final : public Driver {
 public:
  explicit NativeDriver(std::shared_ptr<WGPUDeviceImpl> device)
      : owner_(std::move(device)),
        device_(owner_.get()),
        queue_(own(wgpu().DeviceGetQueue(device_), wgpu().QueueRelease)),
        parameters_(create(uint64_t{kMostDispatches} * kMostParameterBytes,
                           WGPUBufferUsage_Uniform | WGPUBufferUsage_CopyDst)) {
    std::array<WGPUBindGroupLayoutEntry, kBindings + 1> entries{};
    for (int n = 0; n <= kBindings; ++n) {
      entries[n].binding = n;
      entries[n].visibility = WGPUShaderStage_Compute;
      entries[n].buffer.type =
          is_written(n - 1) ? WGPUBufferBindingType_Storage : WGPUBufferBindingType_ReadOnlyStorage;
    }
    entries[0].buffer.type = WGPUBufferBindingType_Uniform;
    attempt("lay out the bindings", [&] {
      const WGPUBindGroupLayoutDescriptor group{nullptr, {}, entries.size(), entries.data()};
      group_layout_ =
          own(wgpu().DeviceCreateBindGroupLayout(device_, &group), wgpu().BindGroupLayoutRelease);
      WGPUBindGroupLayout only = group_layout_.get();
      const WGPUPipelineLayoutDescriptor pipeline{nullptr, {}, 1, &only, 0};
      layout_ =
          own(wgpu().DeviceCreatePipelineLayout(device_, &pipeline), wgpu().PipelineLayoutRelease);
    });
  }

  Handle create_buffer(uint64_t bytes) override {
    return create(bytes,
                  WGPUBufferUsage_Storage | WGPUBufferUsage_CopySrc | WGPUBufferUsage_CopyDst);
  }

  void write(const Stretch& to, const void* from) override {
    for (uint64_t done = 0; done < to.bytes; done += kTransferBytes) {
      const uint64_t bytes = std::min(to.bytes - done, kTransferBytes);
      attempt("write a buffer", [&] {
        wgpu().QueueWriteBuffer(queue_.get(), usable(to.buffer), to.offset + done,
                                static_cast<const std::byte*>(from) + done, bytes);
      });
      if ((staged_ += bytes) < kTransferBytes) continue;
      run("write a buffer", [](WGPUCommandEncoder /*encoder*/) {});
      attempt("write a buffer", [&] { await_queue(); });
    }
  }

  void read(void* to, const Stretch& from) override {
    for (uint64_t done = 0; done < from.bytes; done += kTransferBytes) {
      const uint64_t bytes = std::min(from.bytes - done, kTransferBytes);
      if (readable_.bytes < bytes) readable_ = {create_readable(bytes), 0, bytes};
      run("read a buffer", [&](WGPUCommandEncoder encoder) {
        record(encoder, {{from.buffer, from.offset + done, bytes}, readable_});
      });
      read_back(static_cast<std::byte*>(to) + done, bytes);
    }
  }

  Handle compile(std::string_view label, const std::string& source, bool uses_subgroups) override {
    Handle pipeline;
    attempt("compile a kernel", [&] {
      const auto module = own(implementation().compile(device_, label, source, uses_subgroups),
                              wgpu().ShaderModuleRelease);
      const WGPUComputePipelineDescriptor descriptor{
          nullptr, view_of(label), layout_.get(), {nullptr, module.get(), view_of("main"), 0, {}}};
      pipeline = own(wgpu().DeviceCreateComputePipeline(device_, &descriptor),
                     wgpu().ComputePipelineRelease);
    });
    return pipeline;
  }

  void submit(const std::vector<Dispatch>& dispatches) override {
    if (timed_ == kTimedSubmissions) collect_times();
    const Stretch& report = dispatches.back().report;
    if (report.buffer && !reports_.has_spare()) reports_.add_spare(create_readable(report.bytes));
    run("run a kernel", [&](WGPUCommandEncoder encoder) {
      std::vector<uint32_t> words(dispatches.size() * kMostParameterBytes / 4);
      for (size_t n = 0; n < dispatches.size(); ++n) {
        std::ranges::copy(dispatches[n].parameters, &words[n * kMostParameterBytes / 4]);
      }
      // A pass costs the device microseconds, so one ends only where a copy has to come between.
      for (size_t first = 0, end = 0; first < dispatches.size(); first = end) {
        ++end;
        while (end < dispatches.size() && dispatches[end - 1].after.empty() &&
               dispatches[end].before.empty()) {
          ++end;
        }
        for (const Copy& copy : dispatches[first].before) record(encoder, copy);
        record_pass(encoder, dispatches, first, end);
        for (const Copy& copy : dispatches[end - 1].after) record(encoder, copy);
      }
      if (report.buffer) reports_.record(encoder, report);
      wgpu().QueueWriteBuffer(queue_.get(), buffer_of(parameters_), 0, words.data(),
                              4 * words.size());
    });
    if (is_timing_) ++timed_;
    if (report.buffer) attempt("read a buffer", [&] { reports_.send(device_); });
  }

  Reports take_reports() override { return reports_.take(arrived_reports(false)); }
  void await_reports() override { arrived_reports(true); }

  double time(const std::function<void()>& work) override {
    if (is_timing_) bad_value("the device is already being timed, expected one timing at a time");
    if (!timestamps_) create_timestamps();
    seconds_ = 0;
    timed_ = 0;
    is_timing_ = true;
    {
      const std::shared_ptr<bool> until_done(&is_timing_, [](bool* flag) { *flag = false; });
      work();
    }
    collect_times();
    return seconds_;
  }

 private:
  void attempt(std::string_view doing, const std::function<void()>& work) {
    if (platform::process_id() != process_) {
      fail(ErrorKind::device, "the WebGPU device was opened before a fork, and cannot follow it");
    }
    found_usable_.clear();
    checked(device_, doing, work);
  }

  size_t arrived_reports(bool waits) {
    size_t count = 0;
    attempt("read a buffer", [&] { count = reports_.arrived(waits); });
    return count;
  }

  WGPUBuffer usable(const Handle& handle) {
    WGPUBuffer buffer = buffer_of(handle);
    if (std::get_deleter<GiveBack>(handle) != nullptr && found_usable_.insert(buffer).second) {
      expect_usable(device_, queue_.get(), buffer);
    }
    return buffer;
  }

  [[nodiscard]] Handle create(uint64_t bytes, WGPUBufferUsage usage) {
    Handle buffer;
    attempt(fmt::format("allocate {} bytes", bytes), [&] {
      const WGPUBufferDescriptor descriptor{nullptr, {}, usage, bytes, 0};
      buffer = own(wgpu().DeviceCreateBuffer(device_, &descriptor), wgpu().BufferRelease);
    });
    return buffer;
  }

  [[nodiscard]] Handle create_readable(uint64_t bytes) {
    return create(bytes, WGPUBufferUsage_MapRead | WGPUBufferUsage_CopyDst);
  }

  void run(std::string_view doing, const std::function<void(WGPUCommandEncoder)>& commands) {
    std::shared_ptr<WGPUCommandBufferImpl> recorded;
    // wgpu-native aborts on an invalid submission, so its faults are looked for first.
    attempt(doing, [&] {
      const auto encoder =
          own(wgpu().DeviceCreateCommandEncoder(device_, nullptr), wgpu().CommandEncoderRelease);
      commands(encoder.get());
      recorded =
          own(wgpu().CommandEncoderFinish(encoder.get(), nullptr), wgpu().CommandBufferRelease);
    });
    WGPUCommandBuffer only = recorded.get();
    attempt(doing, [&] { wgpu().QueueSubmit(queue_.get(), 1, &only); });
  }

  void record(WGPUCommandEncoder encoder, const Copy& copy) {
    wgpu().CommandEncoderCopyBufferToBuffer(encoder, usable(copy.from.buffer), copy.from.offset,
                                            usable(copy.to.buffer), copy.to.offset,
                                            copy.from.bytes);
  }

  void record(WGPUComputePassEncoder pass, const Dispatch& dispatch, size_t index) {
    std::array<WGPUBindGroupEntry, kBindings + 1> entries{};
    const Stretch parameters{parameters_, index * kMostParameterBytes, kMostParameterBytes};
    for (uint32_t n = 0; n <= kBindings; ++n) {
      const Stretch& bound = n == 0 ? parameters : dispatch.bindings[n - 1];
      entries[n] = {nullptr, n, usable(bound.buffer), bound.offset, bound.bytes, {}, {}};
    }
    const WGPUBindGroupDescriptor bindings{
        nullptr, {}, group_layout_.get(), entries.size(), entries.data()};
    const auto group =
        own(wgpu().DeviceCreateBindGroup(device_, &bindings), wgpu().BindGroupRelease);
    wgpu().ComputePassEncoderSetPipeline(pass,
                                         static_cast<WGPUComputePipeline>(dispatch.pipeline.get()));
    wgpu().ComputePassEncoderSetBindGroup(pass, 0, group.get(), 0, nullptr);
    wgpu().ComputePassEncoderDispatchWorkgroups(pass, dispatch.grid[0], dispatch.grid[1], 1);
  }

  void record_pass(WGPUCommandEncoder encoder, const std::vector<Dispatch>& dispatches,
                   size_t first, size_t end) {
    const bool is_last = end == dispatches.size();
    const WGPUPassTimestampWrites stamps{nullptr, timestamps_.get(),
                                         first == 0 ? 2 * timed_ : WGPU_QUERY_SET_INDEX_UNDEFINED,
                                         is_last ? 2 * timed_ + 1 : WGPU_QUERY_SET_INDEX_UNDEFINED};
    const WGPUComputePassDescriptor descriptor{
        nullptr, {}, is_timing_ && (first == 0 || is_last) ? &stamps : nullptr};
    const auto pass = own(wgpu().CommandEncoderBeginComputePass(encoder, &descriptor),
                          wgpu().ComputePassEncoderRelease);
    for (size_t n = first; n < end; ++n) record(pass.get(), dispatches[n], n);
    wgpu().ComputePassEncoderEnd(pass.get());
  }

  void await_queue() {
    const WGPUQueueWorkDoneCallbackInfo unheard{nullptr, WGPUCallbackMode_AllowSpontaneous,
                                                [](auto... /*unused*/) {}, nullptr, nullptr};
    implementation().poll(device_, wgpu().QueueOnSubmittedWorkDone(queue_.get(), unheard), true);
    staged_ = 0;
  }

  void read_back(void* to, uint64_t bytes) {
    std::optional<Mapping> mapping;
    attempt("read a buffer",
            [&] { mapping.emplace(device_, readable_.buffer, bytes).has_ended(true); });
    staged_ = 0;
    mapping->finish(to);
  }

  void create_timestamps() {
    if (wgpu().DeviceHasFeature(device_, WGPUFeatureName_TimestampQuery) == 0) {
      fail(ErrorKind::unsupported, "the WebGPU device has no timestamp-query feature");
    }
    resolved_ = create(sizeof(uint64_t) * 2 * kTimedSubmissions,
                       WGPUBufferUsage_QueryResolve | WGPUBufferUsage_CopySrc);
    attempt("create timestamps", [&] {
      const WGPUQuerySetDescriptor set{nullptr, {}, WGPUQueryType_Timestamp, 2 * kTimedSubmissions};
      timestamps_ = own(wgpu().DeviceCreateQuerySet(device_, &set), wgpu().QuerySetRelease);
    });
  }

  void collect_times() {
    std::vector<uint64_t> ticks(size_t{2} * std::exchange(timed_, 0));
    if (ticks.empty()) return;
    run("read timestamps", [&](WGPUCommandEncoder encoder) {
      wgpu().CommandEncoderResolveQuerySet(encoder, timestamps_.get(), 0, ticks.size(),
                                           buffer_of(resolved_), 0);
    });
    read(ticks.data(), {resolved_, 0, sizeof(uint64_t) * ticks.size()});
    const double tick = implementation().seconds_per_tick(queue_.get());
    for (size_t n = 0; n < ticks.size(); n += 2) {
      seconds_ += tick * static_cast<double>(ticks[n + 1] - ticks[n]);
    }
  }

  const int process_ = platform::process_id();
  /// The caller's buffers that the present attempt has checked.
  std::set<WGPUBuffer> found_usable_;
  std::shared_ptr<WGPUDeviceImpl> owner_;
  WGPUDevice device_;
  std::shared_ptr<WGPUQueueImpl> queue_;
  Handle parameters_;
  std::shared_ptr<WGPUBindGroupLayoutImpl> group_layout_;
  std::shared_ptr<WGPUPipelineLayoutImpl> layout_;
  Stretch readable_;
  ReportQueue reports_;
  /// The bytes written since the last wait.
  uint64_t staged_ = 0;

  std::shared_ptr<WGPUQuerySetImpl> timestamps_;
  Handle resolved_;
  bool is_timing_ = false;
  uint32_t timed_ = 0;
  double seconds_ = 0;
};

}  // namespace

std::unique_ptr<Driver> driver_for(std::shared_ptr<WGPUDeviceImpl> device) {
  return std::make_unique<NativeDriver>(std::move(device));
}

Handle borrowed(WGPUBuffer buffer) {
  wgpu().BufferAddRef(buffer);
  return {buffer, GiveBack{}};
}

}  // namespace foveal::webgpu
