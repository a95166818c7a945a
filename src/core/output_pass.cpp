#include "core/validate.hpp"
#include "core/value_range.hpp"
#include "core/wrapper.hpp"

namespace foveal {
namespace {

class OutputPass final : public Passes {
 public:
  OutputPass(const Problem& p, Arena& arena) : p_(p), inner_(p) {
    inner_.out = plain_output(p, float_dtype(p.q.dtype));
    inner_.out.data = arena.take(p.query_tokens() * inner_.out.token_stride);
    inner_.out_rotation = {};
  }

  [[nodiscard]] const Problem& inner() const override { return inner_; }

  [[nodiscard]] double seconds(double inner_seconds) const override {
    // The penalty only has to break near ties, in favour of a route that needs no such pass.
    constexpr double kPenalty = 1.2;
    return kPenalty * inner_seconds;
  }

  void queue_after(const Context& context) const override {
    const ConvertProblem last{p_.device,
                              p_.heads,
                              {inner_.out, p_.out, p_.dv, p_.out.dtype == DType::fp8},
                              p_.out_rotation};
    if (p_.device.kind == DeviceKind::cpu) expect_in_range(last);
    backend_for(p_.device.kind).convert(last, context);
  }

 private:
  const Problem& p_;
  Problem inner_;
};

}  // namespace

std::unique_ptr<Passes> output_pass(const Problem& p, Arena& arena) {
  if (!p.transforms_output()) return nullptr;
  return std::make_unique<OutputPass>(p, arena);
}

}  // namespace foveal
