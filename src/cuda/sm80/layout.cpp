#include "cuda/sm80/layout.hpp"

#include <bit>

namespace foveal::cuda::sm80 {
namespace {

constexpr int kWidestCopy = 16;
constexpr int kNarrowestAsyncCopy = 4;
/// The scales that fit in the padding of a row of f32.
constexpr int kScalesInPadding = 4;

/// The plain path folds the scale into the exponential, which needs a moderate, positive one.
bool needs_general_scores(const Problem& p) {
  return p.has_general_scores() || p.scale < 0x1p-30F || p.scale > 0x1p30F;
}

/// The most bytes at a time in which the first `channels` of each row can be moved.
int widest_unit(const Rows& rows, int channels) {
  if (!rows.has_adjacent_channels()) return 0;
  const auto offsets = reinterpret_cast<int64_t>(rows.data) | rows.outer_stride |
                       rows.token_stride | rows.head_stride | row_bytes(rows.dtype, channels);
  return 1 << std::countr_zero(static_cast<uint64_t>(offsets | kWidestCopy));
}

bool has_aligned_output(const Problem& p, Math math) {
  const int unit = widest_unit(p.out, p.dv);
  return math == Math::split ? p.out.dtype == DType::f32 && unit >= 8 : unit == kWidestCopy;
}

/// The tensor cores' readers do not know these formats.
bool is_read_by_channel(DType dtype) { return is_packed(dtype) && !is_blocked(dtype); }

bool has_scales_within_groups(const Rows& rows) {
  if (is_read_by_channel(rows.dtype)) return true;
  return rows.scales && rows.scales.strides[3] != 0 &&
         rows.channels_per_scale % kGroupChannels != 0;
}

Format stored_format(const Problem& p, const Rows& rows, Math math) {
  if (is_blocked(rows.dtype)) return rows.dtype == DType::q8_0 ? Format::q8_0 : Format::q4_0;
  if (rows.dtype == DType::fp8) {
    const auto& strides = rows.scales.strides;
    // Any scales look like a head's when the batch is one key, so invariance cannot ask.
    const bool is_by_head = (strides[0] | strides[1] | strides[3]) == 0 && !p.batch_invariant;
    return !rows.scales || is_by_head ? Format::fp8 : Format::scaled_fp8;
  }
  if (math == Math::narrow || rows.dtype == DType::f32) return Format::operand;
  return rows.dtype == DType::f16 ? Format::f16 : Format::bf16;
}

/// `room` is the channels that a row in shared memory holds.
int pitch_of(const Rows& rows, int room, const Shape& shape) {
  const bool stays_quantized = shape.math == Math::narrow && is_quantized(rows.dtype);
  return stays_quantized ? quantized_pitch(room) : operand_pitch(room, shape.element_bytes());
}

int room_for_queries(const Problem& p, const Shape& shape) {
  return room_for_keys(p, shape) * (shape.keeps_split_queries ? 2 : 1);
}

Source source_of(const Problem& p, const Rows& rows, int first_channel, int channels, int room,
                 const Shape& shape) {
  Source source{.format = stored_format(p, rows, shape.math),
                .unit = widest_unit(rows, channels),
                .first_channel = first_channel,
                .channels = channels,
                .first_byte = is_blocked(rows.dtype) ? row_bytes(rows.dtype, first_channel)
                                                     : first_channel * rows.channel_stride,
                .channels_per_scale = Divisor(rows.channels_per_scale),
                .pitch = pitch_of(rows, room, shape),
                .scales_offset = room * (shape.math == Math::split ? 4 : 1)};
  while (source.unit != 0 && source.first_byte % source.unit != 0) source.unit /= 2;
  source.step = source.unit;
  if (source.unit == 0) {
    source.unit = stride_bytes(rows.dtype);
    source.step = rows.channel_stride;
  }
  source.pieces = static_cast<int>(row_bytes(rows.dtype, channels)) / source.unit;
  return source;
}

/// Whether f32 rows can be copied as they are stored, or have to be converted a channel at a time.
bool can_copy(const Source& source, const Rows& rows) {
  if (is_read_by_channel(rows.dtype)) return false;
  if (source.unit >= kNarrowestAsyncCopy && source.step != source.unit) return false;
  if (source.format != Format::scaled_fp8) return true;
  return source.groups() <= kScalesInPadding && !has_scales_within_groups(rows);
}

void convert_by_channel(Source& source) {
  source.format = Format::operand;
  source.unit = 0;
}

}  // namespace

Math math_for(const Problem& p) {
  const bool has_narrow_queries = p.q.dtype == DType::f16 || p.q.dtype == DType::bf16;
  return !has_narrow_queries || has_scales_within_groups(p.k) || has_scales_within_groups(p.v)
             ? Math::split
             : Math::narrow;
}

bool suits_fixed_shape(const Problem& p, const Shape& shape) {
  const auto is_like = [&](const Rows& rows, int channels, Format format, int unit) {
    // A block format's rows are copied whole.
    const bool has_room = is_blocked(rows.dtype) ? channels == shape.dv : channels <= shape.dv;
    return has_room && stored_format(p, rows, shape.math) == format &&
           widest_unit(rows, channels) >= unit;
  };
  return is_like(p.k, p.d, shape.format, fixed_unit(shape)) &&
         is_like(p.v, p.dv, shape.format, fixed_unit(shape)) &&
         is_like(p.q, p.d, Format::operand, kWidestCopy) && has_aligned_output(p, shape.math) &&
         (shape.takes_score_options() || !needs_general_scores(p));
}

int room_for_keys(const Problem& p, const Shape& shape) {
  return shape.is_fixed() ? shape.dv : round_up(p.d, kGroupChannels);
}

int worker_bytes(const Problem& p, const WorkerConfig& config) {
  const Shape& shape = kShapes[config.shape];
  const int room = room_for_keys(p, shape);
  const int key_bytes = pitch_of(p.k, room, shape) + pitch_of(p.v, shape.dv, shape);
  return kHeaderBytes +
         config.warps * shape.fragments * kFragmentRows *
             pitch_of(p.q, room_for_queries(p, shape), shape) +
         shape.stages * shape.block_keys * key_bytes;
}

Arguments arguments_for(const Problem& p, const WorkerConfig& config, int first_channel) {
  const Shape& shape = kShapes[config.shape];
  const int room = room_for_keys(p, shape);
  const int channels = std::min(p.dv - first_channel, shape.dv);
  Arguments args{.problem = p,
                 .schedule = {},
                 .q = source_of(p, p.q, 0, p.d, room_for_queries(p, shape), shape),
                 .k = source_of(p, p.k, 0, p.d, room, shape),
                 .v = source_of(p, p.v, first_channel, channels, shape.dv, shape),
                 .page_size = Divisor(std::max(p.k.token_count, 1)),
                 .worker_warps = config.warps,
                 .worker_bytes = worker_bytes(p, config),

                 .general_scores = needs_general_scores(p),
                 .aligned_output = has_aligned_output(p, shape.math)};
  args.problem.dv = channels;
  args.problem.out.data += first_channel * p.out.channel_stride;
  if (shape.math == Math::split) {
    if (!can_copy(args.q, p.q) || args.q.format != Format::operand) convert_by_channel(args.q);
    if (!can_copy(args.k, p.k)) convert_by_channel(args.k);
    if (!can_copy(args.v, p.v)) convert_by_channel(args.v);
  }
  args.q.offset = kHeaderBytes;
  args.k.offset = args.q.offset + config.warps * shape.fragments * kFragmentRows * args.q.pitch;
  args.v.offset = args.k.offset + shape.stages * shape.block_keys * args.k.pitch;
  return args;
}

}  // namespace foveal::cuda::sm80
