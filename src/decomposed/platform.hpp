// What a back end gives the decomposed route, and the route that it gets for it.
#pragma once

#include <map>
#include <mutex>
#include <variant>

#include "core/route.hpp"
#include "decomposed/gemm.hpp"
#include "decomposed/jobs.hpp"

namespace foveal::decomposed {

using Job = std::variant<Pack, Softmax<false>, Softmax<true>, Finish, Poison, Digest>;

/// What a device sustains, each second.
struct Rates {
  double bytes = 0;
  double flops_16_bit = 0;
  double flops_f32 = 0;
};

class Platform {
 public:
  virtual ~Platform() = default;

  [[nodiscard]] virtual const Backend& backend() const = 0;
  /// Why the device is missing or cannot run the kernels, if so.
  [[nodiscard]] virtual Refusal absent(Device) const = 0;
  /// The planner asks on every call.
  [[nodiscard]] virtual Rates rates(Device) const = 0;
  /// Makes the device current for `work`.
  virtual void with_device(Device, const std::function<void()>& work) const = 0;
  /// Queues a kernel on the current device.
  virtual void launch(const Job&, Device, const Context&) const = 0;

  /// Opens the library at the first call. Throws if it cannot.
  [[nodiscard]] const GemmLibrary& library() const;
  /// The library's candidates, asked for once.
  using Candidates = std::shared_ptr<const std::vector<Algorithm>>;
  [[nodiscard]] Candidates candidates(const GemmShape&, const Queue&) const;
  [[nodiscard]] Queue queue(Device device, const Context& context) const {
    return {device, context.stream, backend().is_capturing(device, context)};
  }

 private:
  [[nodiscard]] virtual std::unique_ptr<GemmLibrary> open_library() const = 0;

  mutable std::once_flag opened_;
  mutable std::unique_ptr<GemmLibrary> library_;
  mutable std::string why_no_library_;
  mutable std::mutex mutex_;
  mutable std::map<std::pair<int, GemmShape>, Candidates> candidates_;
};

Refusal unavailable(const Platform&, Device);
Bid bid(const Platform&, const Problem&);
/// The one that is estimated fastest comes first.
std::vector<Variant> variants(const Platform&, const Problem&);
size_t workspace_bytes(const Platform&, const Problem&, Variant, const Context&);
void launch(const Platform&, const Problem&, Variant, std::byte* workspace, const Context&);

template <const Platform& (*Get)()>
Route route_on(std::string_view name, std::string_view summary, Evidence evidence) {
  return {.name = name,
          .summary = summary,
          .evidence = evidence,
          // A GEMM's shape is set on the host, which does not know a ragged batch's lengths, and
          // its bits depend on that shape, against batch invariance.
          .serves = kMasksAndScores | kEveryFormat,
          .wrappers = {kOutputPass},
          .unavailable = [](Device device) { return unavailable(Get(), device); },
          .bid = [](const Problem& p, const Context&) { return bid(Get(), p); },
          .variants = [](const Problem& p, const Context&) { return variants(Get(), p); },
          .workspace_bytes = [](const Problem& p, Variant variant,
                                const Context& c) { return workspace_bytes(Get(), p, variant, c); },
          .launch = [](const Problem& p, Variant variant, std::byte* workspace,
                       const Context& c) { launch(Get(), p, variant, workspace, c); },
          .loads_library = true};
}

}  // namespace foveal::decomposed
