// One kernel makes three routes, of which each call has exactly one.
#include <fmt/format.h>

#include "core/route.hpp"
#include "shader/arguments.hpp"
#include "shader/job.hpp"

namespace foveal::shader {
namespace {

enum class Kind { decode, prefill, gather };

/// With few rows one simdgroup multiplies, and the others are there to keep loads in flight.
constexpr int kFewThreads = kernels::kMostThreads / 2;
/// Up to this many keys, the loads are too few to be worth those other simdgroups.
constexpr int kFewKeys = 64;
constexpr int kMostSplits = 64;
constexpr int kFewestKeysInSplit = 256;

const Backend& backend_of(Device device) {
  return static_cast<const Backend&>(backend_for(device.kind));
}

const Gpu& gpu_of(const Problem& p) { return backend_of(p.device).gpu(p.device); }

Job job_of(const Problem& p, Variant variant) { return {p, gpu_of(p), variant}; }

/// The rows that are expected to share a tile. Every tile size is right for any number.
int64_t rows_of(const Problem& p) {
  return int64_t{p.lists_keys() ? 1 : p.expected_queries} * p.group();
}

int few_rows(const Problem& p) { return job_of(p, {kFewThreads}).tile_rows(); }

int threads_for(const Problem& p) {
  if (rows_of(p) > few_rows(p)) return kernels::kMostThreads;
  const Job brief = job_of(p, {kFewThreads / 2});
  return rows_of(p) <= brief.tile_rows() && brief.span() <= kFewKeys ? kFewThreads / 2
                                                                     : kFewThreads;
}

template <Kind K>
Refusal declines(const Problem& p) {
  if (K == Kind::gather && !p.lists_keys()) return "it needs indices or extra";
  if (K != Kind::gather && (rows_of(p) <= few_rows(p)) != (K == Kind::decode)) {
    return fmt::format("it takes {} {} query rows for each key head",
                       K == Kind::decode ? "at most" : "more than", few_rows(p));
  }
  if (!job_of(p, {threads_for(p)}).is_countable()) return "it takes at most 2^30 query rows";
  return std::nullopt;
}

/// Splits the keys until the processors have work. A row's bits depend on the splits alone.
Variant best_variant(const Problem& p) {
  const Job job = job_of(p, {threads_for(p)});
  const int64_t wanted = job.busy_groups() / std::max<int64_t>(job.groups(), 1);
  const auto splits =
      clamp<int64_t>(std::min(wanted, job.span() / kFewestKeysInSplit), 1, kMostSplits);
  return {threads_for(p), p.batch_invariant ? 1 : static_cast<int>(splits)};
}

std::vector<Variant> variants(const Problem& p, const Context& /*context*/) {
  const Variant chosen = best_variant(p);
  std::vector all{chosen};
  if (chosen.splits > 1) all.push_back({chosen.tile, chosen.splits / 2});
  const Variant finer{chosen.tile, 2 * chosen.splits};
  const Job job = job_of(p, finer);
  if (chosen.tile == kFewThreads && job.is_countable() && job.span() >= kFewestKeysInSplit) {
    all.push_back(finer);
  }
  return all;
}

double seconds_for(const Problem& p) {
  const Gpu& gpu = gpu_of(p);
  const Job job = job_of(p, {threads_for(p)});
  const Rates& rates = gpu.family.rates;
  const double rate = job.precision() == Precision::f32 ? rates.flops_f32 : rates.flops_16;
  const double flops = 2 * static_cast<double>(job.groups()) * static_cast<double>(job.tile_work());
  const int64_t key_bytes = row_bytes(p.k.dtype, p.d) + row_bytes(p.v.dtype, p.dv);
  const double bytes = static_cast<double>(key_bytes * job.span()) * p.batch * p.kv_heads;
  return std::max(flops / rate, bytes / rates.bytes_per_second) / gpu.processors;
}

template <Kind K>
Bid bid(const Problem& p, const Context& /*context*/) {
  if (Refusal reason = declines<K>(p)) return {reason};
  return {.seconds = seconds_for(p), .variant = best_variant(p)};
}

template <Kind K>
Route route(std::string_view name, std::string_view summary) {
  constexpr Features kServes =
      kMasksAndScores | kBlockMask | kRaggedBatches | kEveryFormat | kQkvBias | kBatchInvariance;
  return {.name = name,
          .summary = summary,
          .evidence = Evidence::emulated,
          .serves = K == Kind::gather ? kServes | kListedKeys : kServes,
          .wrappers = {kOutputPass},
          .unavailable = [](Device device) { return backend_of(device).unavailable(device); },
          .bid = bid<K>,
          .variants = variants,
          .workspace_bytes = [](const Problem& p, Variant variant,
                                const Context&) { return job_of(p, variant).workspace_bytes(); },
          .launch =
              [](const Problem& p, Variant variant, std::byte* workspace, const Context& context) {
                Launcher launcher(backend_of(p.device), p.device, context);
                job_of(p, variant).launch(launcher, workspace);
                search_faults(backend_of(p.device), p, context);
              }};
}

}  // namespace

std::vector<Route> fused_routes(DeviceKind kind) {
  const bool is_metal = kind == DeviceKind::metal;
  return {route<Kind::decode>(is_metal ? "metal.decode" : "hip.decode",
                              "few query rows over split keys"),
          route<Kind::prefill>(is_metal ? "metal.prefill" : "hip.prefill",
                               "tiles of query rows on the matrix instructions"),
          route<Kind::gather>(is_metal ? "metal.gather" : "hip.gather",
                              "each query's heads over the keys that it lists")};
}

}  // namespace foveal::shader
