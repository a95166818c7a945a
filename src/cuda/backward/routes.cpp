// CUDA's backward routes. `Variant::splits` is the parts that a block of keys' queries are dealt
// in.
#include "cuda/backward/routes.hpp"

#include <algorithm>
#include <set>

#include "core/fail.hpp"
#include "cuda/backward/dealing.hpp"
#include "cuda/backward/passes.hpp"
#include "cuda/backward/pipeline.hpp"
#include "cuda/backward/sm80/kernels.hpp"
#include "cuda/backward/sm90/kernels.hpp"
#include "cuda/sm80/routes.hpp"
#include "cuda/sm90/routes.hpp"
#include "cuda/tma/arguments.hpp"

namespace foveal::cuda::backward {
namespace {

using enum DType;

/// The padding that a sequence's rows can get.
constexpr int64_t kMostPadding = 128;

/// Masks count as nothing: every kernel applies them.
bool has_only_a_scale(const Problem& p) { return !p.dropout && has_plain_scores(p, true); }

struct Portable {
  static constexpr double kFlopRate = 2.2e12;

  static Kernel kernel(const Problem& p, Scores kind, int shared_bytes) {
    const auto find = p.q.dtype == f32   ? sm80::find_kernel<f32>
                      : p.q.dtype == f16 ? sm80::find_kernel<f16>
                                         : sm80::find_kernel<bf16>;
    return find(std::max(p.d, p.dv), kind, shared_bytes);
  }

  /// Tile 1 is that of the GPUs with the least shared memory.
  static constexpr std::array kTiles{0, 1};
  static constexpr int kLeastSharedBytes = 99 * 1024;

  static Refusal declines(const Problem& /*p*/) { return std::nullopt; }

  static Kernels kernels(const BackwardProblem& p, int tile) {
    const int shared_bytes = tile == 0 ? gpu(p.device).shared_bytes : kLeastSharedBytes;
    return {
        .over_keys = kernel(p, has_only_a_scale(p) ? Scores::plain : Scores::general, shared_bytes),
        .for_bias = bias_kernel(p.q.dtype),
        .careful = kernel(p, Scores::general, shared_bytes)};
  }
};

#if FOVEAL_WITH_SM90
struct Hopper {
  static constexpr double kFlopRate = 5e12;
  static constexpr std::array kTiles{0};

  static Refusal declines(const Problem& p) {
    if (p.q.dtype == f32) return "it needs q, k and v all f16 or all bf16";
    if (std::max(p.d, p.dv) <= sm90::kMostWideChannels) return std::nullopt;
    return fmt::format("it needs head sizes up to {}, not {} and {}", sm90::kMostWideChannels, p.d,
                       p.dv);
  }

  static Scores scores_of(const Problem& p) {
    if (has_only_a_scale(p)) return Scores::plain;
    // The two kinds round differently, and the bias's alignment can follow the batch.
    if (p.batch_invariant) return Scores::general;
    const bool has_only_a_bias = p.bias && p.softcap == 0 && !p.alibi && !p.dropout;
    return has_only_a_bias && p.bias.dtype == p.q.dtype && !misfit("bias", bias_rows(p))
               ? Scores::biased
               : Scores::general;
  }

  template <DType Type>
  static Kernels kernels_in(const BackwardProblem& p) {
    Kernels kernels = Portable::kernels(p, 0);
    const int channels = std::max(p.d, p.dv);
    const Scores kind = scores_of(p);
    if (channels > sm90::kMostOnePassChannels) {
      kernels.over_keys = sm90::wide_kernel<Type>(p.d, p.dv, kind, true);
      kernels.over_queries = sm90::wide_kernel<Type>(p.d, p.dv, kind, false);
    } else {
      kernels.over_keys = sm90::one_pass_kernel<Type>(channels, kind);
      if (kind == Scores::biased) kernels.for_bias = sm90::bias_kernel<Type>(channels);
    }
    return kernels;
  }

  static Kernels kernels(const BackwardProblem& p, int /*tile*/) {
    return p.q.dtype == f16 ? kernels_in<f16>(p) : kernels_in<bf16>(p);
  }
};
#endif

template <class Family>
Bid bid(const Problem& p, const Context& /*context*/) {
  if (Refusal reason = Family::declines(p)) return {reason};
  const auto padded = [&](const Rows& rows, int heads) {
    return (int64_t{rows.outer_count} * rows.token_count + (p.batch + 1) * kMostPadding) * heads;
  };
  if (const int64_t rows = std::max(padded(p.q, p.heads), padded(p.k, p.kv_heads));
      rows > kMaxCount) {
    return {
        fmt::format("it takes at most {} rows, counting {} of padding for each sequence and "
                    "head, not {}",
                    kMaxCount, kMostPadding, rows)};
  }
  const Kernel kernel = Family::kernels(as_backward(p), 0).over_keys;
  if (kernel.function == nullptr) return {"this build has only a sample of its kernels"};
  const double scores = static_cast<double>(p.query_tokens()) * p.heads * p.max_keys;
  const double flops = (scores + 1) * (6 * p.d + 4 * p.dv);
  return {.seconds = flops / (Family::kFlopRate * gpu(p.device).multiprocessors),
          .variant = Variant{0, best_parts(p, kernel)}};
}

template <class Family>
std::vector<Variant> variants(const Problem& p, const Context& /*context*/) {
  std::vector<Variant> all;
  std::set<const void*> known;
  for (const int tile : Family::kTiles) {
    const Kernel kernel = Family::kernels(as_backward(p), tile).over_keys;
    if (!known.insert(kernel.function).second) continue;
    const int best = best_parts(p, kernel);
    all.push_back({tile, best});
    if (p.batch_invariant) break;
    if (best > 1 || p.max_queries > kernel.queries) all.push_back({tile, best == 1 ? 2 : 1});
  }
  return all;
}

template <class Family>
Pipeline pipeline_of(const Problem& p, Variant variant, Arena& arena) {
  return {as_backward(p), Family::kernels(as_backward(p), variant.tile), variant.splits, arena};
}

template <class Family>
Route route(std::string_view name, std::string_view summary, Refusal (*unavailable)(Device)) {
  return {.name = name,
          .summary = summary,
          .evidence = Evidence::hardware,
          .operation = Operation::backward,
          .serves = kDifferentiable | kDropout,
          .wrappers = {{{}, staging_passes}},
          .unavailable = unavailable,
          .bid = bid<Family>,
          .variants = variants<Family>,
          .workspace_bytes =
              [](const Problem& p, Variant variant, const Context&) {
                Arena arena;
                pipeline_of<Family>(p, variant, arena);
                return arena.used();
              },
          .launch =
              [](const Problem& p, Variant variant, std::byte* workspace, const Context& context) {
                Arena arena(workspace);
                pipeline_of<Family>(p, variant, arena).queue(context);
              }};
}

}  // namespace

std::vector<Route> routes() {
  std::vector<Route> all;
#if FOVEAL_WITH_SM90
  all.push_back(route<Hopper>("cuda.sm90.backward",
                              "gradients with TMA and wgmma, summed in a fixed order",
                              cuda::sm90::unavailable));
#endif
  all.push_back(route<Portable>("cuda.sm80.backward",
                                "gradients with mma.sync, for every dtype and head size",
                                cuda::sm80::unavailable));
  return all;
}

}  // namespace foveal::cuda::backward
