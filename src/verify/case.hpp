// One attention call to check, as plain data. The seed decides the values in its arrays.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/portable.hpp"
#include "foveal/attention.hpp"

namespace foveal::verify {

enum class Cache {
  dense,
  partial,  ///< Dense, with `kv_lengths`.
  packed,
  paged,
};

enum class Layout {
  contiguous,
  transposed,  ///< Heads before tokens.
  padded,      ///< A slice of a larger array, with strides in multiples of 16 bytes.
  odd,         ///< One unused element after each row.
  spread,      ///< One unused element after each element.
  reversed,    ///< A negative token stride.
  broadcast,   ///< One sequence stands for the batch.
};

enum class Sharing {
  separate,
  interleaved,  ///< Each token's keys are followed by its values.
  v_in_k,       ///< `v` is `k[..., :dv]`.
};

/// What each factor of an fp8 operand covers.
enum class Scales { none, tensor, head, token, block };

enum class Ranges { none, random, documents };

/// A block mask with random blocks.
struct MaskedBlocks {
  int queries = 128;
  int keys = 128;
  /// A divisor of the case's heads.
  int heads = 1;
  bool differs_by_sequence = false;
  /// Without partial blocks its array is boolean.
  bool has_partial = true;
};

struct Case {
  uint64_t seed = 0;

  int batch = 1;
  /// The capacity of a sequence, and its length unless `q_lengths` or `k_lengths` says less.
  int queries = 1;
  int keys = 1;
  int heads = 1;
  int kv_heads = 1;
  int d = 64;
  int dv = d;
  DType dtype = DType::f16;
  DType k_dtype = dtype;
  DType v_dtype = k_dtype;
  Scales scales = Scales::none;

  bool packed_q = false;
  std::vector<int> q_lengths{};
  /// Rows after the last packed sequence.
  int padding = 0;
  bool max_q = false;
  /// A `max_q` that sequences may exceed, in place of the capacity.
  std::optional<int> low_max_q{};
  Cache cache = Cache::dense;
  std::vector<int> k_lengths{};
  int page = 16;

  bool causal = false;
  std::optional<Window> window{};
  std::optional<int64_t> q_start{};
  /// A random `q_start` for each sequence.
  bool q_starts = false;
  Ranges ranges = Ranges::none;
  /// How many keys each query lists.
  std::optional<int> indices{};
  /// How many keys of a second segment each query lists.
  std::optional<int> extra{};
  /// The axes of a mask or bias, with 1 where it is broadcast: "bhqk", "b11k", "qk". Empty is none.
  std::string_view mask{};
  std::string_view bias{};
  std::optional<MaskedBlocks> block_mask{};
  bool tree_mask = false;
  /// The parts of `qkv_bias` that are given: "qkv", "kv", "q". Empty is none.
  std::string_view qkv_bias{};
  /// Whether the biases, alibi and sinks have the output's dtype and not f32.
  bool narrow_options = false;

  std::optional<double> scale{};
  std::optional<double> softcap{};
  bool alibi = false;
  bool sinks = false;
  /// The pairs of channels to which `out_rotary` applies the inverse rotation.
  std::optional<int> rotary{};
  /// An odd `seed` passes its seed in an array.
  std::optional<double> dropout{};
  bool lse = true;
  bool batch_invariant = false;
  /// Scores grow along the keys, so that a running maximum keeps moving.
  bool rising = false;

  Layout q_layout = Layout::contiguous;
  Layout kv_layout = Layout::contiguous;
  Layout out_layout = Layout::contiguous;
  /// Of every other array.
  Layout option_layout = Layout::contiguous;
  Sharing sharing = Sharing::separate;
  /// How many elements into its buffer each array starts.
  int offset = 0;

  [[nodiscard]] int queries_of(int sequence) const {
    return q_lengths.empty() ? queries : q_lengths[sequence];
  }
  [[nodiscard]] int keys_of(int sequence) const {
    return k_lengths.empty() ? keys : k_lengths[sequence];
  }
};

/// One line, without the fields that are at their defaults.
std::string describe(const Case& c);

/// A prompt, a decode step that splits its keys, a paged mixed batch, listed keys, short sequences
/// and a prompt in fp8.
std::vector<Case> typical_cases();

/// A case over all options of the contract. Most draws keep to what the fastest routes accept.
Case draw_case(uint64_t seed);

}  // namespace foveal::verify
