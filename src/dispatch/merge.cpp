#include "core/argument.hpp"
#include "core/fail.hpp"
#include "core/validate.hpp"

namespace foveal {

MergeProblem validate(std::span<const Part> parts, const Part& merged) {
  using enum DType;
  if (parts.empty()) bad_value("outs is empty, expected at least one result to merge");
  const Tensor& first = parts.front().out;
  const Argument anchor("outs[0]", first, first.device);
  if (first.rank == 0) bad_value("outs[0] has no axes, expected [..., dv]");

  MergeProblem problem{first.device, anchor.size(-2), anchor.size(-1), {}, {}};
  const auto read = [&](const Argument& out, const Argument& lse) {
    out.expect_dtype({f32, f16, bf16}).expect_shape(first.sizes(), "the shape of outs[0]");
    lse.expect_dtype({f32}).expect_shape(first.sizes().first(first.rank - 1),
                                         "the shape of outs[0] without its last axis");
    return MergePart{out.rows(), lse.view<3>()};
  };
  const Argument out("out", merged.out, first.device, "outs[0]");
  const Argument lse("lse", merged.lse, first.device, "outs[0]");
  for (size_t i = 0; i < parts.size(); ++i) {
    const std::string out_name = fmt::format("outs[{}]", i);
    const std::string lse_name = fmt::format("lses[{}]", i);
    problem.parts.push_back(read(Argument(out_name, parts[i].out, first.device, "outs[0]"),
                                 Argument(lse_name, parts[i].lse, first.device, "outs[0]")));
    for (const Argument& output : {out, lse}) {
      output.expect_apart_from(out_name, parts[i].out).expect_apart_from(lse_name, parts[i].lse);
    }
  }
  problem.merged = read(out.expect_distinct_elements(),
                        lse.expect_distinct_elements().expect_apart_from("out", merged.out));
  return problem;
}

void merge(std::span<const Part> parts, const Part& merged, const Context& context) {
  const MergeProblem problem = validate(parts, merged);
  const Backend& backend = backend_for(problem.device.kind);
  raise_reported_fault(backend, problem.device);
  if (merged.lse.elements() > 0) backend.merge(problem, context);
}

}  // namespace foveal
