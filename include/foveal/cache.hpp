#pragma once

#include <optional>

#include "foveal/context.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

/// Keys or values as a cache stores them. docs/caches.md defines the formats.
struct Cache {
  Tensor data{};
  /// The f32 factors of fp8 data. They broadcast to its shape, except that their last axis counts
  /// equal blocks of channels. Without them the factor is 1.
  std::optional<Tensor> scales{};
};

/// What `quantize` does with the scales of an fp8 result.
enum class Scaling {
  fit,   ///< Writes them: each maps the largest finite magnitude that it covers to 448.
  keep,  ///< Reads them. Values that they leave out of range saturate.
};

/// Encodes f32, f16 or bf16 `x` into fp8, q8_0 or q4_0 of the same shape.
FOVEAL_API void quantize(const Tensor& x, const Cache& out, Scaling scaling = Scaling::fit,
                         const Context& context = {});

/// Decodes fp8, q8_0 or q4_0 `x` into f32, f16 or bf16 of the same shape.
FOVEAL_API void dequantize(const Cache& x, const Tensor& out, const Context& context = {});

/// A rotary embedding of a key's first `r` channels, by the key's position in its sequence.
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

  /// The keys that each sequence has before the call. It is not advanced.
  Tensor kv_lengths{};
  std::optional<Tensor> page_table{};
  std::optional<Tensor> q_offsets{};
  std::optional<Rotary> rotary{};
};

/// Writes new keys and values after those in the cache, rotated and quantized on the way.
FOVEAL_API void append(const Append& call, const Context& context = {});

}  // namespace foveal
