// A case of the conformance suite, cut in two where JavaScript reads the results back.
#include <emscripten/bind.h>

#include "browser.hpp"
#include "core/validate.hpp"
#include "dispatch/planner.hpp"
#include "verify/judge.hpp"
#include "verify/sample.hpp"
#include "webgpu/gpu.hpp"

namespace foveal::web {
namespace {

/// The typical cases, then random ones.
verify::Case case_number(unsigned number) {
  const std::vector typical = verify::typical_cases();
  return number < typical.size() ? typical[number] : verify::draw_case(number);
}

/// A software adapter would take many seconds over the larger cases.
bool is_affordable(const Problem& p) {
  constexpr int64_t kMostSoftwareProducts = int64_t{1} << 24;
  return webgpu::facts_of(kDevice).power != webgpu::Power::software ||
         p.query_tokens() * p.heads * p.max_keys * (p.d + p.dv) <= kMostSoftwareProducts;
}

class Trial {
 public:
  explicit Trial(unsigned number) : sample_(case_number(number)) {}

  [[nodiscard]] std::string description() const { return describe(sample_.spec); }

  [[nodiscard]] bool suits(const std::string& route) const {
    return guarded([&] {
      Problem problem = validate(sample_.call);
      problem.device = kDevice;
      return !refusal(*find_route(route).second, problem) && is_affordable(problem);
    });
  }

  /// Queues the call. Returns the memory of each output, with the poison around it.
  val start(const std::string& route) {
    return guarded([&] {
      const verify::Placement& placed = placed_.emplace(sample_.memory, kDevice);
      Call call = placed(sample_.call);
      call.route = route;
      attention(call);
      val stretches = val::array();
      for (const std::optional<Tensor>& output : {sample_.call.out, sample_.call.lse}) {
        if (!output) continue;
        const std::byte* block = static_cast<std::byte*>(placed(*output).data) - start_of(*output);
        stretches.call<void>("push", to_javascript(webgpu::Session(kDevice)->memory.find(
                                         block, block_of(*output).bytes)));
      }
      return stretches;
    });
  }

  /// Takes a `Uint8Array` for each of those. Returns `{failure, error}` as in `verify::Finding`.
  [[nodiscard]] val judge(const val& contents) const {
    const auto read = [&](int n, const std::optional<Tensor>& output) {
      if (!output) return verify::Output{};
      verify::Output copy{std::vector<std::byte>(block_of(*output).bytes), start_of(*output)};
      const val view(emscripten::typed_memory_view(copy.bytes.size(),
                                                   reinterpret_cast<uint8_t*>(copy.bytes.data())));
      view.call<void>("set", contents[n].call<val>("subarray", 0, copy.bytes.size()));
      return copy;
    };
    const verify::Finding finding =
        verify::Judge(sample_.call)({read(0, sample_.call.out), read(1, sample_.call.lse)});
    val result = val::object();
    result.set("failure", finding.failure);
    result.set("error", finding.error);
    return result;
  }

 private:
  [[nodiscard]] const verify::Block& block_of(const Tensor& t) const {
    return sample_.memory.blocks().at(sample_.memory.block_of(t));
  }
  [[nodiscard]] int64_t start_of(const Tensor& t) const {
    return static_cast<std::byte*>(t.data) - block_of(t).data();
  }

  verify::Sample sample_;
  std::optional<verify::Placement> placed_;
};

}  // namespace

EMSCRIPTEN_BINDINGS(trial) {
  emscripten::class_<Trial>("Trial")
      .constructor<unsigned>()
      .function("description", &Trial::description)
      .function("suits", &Trial::suits)
      .function("start", &Trial::start)
      .function("judge", &Trial::judge);
}

}  // namespace foveal::web
