#include "cuda/sm80/routes.hpp"

#include "core/fail.hpp"
#include "cuda/runtime/runtime.hpp"
#include "cuda/schedule/route.hpp"
#include "cuda/sm80/configs.hpp"
#include "cuda/sm80/gather.hpp"

namespace foveal::cuda::sm80 {
namespace {

constexpr int kWarpThreads = 32;

constexpr int kMostDecodeRows = 64;
constexpr int kLongestShortSequence = 32;

constexpr Features kServes = kMasksAndScores | kBlockMask | kRaggedBatches | kEveryFormat |
                             kDsMlaCache | kTreeMask | Features{Feature::capped_key_bias};

/// `Variant::tile` is a `WorkerConfig`'s number.
template <Family F>
struct Kernels : ScheduledKernels {
  static Refusal declines(const Problem& p) {
    if (F == Family::decode) return too_long_for_decoding(p, kMostDecodeRows);
    if (F == Family::short_sequences &&
        std::max(p.expected_queries, p.max_keys) > kLongestShortSequence) {
      return fmt::format("it takes at most {} queries and keys", kLongestShortSequence);
    }
    return std::nullopt;
  }

  static std::vector<int> tiles(const Problem& p) {
    std::vector<int> numbers;
    for (const WorkerConfig& config : configs_for(p, F)) numbers.push_back(config.number());
    return numbers;
  }

  static TileShape tile_shape(const Problem& p, int tile) {
    return sm80::tile_shape(p, WorkerConfig::numbered(tile), F);
  }

  /// The scheduler's estimate is of an ideal stream. These kernels start slower and stay a little
  /// under it.
  static double seconds(double estimated) {
    constexpr double kShareOfIdeal = 0.94;
    constexpr double kStartSeconds = 3e-6;
    return estimated / kShareOfIdeal + kStartSeconds;
  }

  /// The launches for the parts of a wide V share one schedule.
  static void launch(const Problem& p, int tile, const Schedule& schedule, const Context& context) {
    const WorkerConfig config = WorkerConfig::numbered(tile);
    const int block_workers = workers_per_block(p, config, F);
    for (int channel = 0; channel < p.dv; channel += kShapes[config.shape].dv) {
      Arguments args = arguments_for(p, config, channel);
      args.schedule = schedule;
      const Grid grid{ceil_div(schedule.workers, block_workers),
                      block_workers * config.warps * kWarpThreads,
                      block_workers * args.worker_bytes};
      cuda::launch(kernel_for(p, config.shape), &args, grid, p.device, context);
      finish_schedule(args.problem, schedule, context);
    }
  }
};

/// Batch invariance runs every length on the prefill route.
template <Family F>
Route route(std::string_view name, std::string_view summary) {
  return scheduled_route<Kernels<F>>(
      {.name = name,
       .summary = summary,
       .evidence = Evidence::hardware,
       .serves = F == Family::prefill ? kServes | kBatchInvariance | kDropout : kServes,
       .wrappers = {kOutputPass},
       .unavailable = unavailable});
}

Bid gather_bid(const Problem& p, const Context& /*context*/) {
  if (!p.lists_keys()) return {"it needs indices or extra"};
  // A warp spends about this long on a channel of a key or value.
  constexpr double kSecondsPerChannel = 4e-9;
  constexpr int kWarpsPerMultiprocessor = 24;
  const int64_t warps = int64_t{kWarpsPerMultiprocessor} * gpu(p.device).multiprocessors;
  const auto rounds = static_cast<double>(ceil_div(p.query_tokens() * p.heads, warps));
  const double keys = 1.0 + (p.indices ? p.index_count : p.max_keys) + p.extra.index_count;
  return {.seconds = rounds * keys * (p.d + p.dv) * kSecondsPerChannel, .variant = Variant{}};
}

}  // namespace

Refusal unavailable(Device device) {
  if (Refusal reason = absent(device)) return reason;
  if (gpu(device).architecture >= FOVEAL_OLDEST_ARCHITECTURE) return std::nullopt;
  return fmt::format("this build starts at compute capability {}.{}, and {} is older",
                     FOVEAL_OLDEST_ARCHITECTURE / 10, FOVEAL_OLDEST_ARCHITECTURE % 10,
                     gpu(device).name);
}

Route prefill_route() {
  return route<Family::prefill>("cuda.sm80.prefill",
                                "mma.sync on any GPU: every dtype, head size and layout");
}

Route decode_route() {
  return route<Family::decode>("cuda.sm80.decode",
                               "mma.sync, warps that stream split keys: quantized caches");
}

Route short_route() {
  return route<Family::short_sequences>("cuda.sm80.short",
                                        "mma.sync, a head for each warp: very short sequences");
}

Route gather_route() {
  return {.name = "cuda.sm80.gather",
          .summary = "a warp for each row, without tensor cores: keys listed in indices or extra",
          .evidence = Evidence::hardware,
          .serves = kServes | kBatchInvariance | kListedKeys,
          .wrappers = {kOutputPass},
          .unavailable = unavailable,
          .bid = gather_bid,
          .variants = [](const Problem&, const Context&) { return std::vector{Variant{}}; },
          .workspace_bytes = [](const Problem&, Variant, const Context&) { return size_t{0}; },
          .launch = [](const Problem& p, Variant, std::byte*,
                       const Context& context) { launch_gather(p, context); }};
}

}  // namespace foveal::cuda::sm80
