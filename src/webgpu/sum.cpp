#include "webgpu/sum.hpp"

#include <algorithm>

#include "webgpu/gpu.hpp"
#include "webgpu/pass.hpp"

namespace foveal::webgpu {
namespace {

constexpr int64_t kMostElements = int64_t{1} << 26;

/// The four axes of the arrays, in order.
std::array<Range, 4> ranges_of(const Box& box) {
  return {box.sequences, box.kv_heads, box.tokens, box.keys};
}

int64_t elements(const Box& box) {
  int64_t count = 1;
  for (const Range range : ranges_of(box)) count *= range.size();
  return count;
}

Launch sum_launch(const SumProblem& p, const Box& box) {
  Launch launch({"sum", {{"THREADS", kThreads}}}, ceil_div<int64_t>(elements(box), kThreads));
  const std::array ranges = ranges_of(box);
  launch.set("out", {p.out, ranges}, kOut);
  launch.set("a", {p.a, ranges});
  launch.set("b", {p.b, ranges});
  launch.set("keeps", {p.keeps, ranges});
  launch.set("lengths", {p.lengths, {ranges[0]}});
  launch.set("padding_term", p.padding_term);
  launch.set("sequences", ranges[0]);
  launch.set("heads", ranges[1]);
  launch.set("rows", ranges[2]);
  launch.set("columns", ranges[3]);
  return launch;
}

}  // namespace

void sum(const SumProblem& p) {
  const Session gpu(p.device);
  const Box whole{.sequences = {0, p.shape[0]},
                  .queries = kOnly,
                  .tokens = {0, p.shape[2]},
                  .kv_heads = {0, p.shape[1]},
                  .members = kOnly,
                  .pages = kOnly,
                  .keys = {0, p.shape[3]}};
  const auto excess = [&](const Box& box) {
    return static_cast<double>(sum_launch(p, box).excess(gpu->facts) +
                               std::max<int64_t>(elements(box) - kMostElements, 0));
  };
  const std::vector<Axis> axes{&Box::sequences, &Box::kv_heads, &Box::tokens, &Box::keys};
  for (const Box& box : cut(whole, axes, excess)) {
    Launch::submit(*gpu, std::array{sum_launch(p, box)});
  }
}

}  // namespace foveal::webgpu
