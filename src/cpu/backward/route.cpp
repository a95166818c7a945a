// The CPU's backward route. Its two variants give the same bits:
//
//   tile 0   one pass, whose regions are whole key heads
//   tile 1   a pass for dQ and one for dK and dV. That takes seven products in place of five, and
//            has regions for any number of threads.
#include "cpu/backward/route.hpp"

#include <hwy/detect_compiler_arch.h>

#include "cpu/backward/outputs.hpp"
#include "cpu/cancellation.hpp"
#include "cpu/rules.hpp"
#include "cpu/thread_pool.hpp"

namespace foveal::cpu::backward {
namespace {

constexpr int kOnePass = 0;
constexpr int kTwoPasses = 1;
/// The time of two passes over that of one.
constexpr double kTwoPassCost = 1.5;
/// The keys of a region in the second pass, for which it lays out every block again.
constexpr int kRegionKeys = 2 * kTileKeys;

/// An axis, cut into equal pieces.
struct Cut {
  int total = 0;
  int size = std::max(total, 1);

  [[nodiscard]] int pieces() const { return std::max(ceil_div(total, size), 1); }
  /// Takes its own piece from an index over several cuts.
  Span take(int64_t& index) const {
    const int first = static_cast<int>(index % pieces()) * size;
    index /= pieces();
    return {first, std::min(size, total - first)};
  }
};

/// Regions that write to no common element.
struct Pass {
  Cut sequences;
  Cut kv_heads;
  Cut queries;
  Cut keys;
  bool owns_queries = false;
  bool owns_keys = false;

  [[nodiscard]] int64_t size() const {
    return int64_t{sequences.pieces()} * kv_heads.pieces() * queries.pieces() * keys.pieces();
  }
  Region operator[](int64_t index) const {
    // Under causality the last queries and the first keys take longest, so they start first.
    if (!owns_keys) index = size() - 1 - index;
    const Span own_keys = keys.take(index);
    const Span own_queries = queries.take(index);
    const Span heads = kv_heads.take(index);
    return {sequences.take(index), heads,    own_queries, {own_keys.first, own_keys.end()},
            owns_queries,          owns_keys};
  }
};

/// Plans are made for this, so that one workspace serves any `kv_lengths`.
BackwardProblem with_all_keys(BackwardProblem p) {
  p.kv_lengths = {};
  return p;
}

int most_keys(const Problem& p) {
  if (!p.kv_offsets) return p.max_keys;
  int most = 0;
  for (int index = 0; index < p.batch; ++index) most = std::max(most, sequence_of(p, index).keys);
  return most;
}

/// A region spans each axis that the bias's gradient is summed over.
Pass first_pass(const BackwardProblem& p, int tile) {
  const auto cut = [&](int axis, int total, int size) {
    return p.d_bias && p.bias_shape[axis] == 1 ? Cut{total} : Cut{total, size};
  };
  const Cut queries =
      tile == kOnePass ? Cut{p.max_queries} : cut(2, p.max_queries, BlockShape(p).queries);
  return {cut(0, p.batch, 1), cut(1, p.kv_heads, 1), queries, {most_keys(p)}, true,
          tile == kOnePass};
}

Pass second_pass(const Problem& p) {
  return {{p.batch, 1}, {p.kv_heads, 1}, {p.max_queries}, {most_keys(p), kRegionKeys}, false, true};
}

/// Of one pass on one core.
double seconds_of(const Problem& p) { return 2.5 * seconds_now(p, Prefill::prices(p)); }

/// The share of one pass's work that its busiest thread gets.
double busiest_share(const BackwardProblem& p, int threads) {
  const Pass pass = first_pass(p, kOnePass);
  double total = 0;
  double longest = 0;
  for (int index = 0; index < p.batch; ++index) {
    const Sequence s = sequence_of(p, index);
    const double work = static_cast<double>(s.queries) * keys_per_query(p, s.keys);
    total += work;
    longest = std::max(longest, work);
  }
  const auto rounds = static_cast<double>(ceil_div<int64_t>(pass.size(), threads));
  return std::max(rounds / static_cast<double>(pass.size()),
                  longest / (total + 1) / pass.kv_heads.pieces());
}

std::vector<Variant> variants(const Problem& problem, const Context& context) {
  const BackwardProblem p = with_all_keys(as_backward(problem));
  const int threads = threads_worth(seconds_of(p), pool_of(context).size());
  const Variant one{kOnePass, 1, threads};
  const Variant two{kTwoPasses, 1, threads};
  const int64_t regions = first_pass(p, kTwoPasses).size();
  const double share =
      0.5 / threads + 0.5 / static_cast<double>(std::min<int64_t>(threads, regions));
  if (kTwoPassCost * share < busiest_share(p, threads)) return {two, one};
  return {one, two};
}

Workspace workspace_of(const BackwardProblem& p, Variant variant, std::byte* memory) {
  if (variant.tile != kOnePass) return {p, kRegionKeys, variant.threads, memory};
  const int64_t workers = std::min<int64_t>(variant.threads, first_pass(p, kOnePass).size());
  return {p, most_keys(with_all_keys(p)), static_cast<int>(workers), memory};
}

Kernel current_kernel() {
#if HWY_ARCH_X86_64
  if (current_isa().kernels == &kAvx512Kernels) return kAvx512Kernel;
  if (current_isa().kernels == &kAvx2Kernels) return kAvx2Kernel;
#endif
  return kBaselineKernel;
}

void run_pass(const Pass& pass, const Workspace& workspace, int threads, const Context& context) {
  const Kernel kernel = current_kernel();
  Cancellation cancellation(context);
  Job job = workspace.job;
  job.cancellation = &cancellation;
  std::atomic<int64_t> next = 0;
  const auto work = [&](int worker) {
    const Scratch scratch = workspace.scratch(worker);
    cancellation.run_worker([&] {
      for (int64_t index = next++; index < pass.size(); index = next++) {
        kernel(job, pass[index], scratch);
      }
    });
  };
  const auto workers = static_cast<int>(std::min<int64_t>(threads, pass.size()));
  workers > 1 ? run_workers(pool_of(context), workers, work) : work(0);
  cancellation.rethrow();
}

void launch(const Problem& problem, Variant variant, std::byte* memory, const Context& context) {
  const BackwardProblem& p = as_backward(problem);
  const Workspace workspace = workspace_of(p, variant, memory);
  begin_outputs(workspace.job);
  run_pass(first_pass(p, variant.tile), workspace, variant.threads, context);
  if (variant.tile != kOnePass) run_pass(second_pass(p), workspace, variant.threads, context);
  finish_outputs(workspace.job);
}

}  // namespace

Route route(Evidence evidence) {
  return {.name = "cpu.backward",
          .summary = "gradients, with the same bits on any number of threads",
          .evidence = evidence,
          .operation = Operation::backward,
          .serves = kDifferentiable | kDropout,
          .unavailable = [](Device) { return Refusal(); },
          .bid = [](const Problem& p, const Context&) { return Bid{.seconds = seconds_of(p)}; },
          .variants = variants,
          .workspace_bytes =
              [](const Problem& p, Variant variant, const Context&) {
                return workspace_of(as_backward(p), variant, nullptr).bytes;
              },
          .launch = launch};
}

}  // namespace foveal::cpu::backward
