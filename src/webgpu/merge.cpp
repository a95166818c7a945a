#include "webgpu/merge.hpp"

#include <algorithm>
#include <bit>

#include "webgpu/gpu.hpp"

namespace foveal::webgpu {
namespace {

/// Eight lanes read 256 adjacent bytes.
constexpr int kLanes = 8;
constexpr int kPartialsPerGroup = 4;
/// Under `batch_invariant` the order of the sum must not follow the number of splits.
constexpr int kInvariantGroups = 4;

Grid grid_for(const Problem& p, int partials) {
  const auto wanted =
      static_cast<int>(std::bit_ceil<unsigned>(ceil_div(partials, kPartialsPerGroup)));
  const int groups = p.batch_invariant ? kInvariantGroups : std::min(wanted, kThreads / kLanes);
  return {.tile_rows = kThreads / kLanes / groups,
          .slices = std::max(ceil_div(p.dv, kLanes * kOctet), 1),
          .lanes = kLanes};
}

/// Copies a finished result into one of the partial results.
Launch import_launch(const Problem& merged, const MergePart& source, const Box& box,
                     const Partials& partials, int index) {
  Pass pass{merged, box, grid_for(merged, 1), &partials, index};
  pass.problem.q = source.out;
  pass.problem.d = merged.dv;
  Launch launch = pass.launch({"merge", {{"THREADS", kThreads}, {"IMPORTS", 1}}});
  launch.set("stats", {source.lse, pass.query_ranges()});
  launch.set("partials", 1U);
  return launch;
}

}  // namespace

Launch merge_launch(const Problem& p, const Box& box, const Partials& partials) {
  const Pass pass{
      .problem = output_of(p), .box = box, .grid = grid_for(p, partials.count), .from = &partials};
  Launch launch = pass.launch(
      {"merge",
       {{"THREADS", kThreads}, {"Q_VECTORS", 1}, {"OUT_VECTORS", has_vectors(p.out, p.dv)}}});
  launch.set("partials", static_cast<uint32_t>(partials.count));
  return launch;
}

void clear_padding(const Problem& p) {
  // The padding is the sequence after the last, and has no partial results.
  Problem padding = output_of(p);
  padding.sinks = {};
  padding.qkv_bias = {};
  padding.max_queries = p.q.token_count;
  Box whole = whole_of(padding);
  whole.sequences = {p.batch, p.batch + 1};
  const Session gpu(p.device);
  const auto excess = [&](const Box& box) {
    return static_cast<double>(merge_launch(padding, box, {}).excess(gpu->facts));
  };
  for (const Box& box : cut(whole, {&Box::tokens, &Box::kv_heads, &Box::members}, excess)) {
    Launch::submit(*gpu, std::array{merge_launch(padding, box, {})});
  }
}

void merge(const MergeProblem& merging) {
  Problem p;
  p.batch = merging.merged.out.outer_count;
  p.max_queries = p.q.token_count = merging.merged.out.token_count;
  p.heads = p.kv_heads = merging.heads;
  p.dv = merging.dv;
  p.out = merging.merged.out;
  p.lse = merging.merged.lse;
  const auto count = static_cast<int>(merging.parts.size());
  const auto launches = [&](const Box& box, std::byte* memory) {
    const Partials partials = partials_at(memory, p, box, count);
    std::vector<Launch> all;
    for (int n = 0; n < count; ++n)
      all.push_back(import_launch(p, merging.parts[n], box, partials, n));
    all.push_back(merge_launch(p, box, partials));
    return all;
  };
  const auto bytes = [&](const Box& box) {
    return partials_at(unplaced_memory(), p, box, count).bytes;
  };

  const Session gpu(merging.device);
  const auto excess = [&](const Box& box) {
    int64_t total = beyond_workspace(bytes(box), gpu->facts);
    for (const Launch& each : launches(box, unplaced_memory())) total += each.excess(gpu->facts);
    return static_cast<double>(total);
  };
  for (const Box& box :
       cut(whole_of(p), {&Box::sequences, &Box::queries, &Box::kv_heads}, excess)) {
    const std::shared_ptr<std::byte> memory = gpu->memory.scratch(bytes(box));
    for (const Launch& each : launches(box, memory.get())) Launch::submit(*gpu, {&each, 1});
  }
}

}  // namespace foveal::webgpu
