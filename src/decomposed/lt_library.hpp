// cuBLASLt and hipBLASLt take the same calls. An `Api` gives one's types, constants and functions.
#pragma once

#include <map>
#include <mutex>

#include "core/fail.hpp"
#include "decomposed/gemm.hpp"
#include "platform/shared_library.hpp"

namespace foveal::decomposed {

template <class Api>
class LtLibrary final : public GemmLibrary {
 public:
  explicit LtLibrary(const char* file) : api_{platform::SharedLibrary(file)} {}

  [[nodiscard]] std::string name_and_version(const Queue& queue) const override {
    return fmt::format("{} {}", Api::kName, api_.version(handle(queue)));
  }

  [[nodiscard]] std::vector<Algorithm> candidates(const GemmShape& shape,
                                                  const Queue& queue) const override {
    const Description described = describe(shape);
    const auto preference =
        make<typename Api::Preference>(api_.create_preference, api_.destroy_preference);
    set(api_.set_preference, preference, Api::kMostWorkspace, uint64_t{kMostGemmWorkspace});
    for (const auto& [attribute, value] : Api::kPreferences) {
      set(api_.set_preference, preference, attribute, value);
    }
    std::vector<typename Api::Result> results(kMostCandidates);
    int count = 0;
    const auto status = api_.heuristic(handle(queue), described.product.get(), described.a.get(),
                                       described.b.get(), described.d.get(), described.d.get(),
                                       preference.get(), kMostCandidates, results.data(), &count);
    // The libraries have several statuses for "no such GEMM".
    results.resize(status == Api::kSuccess ? clamp(count, 0, kMostCandidates) : 0);

    std::vector<Algorithm> usable;
    for (const auto& result : results) {
      if (result.state != Api::kSuccess || result.workspaceSize > kMostGemmWorkspace) continue;
      usable.push_back({.workspace_bytes = result.workspaceSize});
      static_assert(sizeof result.algo <= sizeof usable.back().words);
      std::memcpy(usable.back().words.data(), &result.algo, sizeof result.algo);
    }
    return usable;
  }

  void multiply(const Gemm& gemm, const Algorithm& algorithm, std::byte* workspace,
                const Queue& queue) const override {
    const Description described = describe(gemm.shape);
    decltype(Api::Result::algo) algo;
    std::memcpy(static_cast<void*>(&algo), algorithm.words.data(), sizeof algo);
    check(api_.multiply(handle(queue), described.product.get(), &gemm.alpha, gemm.a,
                        described.a.get(), gemm.b, described.b.get(), &gemm.beta, gemm.d,
                        described.d.get(), gemm.d, described.d.get(), &algo, workspace,
                        algorithm.workspace_bytes, static_cast<typename Api::Stream>(queue.stream)),
          "multiply");
  }

 private:
  template <class Pointer>
  using Owned = std::unique_ptr<std::remove_pointer_t<Pointer>, typename Api::Status (*)(Pointer)>;

  struct Description {
    Owned<typename Api::Product> product;
    Owned<typename Api::Layout> a;
    Owned<typename Api::Layout> b;
    Owned<typename Api::Layout> d;
  };

  static void check(typename Api::Status status, const char* action) {
    if (status == Api::kSuccess) return;
    fail(status == Api::kOutOfMemory ? ErrorKind::out_of_memory : ErrorKind::device,
         "{} could not {}: status {}", Api::kName, action, static_cast<int>(status));
  }

  template <class Pointer>
  static Owned<Pointer> make(auto create, auto destroy, auto... arguments) {
    Pointer created = nullptr;
    check(create(&created, arguments...), "describe a GEMM");
    return {created, destroy};
  }

  static void set(auto setter, const auto& owned, auto attribute, auto value) {
    check(setter(owned.get(), attribute, &value, sizeof value), "describe a GEMM");
  }

  Owned<typename Api::Layout> matrix(DType dtype, int rows, int columns, int batch,
                                     Strides strides) const {
    const auto type = dtype == DType::f32   ? Api::kF32
                      : dtype == DType::f16 ? Api::kF16
                                            : Api::kBf16;
    auto layout = make<typename Api::Layout>(api_.create_layout, api_.destroy_layout, type, rows,
                                             columns, strides.column);
    set(api_.set_layout, layout, Api::kBatchCount, int32_t{batch});
    set(api_.set_layout, layout, Api::kBatchStride, strides.batch);
    return layout;
  }

  Description describe(const GemmShape& s) const {
    Description described{
        make<typename Api::Product>(api_.create_product, api_.destroy_product, Api::kSumInF32,
                                    Api::kF32),
        matrix(s.input, s.transposes_a ? s.k : s.m, s.transposes_a ? s.m : s.k, s.batch, s.a),
        matrix(s.input, s.k, s.n, s.batch, s.b), matrix(s.output, s.m, s.n, s.batch, s.d)};
    if (s.transposes_a) {
      set(api_.set_product, described.product, Api::kOperationOnA, int32_t{Api::kTranspose});
    }
    return described;
  }

  /// A handle that holds device memory serves one stream, and cannot be made during a capture.
  typename Api::Handle handle(const Queue& queue) const {
    const std::scoped_lock lock(mutex_);
    auto& of_device = handles_[queue.device.index];
    void* const stream = Api::kHandleHoldsMemory ? queue.stream : nullptr;
    if (const auto found = of_device.find(stream); found != of_device.end()) return found->second;
    if (Api::kHandleHoldsMemory && queue.is_capturing) {
      fail(ErrorKind::unsupported,
           "{} cannot start during a graph capture: make the call once on this stream before",
           Api::kName);
    }
    typename Api::Handle created = nullptr;
    check(api_.create(&created), "start");
    if (api_.version(created) < Api::kOldestVersion) {
      fail(ErrorKind::unsupported, "{} has version {}, expected at least {}", Api::kName,
           api_.version(created), Api::kOldestVersion);
    }
    return of_device[stream] = created;
  }

  Api api_;
  mutable std::mutex mutex_;
  /// Never destroyed: at exit the driver may be gone.
  mutable std::map<int, std::map<void*, typename Api::Handle>> handles_;
};

}  // namespace foveal::decomposed
