// What the backward kernel is given: a region of the problem, and its memory.
#pragma once

#include "core/backward.hpp"
#include "cpu/workspace.hpp"

namespace foveal::cpu {
class Cancellation;
}

namespace foveal::cpu::backward {

/// The rows that meet a tile of keys at once. They are the depth of the products for dK and dV.
inline constexpr int kPanelRows = 96;
/// In a block.
inline constexpr int kMostPanels = 3;

/// The rows that are laid out together: some queries, in some heads of one GQA group.
struct BlockShape {
  int queries = 1;
  int members = 1;

  explicit BlockShape(const Problem& p);
  [[nodiscard]] int rows() const { return queries * members; }
};

/// One task. Its queries are whole blocks and its keys whole tiles, which it visits in rising
/// order. Every sum therefore has one order, however the problem is cut into regions.
struct Region {
  Span sequences;
  Span kv_heads;
  Span queries;
  KeyRange keys;
  /// Whether it has all keys, and writes dQ, the `RowTerms` and the bias's gradient.
  bool owns_queries = false;
  /// Whether it has all queries, and writes dK and dV.
  bool owns_keys = false;
};

/// For a row's scores S: P = exp(deferred_scale * (S - max) - log_sum), and dS = P * (dP - delta).
struct RowTerms {
  float max = 0;
  float log_sum = 0;
  float delta = 0;
  /// The row's share of its sink's gradient.
  float d_sink = 0;
};

/// Matrices of one size, one after the other.
struct Stack {
  Matrix first;
  int64_t rows = 0;

  Matrix operator[](int64_t index) const { return first.from(index * rows); }
};

/// One worker's memory.
struct Scratch {
  // For the current block, as [row][channel]. The transposes are [panel][channel][row].
  Row* rows = nullptr;
  Matrix queries;
  Matrix d_outs;
  Matrix d_queries;
  Stack transposed_queries;
  Stack transposed_d_outs;

  // For the current tile.
  Matrix keys;
  Matrix transposed_keys;
  Matrix transposed_values;
  Matrix staged;  ///< A vector's worth of rows on their way to another layout.

  // For the current panel, as [row][key].
  Matrix scores;
  Matrix d_scores;
  Matrix cap_slopes;

  // For the region's keys, as [tile][channel][key].
  Stack d_keys;
  Stack d_values;
};

/// What all workers of a call share.
struct Job {
  const BackwardProblem* problem = nullptr;
  RowTerms* terms = nullptr;
  /// Where the bias's gradient is summed: in place, or in f64 if each sum has very many terms.
  View<4> d_bias;
  Cancellation* cancellation = nullptr;

  [[nodiscard]] RowTerms& terms_of(const Sequence& s, int query, int head) const {
    const Problem& p = *problem;
    const Slot slot = query_slot(p, s, query);
    return terms[(int64_t{slot.outer} * p.heads + head) * p.q.token_count + slot.token];
  }
};

struct Workspace {
  /// With null `memory` it only measures. No region that owns keys has more than `keys`.
  Workspace(const BackwardProblem& p, int keys, int workers, std::byte* memory);

  [[nodiscard]] Scratch scratch(int worker) const;

  Job job;
  size_t bytes = 0;

 private:
  int keys_;
  std::byte* workers_memory_;
  size_t worker_bytes_;
};

using Kernel = void (*)(const Job&, const Region&, const Scratch&);

// Each is defined in the file of its instruction set.
extern const Kernel kAvx512Kernel;
extern const Kernel kAvx2Kernel;
extern const Kernel kBaselineKernel;

}  // namespace foveal::cpu::backward
