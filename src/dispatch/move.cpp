#include <algorithm>

#include "core/buffer.hpp"
#include "core/fail.hpp"
#include "core/move_problem.hpp"
#include "core/validate.hpp"
#include "dispatch/cache_operands.hpp"

namespace foveal {
namespace {

enum class Unit { page, token };

/// Cuts a row into the largest pieces that its alignment allows.
void cut_rows(StoredRows& stored, int channels) {
  const Rows& rows = stored.rows;
  stored.pieces = channels;
  stored.piece_bytes = stride_bytes(rows.dtype);
  stored.piece_stride = rows.channel_stride;
  if (!rows.has_adjacent_channels()) return;
  const int64_t bytes = row_bytes(rows.dtype, channels);
  const auto offsets = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(rows.data)) |
                       rows.outer_stride | rows.token_stride | rows.head_stride | bytes | 16;
  stored.piece_stride = stored.piece_bytes = static_cast<int>(offsets & -offsets);
  stored.pieces = static_cast<int>(bytes / stored.piece_bytes);
}

/// Whether the scales differ between a source and a destination, so that they have to move too.
bool moves_scales(const Rows& rows, Unit unit, std::string_view name) {
  if (has_scale_bytes(rows.dtype)) return true;
  const bool by_page = rows.scales.strides[0] != 0;
  const bool by_token = rows.scales.strides[1] != 0;
  if (unit == Unit::page || (!by_page && !by_token)) return by_page;
  if ((by_page || rows.outer_count == 1) && (by_token || rows.token_count == 1)) return true;
  bad_value(
      "{} are shared by some tokens and differ between others, so a moved token would change: "
      "expected a scale for each token, or the same ones for all",
      name);
}

StoredRows read_cache(CacheOperands& operands, std::string_view name, std::string_view scales_name,
                      const Cache& given, Unit unit) {
  const Argument cache = operands.note_cache(name, given.data);
  const int channels = cache.head_size();
  StoredRows stored{cache.cache_rows(scales_name, given.scales, given.global_scale)};
  const Rows& rows = stored.rows;
  cut_rows(stored, channels);
  if (!given.scales || !moves_scales(rows, unit, scales_name)) return stored;
  operands.note(scales_name, *given.scales, CacheOperands::Use::written);
  stored.scales =
      has_scale_bytes(rows.dtype) ? rows.scales_per_row : channels / rows.channels_per_scale;
  return stored;
}

MoveProblem read_move(const Move& call, Unit unit) {
  CacheOperands operands(call.k_cache.data);
  MoveProblem p;
  p.device = call.k_cache.data.device;
  p.k = read_cache(operands, "k_cache", "k_cache's scales", call.k_cache, unit);
  if (call.v_cache) p.v = read_cache(operands, "v_cache", "v_cache's scales", *call.v_cache, unit);
  const Argument sources = operands.note("sources", call.sources);
  const Argument destinations = operands.note("destinations", call.destinations);
  p.sources = sources.expect_dtype({DType::i32, DType::i64})
                  .expect_shape({Argument::kAny}, "[n]")
                  .view<1>();
  p.entries = sources.size(0);
  p.destinations = destinations.expect_dtype({DType::i32, DType::i64})
                       .expect_shape({p.entries}, "[n]")
                       .view<1>();
  operands.expect_outputs_apart();
  const Rows& cache = p.k.rows;
  p.heads = static_cast<int>(call.k_cache.data.shape[2]);
  p.span = unit == Unit::page ? cache.token_count : 1;
  p.limit = unit == Unit::page ? cache.outer_count
                               : static_cast<int>(std::min<int64_t>(slot_count(cache), INT32_MAX));
  return p;
}

void move(const Move& call, Unit unit, const Context& context) {
  MoveProblem p = read_move(call, unit);
  if (p.device.kind == DeviceKind::cpu) check_index_values(p);
  const Backend& backend = backend_for(p.device.kind);
  raise_reported_fault(backend, p.device);
  const double bytes = static_cast<double>(p.entries) * p.span * p.heads * p.row_scratch_bytes();
  if (bytes == 0) return;
  if (bytes > 0x1p53) fail(ErrorKind::out_of_memory, "cannot allocate {} bytes", bytes);
  Buffer owned;
  p.scratch = take_workspace(backend, static_cast<size_t>(bytes) + kWorkspaceAlignment, p.device,
                             context, owned);
  backend.move(p, context);
}

}  // namespace

void Backend::move(const MoveProblem& /*problem*/, const Context& /*context*/) const {
  fail(ErrorKind::unsupported,
       "the {} back end has no kernel to copy pages or move tokens: copy the rows and their scales "
       "with your framework",
       name(kind()));
}

void copy_pages(const Move& call, const Context& context) { move(call, Unit::page, context); }

void move_tokens(const Move& call, const Context& context) { move(call, Unit::token, context); }

}  // namespace foveal
