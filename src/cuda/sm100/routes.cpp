#include "cuda/sm100/routes.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "cuda/schedule/variants.hpp"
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

/// `Variant::tile` is the shape.
TileShape tile_shape(const Problem& p, int index) {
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

Refusal beyond_limits(const Problem& p, Family family) {
  if (family == Family::wide) return wide::beyond_limits(p);
  if (Refusal reason = misfit(p)) return reason;
  const Shape& shape = kShapes[kOneSlab];
  if (p.d > shape.d || p.dv > shape.dv) {
    return fmt::format("it needs head sizes up to {}, not {} and {}", shape.d, p.d, p.dv);
  }
  if (p.indices) return "it does not gather keys through indices";
  if (family == Family::prefill) return std::nullopt;
  if (p.batch_invariant) return "batch_invariant runs every length on the prefill route";
  const int longest =
      p.q_offsets ? std::min(p.max_queries, p.q.token_count - p.batch + 1) : p.max_queries;
  if (int64_t{longest} * p.group() <= shape.rows) return std::nullopt;
  return fmt::format("it takes at most {} query rows for each key head", shape.rows);
}

template <Family F>
Refusal declines(const Problem& p) {
  if (Refusal reason = beyond_limits(p, F)) return reason;
  if (kernel_for(p, shapes_for(p, F).front()).function == nullptr) {
    return "this build has only a sample of its kernels";
  }
  return too_many_rows(p);
}

Tiles tiles_for(const Problem& p, Family family) {
  Tiles tiles;
  for (const int shape : shapes_for(p, family)) tiles.emplace_back(shape, tile_shape(p, shape));
  return tiles;
}

template <Family F>
Bid bid(const Problem& p) {
  return best_variant(wide::as_scheduled(p), tiles_for(p, F));
}

template <Family F>
std::vector<Variant> variants(const Problem& p, const Context& /*context*/) {
  return all_variants(wide::as_scheduled(p), tiles_for(p, F));
}

size_t workspace_bytes(const Problem& p, Variant variant, const Context& /*context*/) {
  return schedule_bytes(wide::as_scheduled(p), tile_shape(p, variant.tile), variant.splits);
}

Arguments describe(const Problem& source, const Problem& p, const Schedule& schedule, int shape) {
  const bool by_rows = gathers(source, shape);
  const TmaArguments described =
      by_rows ? wide::describe_for_gathering(p, schedule)
              : cuda::describe(p, schedule, box_keys(p, kShapes.at(shape).rows));
  Arguments args{described, {},    {}, wide::shares_all_values(p), !has_plain_scores(p),
                 by_rows,   source};
  lay_out_streams(args, kShapes.at(shape));
  return args;
}

void launch_variant(const Problem& source, Variant variant, std::byte* workspace,
                    const Context& context) {
  const DeviceScope scope(source.device);
  const Problem p = wide::as_scheduled(source);
  const Schedule schedule =
      begin_schedule(p, tile_shape(source, variant.tile), variant.splits, workspace, context);
  const Arguments args = describe(source, p, schedule, variant.tile);
  const Kernel kernel = kernel_for(source, variant.tile);
  launch(kernel.function, &args, {schedule.workers, kernel.threads, kernel.shared_bytes}, p.device,
         context);
  finish_schedule(p, schedule, context);
}

Refusal unavailable(Device device) {
  if (Refusal reason = absent(device)) return reason;
  const int architecture = find_kernel<kOneSlab>(DType::bf16, false).architecture;
  if (gpu(device).architecture == architecture) return std::nullopt;
  return fmt::format("it needs a Blackwell GPU of compute capability 10.0, not {}",
                     gpu(device).name);
}

template <Family F>
Route route(std::string_view name, std::string_view summary) {
  return {.name = name,
          .summary = summary,
          .evidence = Evidence::emulated,
          .unavailable = unavailable,
          .declines = declines<F>,
          .cost = [](const Problem& p, const Context&) { return bid<F>(p).seconds; },
          .choose = [](const Problem& p, const Context&) { return bid<F>(p).variant; },
          .variants = variants<F>,
          .workspace_bytes = workspace_bytes,
          .launch = launch_variant,
          .reads_extra = F == Family::wide,
          .reads_scale_bytes = F == Family::wide,
          .transforms_output = wide::transforms_output};
}

}  // namespace

Route decode_route() {
  return route<Family::decode>("cuda.sm100.decode",
                               "TMA and tcgen05, 128 rows a tile and split keys: short queries");
}

Route prefill_route() {
  return route<Family::prefill>(
      "cuda.sm100.prefill", "TMA and tcgen05, 128 or 256 rows a tile: prompts and mixed batches");
}

Route wide_route() {
  return route<Family::wide>("cuda.sm100.wide",
                             "tcgen05 for head sizes above 256, and for indices and extra");
}

}  // namespace foveal::cuda::sm100
