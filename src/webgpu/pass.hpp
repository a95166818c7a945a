// One dispatch over tiles of rows, with the parameters that wgsl/tiles.wgsl and its users read.
#pragma once

#include "webgpu/box.hpp"

namespace foveal::webgpu {

/// The threads of every kernel but those of wgsl/block.wgsl. Every device has that many.
inline constexpr int kThreads = 128;
inline constexpr int kOctet = 8;

/// How a pass divides rows and keys among its workgroups.
struct Grid {
  int tile_rows = 1;
  /// The keys that a workgroup takes at a time.
  int step_keys = 1;
  int slices = 1;
  int splits = 1;
  /// Nonzero fixes each split's keys, whatever the lengths.
  int split_keys = 0;
  /// The threads that share the octets of one output row.
  int lanes = 1;
};

/// Rows of partial results, which take the place of the output or, when merged, of the queries.
struct Partials {
  Rows outputs;
  /// A `RowStats` for each result: [outer, token, head, 2 * count].
  View<4> stats;
  int count = 0;
  int64_t bytes = 0;
};

/// `count` partial results for each row of the box, laid out from `memory` on.
Partials partials_at(std::byte* memory, const Problem& p, const Box& box, int count);

struct Pass {
  /// Arrays that the pass has no use for are absent.
  Problem problem;
  Box box;
  Grid grid;
  /// Where the results go, from result `first_partial` on, if not to the output.
  const Partials* to = nullptr;
  int first_partial = 0;
  const Partials* from = nullptr;

  /// For each key head, if every sequence of the box gets as many as the longest could need.
  [[nodiscard]] int64_t tiles_per_sequence() const;
  /// For each key head, if packed sequences get theirs one after another. Zero if that saves none.
  [[nodiscard]] int64_t packed_tiles() const;
  [[nodiscard]] int64_t tiles() const;
  /// The box as ranges of q and of the output: outer index, token and head.
  [[nodiscard]] std::array<Range, 3> query_ranges() const;
  /// With a workgroup for each tile, split and slice.
  [[nodiscard]] Launch launch(Kernel kernel) const;
  [[nodiscard]] Launch launch(Kernel kernel, int64_t workgroups) const;
};

/// Stands for the workspace while its size is found.
std::byte* unplaced_memory();
/// By how much a workspace is over its budget, or too large for a binding.
int64_t beyond_workspace(int64_t bytes, const Facts& facts);

Box whole_of(const Problem& p);

/// Whether rows can be read and written as aligned vectors of whole octets.
bool has_vectors(const Rows& rows, int channels);
/// Whether q, k, v and the output all take the kernels' fast paths.
bool has_fast_formats(const Problem& p);
/// Whether there is a bias whose rows can be read as aligned vectors of four entries.
bool has_bias_vectors(const Problem& p);

/// The problem with only its queries' layout and its output.
Problem output_of(const Problem& p);

}  // namespace foveal::webgpu
