#pragma once

#include <optional>

#include "foveal/context.hpp"
#include "foveal/error.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

/// Keys or values as a cache stores them. docs/guide/caches.md defines the formats.
struct Cache {
  Tensor data{};
  /// The f32 factors of fp8 data. They broadcast to its shape, except that their last axis counts
  /// equal blocks of channels. Without them the factor is 1. nvfp4 and fp8_bf16 need theirs, in
  /// the shape that `scales_layout` gives.
  std::optional<Tensor> scales{};
  /// One f32 that nvfp4 values are divided by. Without it that is 1.
  std::optional<Tensor> global_scale{};
  /// Says that the scales which tokens share are calibrated, so that values beyond their range may
  /// saturate or underflow. Otherwise `append` refuses such values, or on a device reports them.
  bool may_saturate = false;
};

/// Values that a cache would saturate or underflow. Nothing has been written.
class FOVEAL_API RangeError : public Error {
 public:
  explicit RangeError(const std::string& message) : Error(ErrorKind::invalid_value, message) {}
};

/// The order of nvfp4 scales. Swizzled ones have one axis, and are what GEMM libraries take for a
/// matrix with a row for each token.
enum class ScaleOrder { plain, swizzled };

/// The scales of nvfp4 or fp8_bf16 `data`, or of an fp8 output, row-major and with null data.
FOVEAL_API Tensor scales_layout(const Tensor& data, ScaleOrder order = ScaleOrder::plain);

/// What `quantize` does with the scales of an fp8 result, or the global scale of an nvfp4 one.
enum class Scaling {
  fit,   ///< Writes them: each maps the largest finite magnitude that it covers to 448.
  keep,  ///< Reads them. Values that they leave out of range saturate.
};

/// Encodes f32, f16 or bf16 `x` into a quantized format of the same shape.
FOVEAL_API void quantize(const Tensor& x, const Cache& out, Scaling scaling = Scaling::fit,
                         const Context& context = {});

/// Decodes quantized `x` into f32, f16 or bf16 of the same shape.
FOVEAL_API void dequantize(const Cache& x, const Tensor& out, const Context& context = {});

/// A rotary embedding of the first `r` channels of a key or query, by its position.
struct Rotary {
  /// Both are [positions, r / 2].
  Tensor cos{};
  Tensor sin{};
  /// Whether channel 2i turns with 2i + 1. Otherwise channel i turns with i + r / 2.
  bool interleaved = false;
};

/// New keys and values for a dense [b, capacity, hkv, d] or paged [pages, page, hkv, d] cache.
struct Append {
  /// fp8 scales with an entry for each token and head, [b, capacity, hkv, n] or
  /// [pages, page, hkv, n], are fitted to the new tokens. Any others are kept.
  Cache k_cache{};
  /// Left out, with `v`, where the values are a view of the keys.
  std::optional<Cache> v_cache{};
  /// [b, s, hkv, d], or [total, hkv, d] with `q_offsets`.
  Tensor k{};
  std::optional<Tensor> v{};

  /// The keys that each sequence has before the call. It is not advanced. Left out with `slots`.
  std::optional<Tensor> kv_lengths{};
  std::optional<Tensor> page_table{};
  std::optional<Tensor> q_offsets{};
  std::optional<Rotary> rotary{};

  /// [b, s] or [total], in place of `kv_lengths`, `page_table` and `q_offsets`: each new token's
  /// page times the page size, plus its place in the page. -1 is padding.
  std::optional<Tensor> slots{};
  /// [b, s] or [total]: each new token's row of `rotary`, in place of its place in its sequence.
  std::optional<Tensor> positions{};
  /// Queries for `rotary` to rotate, [b, sq, h, d] or [total, h, d], and where they go, which may
  /// be `q` itself.
  std::optional<Tensor> q{};
  std::optional<Tensor> q_out{};
  /// [b, sq] or [total]. Without it query i has the position of new key i.
  std::optional<Tensor> q_positions{};
  /// [b]. Gets `kv_lengths` plus the new tokens.
  std::optional<Tensor> new_lengths{};
};

/// Writes new keys and values after those in the cache, rotated and quantized on the way.
FOVEAL_API void append(const Append& call, const Context& context = {});

/// Copies within a cache, of the stored bytes and the scales that belong to them. Every source is
/// read before any destination is written.
struct Move {
  Cache k_cache{};
  std::optional<Cache> v_cache{};
  /// Both are [n]. An entry with -1 in either is padding.
  Tensor sources{};
  Tensor destinations{};
};

/// The entries are pages, or the sequences of a dense cache.
FOVEAL_API void copy_pages(const Move& call, const Context& context = {});

/// The entries are slots, as in `Append::slots`.
FOVEAL_API void move_tokens(const Move& call, const Context& context = {});

}  // namespace foveal
