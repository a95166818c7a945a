#include "shader/job.hpp"

#include <fmt/format.h>

#include <array>

#include "core/validate.hpp"
#include "shader/arguments.hpp"

namespace foveal::shader {
namespace {

using enum DType;
using kernels::Format;

/// The multiply-adds of one dispatch. It takes well under a second on the slowest of these GPUs,
/// which also draw the screen.
constexpr int64_t kDispatchWork = int64_t{1} << 36;
constexpr int kGroupsPerProcessor = 4;

/// Values may be rounded once. Keys may not, so their codes must be exact in `narrow`, and their
/// scales the same throughout a run of channels.
bool fits(const Rows& cache, DType narrow, bool is_key, int d) {
  if (is_float(cache.dtype)) return cache.dtype == narrow;
  if (cache.dtype == fp8_bf16) return narrow == bf16;
  if (!is_key || is_blocked(cache.dtype)) return true;
  return !cache.scales || cache.channels_per_scale % kernels::kRun == 0 ||
         (cache.dtype == fp8 && cache.channels_per_scale == d);
}

Precision precision_of(const Problem& p, const Family& family) {
  const DType narrow = float_dtype(p.q.dtype);
  const auto all_caches = [&](const auto& test) {
    return test(p.k, true) && test(p.v, false) &&
           (!p.extra || (test(p.extra.k, true) && test(p.extra.v, false)));
  };
  if (narrow == f32) {
    const bool are_f16 = all_caches([](const Rows& cache, bool) { return cache.dtype == f16; });
    return family.mixes_types && are_f16 ? Precision::mixed : Precision::f32;
  }
  if (!all_caches(
          [&](const Rows& cache, bool is_key) { return fits(cache, narrow, is_key, p.d); })) {
    return Precision::f32;
  }
  return narrow == f16 ? Precision::f16 : Precision::bf16;
}

DType query_type(Precision precision) {
  if (precision == Precision::f16) return f16;
  return precision == Precision::bf16 ? bf16 : f32;
}

/// An f32 sum drops small terms after a dominant key. Over this many keys the loss stays within the
/// tolerance. They are whole blocks.
int longest_sum(Precision precision) {
  if (precision == Precision::f32) return 1 << 12;
  return precision == Precision::bf16 ? 1 << 18 : 1 << 15;
}

int width_of(const Problem& p, Precision precision, const Family& family) {
  // Only these kernels read a block mask, so that HIP's others keep their registers.
  if (p.block_mask) return kernels::kAnyWidth;
  const int widest = precision == Precision::f32 ? family.widest_f32 : family.widest;
  for (int width = 64; width <= widest; width *= 2) {
    if (std::max(p.d, p.dv) <= width) return width;
  }
  return kernels::kAnyWidth;
}

Rows as_rows(const View<2>& bias) {
  return {.data = bias.data,
          .head_stride = bias.strides[0],
          .channel_stride = bias.strides[1],
          .dtype = bias.dtype,
          .scales = {}};
}

}  // namespace

Job::Job(const Problem& p, const Gpu& gpu, Variant variant)
    : p_(&p),
      variant_(variant),
      busy_groups_(kGroupsPerProcessor * gpu.processors),
      precision_(precision_of(p, gpu.family)),
      width_(width_of(p, precision_, gpu.family)),
      tile_rows_(variant.tile / gpu.family.lanes * gpu.family.side),
      layout_(kernels::layout_of(gpu.family.side, gpu.family.transposes_values,
                                 stride_bytes(query_type(precision_)),
                                 precision_ == Precision::f32 ? 4 : 2, width_, tile_rows_)),
      rows_per_query_(p.lists_keys() ? round_up(p.group(), tile_rows_) : p.group()),
      slices_(ceil_div(p.dv, layout_.value_channels)),
      tiles_(p.q_offsets ? p.query_tokens() * rows_per_query_ / tile_rows_ + p.batch + 1
                         : p.batch * ceil_div<int64_t>(int64_t{p.max_queries} * rows_per_query_,
                                                       tile_rows_)) {}

int64_t Job::span() const {
  const Problem& p = *p_;
  const auto side = [&](int64_t keys) { return std::min<int64_t>(keys, p.max_keys); };
  // Under causality alone a query may stand at the end, and so see every key.
  const int64_t window = side(side(p.before) + side(p.after) + ceil_div(tile_rows_, p.group()));
  return (p.indices ? p.index_count : window) + p.extra.index_count;
}

int64_t Job::work_over(int64_t keys) const {
  return tile_rows_ * keys * (p_->d + std::min(p_->dv, layout_.value_channels));
}

bool Job::is_countable() const {
  return rows() <= kMaxCount && p_->query_tokens() * rows_per_query_ <= kMaxCount &&
         groups() * variant_.splits <= kMaxCount;
}

int64_t Job::pass_keys() const { return int64_t{longest_sum(precision_)} * variant_.splits; }

/// Passes start at fixed keys, and one that has none of a row's keys leaves its bits as they are.
/// So their number, which depends on the batch, does not show in the result.
int Job::passes() const {
  const Problem& p = *p_;
  if (!p.indices && p.before < pass_keys() - p.after) return 1;
  const int64_t entries = p.indices ? p.index_count : p.max_keys;
  return static_cast<int>(std::max<int64_t>(ceil_div(entries, pass_keys()), 1));
}

bool Job::writes_partials() const {
  const Problem& p = *p_;
  const auto own = static_cast<Format>(query_type(precision_));
  return parts() > 1 || reading_of(p.out, p.heads, p.dv) != own ||
         (p.qkv_bias.v && reading_of(as_rows(p.qkv_bias.v), p.kv_heads, p.dv) != own);
}

size_t Job::workspace_bytes() const {
  return writes_partials() ? partials_bytes(rows(), parts(), p_->dv) : 0;
}

void Job::launch(Launcher& launcher, std::byte* workspace) const {
  const Problem& p = *p_;
  kernels::Attention a = arguments_of(p, launcher);
  a.splits = variant_.splits;
  a.tiles = static_cast<int>(tiles_);
  a.slices = slices_;
  a.rows_per_query = rows_per_query_;
  if (writes_partials()) {
    a.features.options |= bit_of(kernels::Option::partials);
    a.partials = launcher.partials(workspace, rows(), parts(), p.dv);
  }

  constexpr std::array kPrecisions{"f16", "bf16", "f32", "mixed"};
  const std::string kernel =
      fmt::format("attend_{}_{}", kPrecisions[static_cast<size_t>(precision_)],
                  width_ == kernels::kAnyWidth ? "any" : std::to_string(width_));
  const int64_t pass_work = work_over(std::min(span(), pass_keys() + p.extra.index_count));
  const int64_t most_groups = kDispatchWork / (pass_work / variant_.splits + 1);
  for (int pass = 0; pass < passes(); ++pass) {
    a.writes_carry = pass + 1 < passes();
    a.pass_start = static_cast<int>(pass * pass_keys());
    a.pass_end = static_cast<int>(a.writes_carry != 0 ? a.pass_start + pass_keys() : INT32_MAX);
    launcher.launch(kernel, a,
                    {static_cast<int>(groups() * variant_.splits), variant_.tile, layout_.bytes},
                    static_cast<int>(clamp<int64_t>(most_groups, busy_groups_, kMostGroups)));
    if (writes_partials()) launcher.launch("finish_rows", a, grid_for_rows(rows(), p.dv));
  }
}

}  // namespace foveal::shader
