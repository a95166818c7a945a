#include "cuda/sm100/routes.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "cuda/runtime/versions.hpp"
#include "cuda/schedule/route.hpp"
#include "cuda/sm100/arguments.hpp"
#include "cuda/tma/wide_rules.hpp"

namespace foveal::cuda::sm100 {
namespace {

enum class Family { decode, prefill, wide };

// Nominal rates of one multiprocessor, which only have to rank the shapes. None is measured.
constexpr double kFlopRate = 11e12;
constexpr double kLoadRate = 70e9;
constexpr double kTileSeconds = 1e-6;
/// The output leaves tensor memory in runs of this many channels.
constexpr int kRunChannels = kFp8OutputChannels;

bool gathers(const Problem& p, int shape) { return shape == kWide && wide::gathers(p); }

Kernel kernel_for(const Problem& p, int shape) {
  constexpr std::array kFinders{find_kernel<kTwoSlabs>, find_kernel<kOneSlab>, find_kernel<kWide>};
  return kFinders.at(shape)(p.q.dtype, gathers(p, shape));
}

std::vector<int> shapes_for(const Problem& p, Family family) {
  if (family == Family::wide) return {kWide};
  const Shape& two = kShapes[kTwoSlabs];
  if (family == Family::decode || p.d > two.d || p.dv > two.dv) return {kOneSlab};
  // The shape decides the order of the sums, so lengths must have no say in it.
  if (p.batch_invariant) return {kTwoSlabs};
  return {kTwoSlabs, kOneSlab};
}

/// Shares out the panels that the queries leave, by what a block of keys and of values takes. A
/// slot of two panels halves the barriers and the instructions for the values.
void lay_out_streams(Arguments& args, const Shape& shape) {
  const auto stream = [&](int channels, int first, int most) {
    const int block = ceil_div(channels, kPanelChannels);
    const int slot = block % 2 == 0 && !args.gathers ? 2 : 1;
    return Stream{first, first + std::max(most / slot * slot, block), slot, block};
  };
  const Problem& p = args.problem;
  const int key_panels = ceil_div(p.d, kPanelChannels);
  const int value_panels = ceil_div(p.dv, kPanelChannels);
  const int first = shape.slabs * key_panels;
  const int left = shape.panels() - first;
  if (args.shares_values) {
    args.keys = args.values = stream(p.d, first, left);
    return;
  }
  args.values = stream(p.dv, first, left * value_panels / (key_panels + value_panels));
  args.keys = stream(p.d, args.values.end_panel, shape.panels() - args.values.end_panel);
}

Arguments describe(const Problem& source, const Problem& p, const Schedule& schedule, int shape) {
  const bool by_rows = gathers(source, shape);
  const TmaArguments described =
      by_rows ? wide::describe_for_gathering(p, schedule)
              : cuda::describe(p, schedule, box_keys(p, kShapes.at(shape).rows));
  Arguments args{described, {}, {}, wide::shares_all_values(p), !has_plain_scores(p), source};
  args.gathers = by_rows;
  lay_out_streams(args, kShapes.at(shape));
  return args;
}

/// `Variant::tile` is an index into `kShapes`.
template <Family F>
struct Kernels : ScheduledKernels {
  static Refusal declines(const Problem& p) {
    if (F == Family::wide) return wide::beyond_limits(p);
    if (Refusal reason = misfit(p)) return reason;
    const Shape& shape = kShapes[kOneSlab];
    if (p.d > shape.d || p.dv > shape.dv) {
      return fmt::format("it needs head sizes up to {}, not {} and {}", shape.d, p.d, p.dv);
    }
    return F == Family::decode ? too_long_for_decoding(p, shape.rows) : std::nullopt;
  }

  static Problem as_scheduled(const Problem& p) { return wide::as_scheduled(p); }

  static std::vector<int> tiles(const Problem& p) {
    std::vector<int> shapes = shapes_for(p, F);
    if (kernel_for(p, shapes.front()).function == nullptr) shapes.clear();
    return shapes;
  }

  static TileShape tile_shape(const Problem& p, int index) {
    const Shape& shape = kShapes.at(index);
    // 64 rows take the tensor cores as long as 128.
    const double flops = 2.0 * shape.slabs * kShapes[kOneSlab].rows * shape.rows * (p.d + p.dv);
    const double bytes = 2.0 * shape.rows * (p.d + (shares_values(p) ? 0 : p.dv));
    return {.slab_rows = shape.rows,
            .slabs = shape.slabs,
            .block_keys = shape.rows,
            .key_alignment = p.page_table && !gathers(p, index) ? box_keys(p, shape.rows) : 1,
            .workers = gpu(p.device).multiprocessors,
            .block_seconds = std::max(flops / kFlopRate, bytes / kLoadRate),
            .tile_seconds = kTileSeconds,
            .memory_share = 1,
            .most_queries = p.lists_keys() ? 1 : kMaxCount,
            .channel_parts = ceil_div(p.dv, kRunChannels),
            .has_equal_tiles = p.lists_keys()};
  }

  static void launch(const Problem& source, int tile, const Schedule& schedule,
                     const Context& context) {
    const Problem p = as_scheduled(source);
    const Arguments args = describe(source, p, schedule, tile);
    const Kernel kernel = kernel_for(source, tile);
    cuda::launch(kernel.function, &args, {schedule.workers, kernel.threads, kernel.shared_bytes},
                 p.device, context);
    finish_schedule(p, schedule, context);
  }
};

Refusal unavailable(Device device) {
  if (Refusal reason = absent(device)) return reason;
  const int architecture = find_kernel<kOneSlab>(DType::bf16, false).architecture;
  if (gpu(device).architecture == architecture) return std::nullopt;
  if (family_of(gpu(device).architecture) == architecture) {
#ifdef FOVEAL_SM100_FAMILY
    return std::nullopt;
#else
    return fmt::format("on {} it needs a build with CUDA 12.9 or newer", gpu(device).name);
#endif
  }
  return fmt::format("it needs a Blackwell GPU of compute capability 10.0 or 10.3, not {}",
                     gpu(device).name);
}

template <Family F>
Route route(std::string_view name, std::string_view summary, Features further) {
  return scheduled_route<Kernels<F>>(
      {.name = name,
       .summary = summary,
       .evidence = Evidence::emulated,
       .serves = kMasksAndScores | kRaggedBatches | kOutputTransforms | further,
       .wrappers = {kOutputPassUnless<wide::transforms_output>},
       .unavailable = unavailable});
}

}  // namespace

/// Batch invariance runs every length on the prefill route.
Route decode_route() {
  return route<Family::decode>(
      "cuda.sm100.decode", "TMA and tcgen05, 128 rows a tile and split keys: short queries", {});
}

Route prefill_route() {
  return route<Family::prefill>(
      "cuda.sm100.prefill", "TMA and tcgen05, 128 or 256 rows a tile: prompts and mixed batches",
      kBatchInvariance);
}

Route wide_route() {
  return route<Family::wide>("cuda.sm100.wide",
                             "tcgen05 for head sizes above 256, and for indices and extra",
                             kBatchInvariance | kListedKeys | Features{Feature::fp8_bf16});
}

}  // namespace foveal::cuda::sm100
