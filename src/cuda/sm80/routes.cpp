#include "cuda/sm80/routes.hpp"

#include "core/fail.hpp"
#include "cuda/runtime/runtime.hpp"
#include "cuda/schedule/variants.hpp"
#include "cuda/sm80/configs.hpp"
#include "cuda/sm80/gather.hpp"

namespace foveal::cuda::sm80 {
namespace {

constexpr int kWarpThreads = 32;

constexpr int kMostDecodeRows = 64;
constexpr int kLongestShortSequence = 32;

Refusal unavailable(Device device) {
  if (Refusal reason = absent(device)) return reason;
  if (gpu(device).architecture >= FOVEAL_OLDEST_ARCHITECTURE) return std::nullopt;
  return fmt::format("this build starts at compute capability {}.{}, and {} is older",
                     FOVEAL_OLDEST_ARCHITECTURE / 10, FOVEAL_OLDEST_ARCHITECTURE % 10,
                     gpu(device).name);
}

template <Family F>
Refusal declines(const Problem& p) {
  if (p.indices) return "it does not gather keys through indices";
  if (F != Family::prefill && p.batch_invariant) {
    return "batch_invariant runs every length on the prefill route";
  }
  const int longest =
      p.q_offsets ? std::min(p.max_queries, p.q.token_count - p.batch + 1) : p.max_queries;
  if (F == Family::decode && int64_t{longest} * p.group() > kMostDecodeRows) {
    return fmt::format("it takes at most {} query rows for each key head", kMostDecodeRows);
  }
  if (F == Family::short_sequences && std::max(p.max_queries, p.max_keys) > kLongestShortSequence) {
    return fmt::format("it takes at most {} queries and keys", kLongestShortSequence);
  }
  if (FOVEAL_SAMPLE_KERNELS && configs_for(p, F).empty()) {
    return "this build has only a sample of its kernels";
  }
  return too_many_rows(p);
}

template <Family F>
Tiles tiles_for(const Problem& p) {
  Tiles tiles;
  for (const WorkerConfig& config : configs_for(p, F))
    tiles.emplace_back(config.number(), tile_shape(p, config, F));
  return tiles;
}

/// The scheduler's estimate is of an ideal stream. These kernels start slower and stay a little
/// under it.
template <Family F>
double cost(const Problem& p, const Context& /*context*/) {
  constexpr double kShareOfIdeal = 0.94;
  constexpr double kStartSeconds = 3e-6;
  return best_variant(p, tiles_for<F>(p)).seconds / kShareOfIdeal + kStartSeconds;
}

template <Family F>
size_t workspace_bytes(const Problem& p, Variant variant, const Context& /*context*/) {
  return schedule_bytes(p, tile_shape(p, WorkerConfig::numbered(variant.tile), F), variant.splits);
}

/// The launches for the parts of a wide V share one schedule.
template <Family F>
void launch_variant(const Problem& p, Variant variant, std::byte* workspace,
                    const Context& context) {
  const DeviceScope scope(p.device);
  const WorkerConfig config = WorkerConfig::numbered(variant.tile);
  const int block_workers = workers_per_block(p, config, F);
  const Schedule schedule =
      begin_schedule(p, tile_shape(p, config, F), variant.splits, workspace, context);
  for (int channel = 0; channel < p.dv; channel += kShapes[config.shape].dv) {
    Arguments args = arguments_for(p, config, channel);
    args.schedule = schedule;
    const Grid grid{ceil_div(schedule.workers, block_workers),
                    block_workers * config.warps * kWarpThreads, block_workers * args.worker_bytes};
    launch(kernel_for(p, config.shape), &args, grid, p.device, context);
    finish_schedule(args.problem, schedule, context);
  }
}

template <Family F>
Route route(std::string_view name, std::string_view summary) {
  return {
      .name = name,
      .summary = summary,
      .evidence = Evidence::hardware,
      .unavailable = unavailable,
      .declines = declines<F>,
      .cost = cost<F>,
      .choose = [](const Problem& p,
                   const Context&) { return best_variant(p, tiles_for<F>(p)).variant; },
      .variants = [](const Problem& p, const Context&) { return all_variants(p, tiles_for<F>(p)); },
      .workspace_bytes = workspace_bytes<F>,
      .launch = launch_variant<F>,
      .reads_scale_bytes = true};
}

/// A warp spends about this long on a channel of a key or value.
double gather_cost(const Problem& p, const Context& /*context*/) {
  constexpr double kSecondsPerChannel = 4e-9;
  constexpr int kWarpsPerMultiprocessor = 24;
  const int64_t warps = int64_t{kWarpsPerMultiprocessor} * gpu(p.device).multiprocessors;
  const auto rounds = static_cast<double>(ceil_div(p.query_tokens() * p.heads, warps));
  const double keys = 1.0 + (p.indices ? p.index_count : p.max_keys) + p.extra.index_count;
  return rounds * keys * (p.d + p.dv) * kSecondsPerChannel;
}

}  // namespace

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
  return {
      .name = "cuda.sm80.gather",
      .summary = "a warp for each row, without tensor cores: keys listed in indices or extra",
      .evidence = Evidence::hardware,
      .unavailable = unavailable,
      .declines =
          [](const Problem& p) { return p.lists_keys() ? Refusal{} : "it needs indices or extra"; },
      .cost = gather_cost,
      .choose = [](const Problem&, const Context&) { return Variant{}; },
      .variants = [](const Problem&, const Context&) { return std::vector{Variant{}}; },
      .workspace_bytes = [](const Problem&, Variant, const Context&) { return size_t{0}; },
      .launch = [](const Problem& p, Variant, std::byte*,
                   const Context& context) { launch_gather(p, context); },
      .reads_extra = true,
      .reads_scale_bytes = true};
}

}  // namespace foveal::cuda::sm80
