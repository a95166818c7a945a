// The backward pass over one region, for the instruction set that HWY_BASELINE_TARGETS names. Each
// panel of rows and tile of keys takes five products:
//
//   S = Q K^T    dP = dO V^T    dS = P * (dP - delta)
//   dV^T += dO^T P    dK^T += Q^T dS    dQ += dS K
//
// P and dS are set to 0 where a key is hidden, and their partners in the last three products are
// read with 0 for NaN and infinity. So nothing passes between a row and a key that it cannot see.
#pragma once

#include "cpu/backward/block.hpp"
#include "cpu/cancellation.hpp"
#include "cpu/kernels/dropout.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

/// Turns a row's scores into P, and its dP into dS.
class SoftmaxGradient {
 public:
  HWY_INLINE SoftmaxGradient(const backward::RowTerms& terms, float scale)
      : max_(splat(terms.max)),
        scale_(splat(scale)),
        log_sum_(splat(terms.log_sum)),
        delta_(splat(terms.delta)) {}

  HWY_INLINE void apply(float* scores, float* d_scores, KeyRange scored) const {
    int j = scored.lo;
    for (; j + kInterleave * kLanes <= scored.hi; j += kInterleave * kLanes) {
      apply_to_vectors<kInterleave>(scores + j, d_scores + j);
    }
    for (; j < scored.hi; j += kLanes) apply_to_vectors<1>(scores + j, d_scores + j);
  }

 private:
  template <int Count>
  HWY_INLINE void apply_to_vectors(float* scores, float* d_scores) const {
    Vec x[Count];
    FOVEAL_UNROLL
    for (int v = 0; v < Count; ++v) {
      x[v] = hn::MulSub(get(scores + v * kLanes) - max_, scale_, log_sum_);
    }
    Exponential(1).apply(x);
    FOVEAL_UNROLL
    for (int v = 0; v < Count; ++v, scores += kLanes, d_scores += kLanes) {
      const auto is_hidden = get(scores) == splat(-kInfinity);
      put(scores, hn::IfThenZeroElse(is_hidden, x[v]));
      put(d_scores, hn::IfThenZeroElse(is_hidden, x[v] * (get(d_scores) - delta_)));
    }
  }

  Vec max_;
  Vec scale_;
  Vec log_sum_;
  Vec delta_;
};

/// The part of a region in one sequence and key head.
class HeadBackward {
 public:
  HeadBackward(const backward::Job& job, const backward::Region& region,
               const backward::Scratch& scratch, const Sequence& sequence, int kv_head)
      : job_(job),
        p_(*job.problem),
        region_(region),
        scratch_(scratch),
        keys_(overlap(region.keys, {0, sequence.keys})),
        task_{.sequence = sequence, .queries = {}, .kv_heads = {kv_head, 1}, .members = {}} {
    tiles_[0].is_careful = tiles_[1].is_careful = true;
  }

  void run() {
    if (!region_.owns_queries && keys_.empty()) return;
    if (region_.owns_keys) clear_key_gradients();
    const backward::BlockShape shape(p_);
    const int end = std::min(region_.queries.end(), task_.sequence.queries);
    for (int query = region_.queries.first; query < end; query += shape.queries) {
      for (int member = 0; member < p_.group(); member += shape.members) {
        if (job_.cancellation->is_requested()) return;
        task_.queries = {query, std::min(shape.queries, end - query)};
        task_.members = {member, std::min(shape.members, p_.group() - member)};
        run_block();
      }
    }
    if (!region_.owns_keys) return;
    write_transposed(scratch_.d_keys, p_.scale, p_.d, p_.d_k);
    write_transposed(scratch_.d_values, 1, p_.dv, p_.d_v);
  }

 private:
  [[nodiscard]] int tile_index(int key) const { return (key - keys_.lo) / kTileKeys; }

  void clear_key_gradients() const {
    for (int first = keys_.lo; first < keys_.hi; first += kTileKeys) {
      const int columns = std::min(kTileKeys, keys_.hi - first);
      const int index = tile_index(first);
      for (int c = 0; c < p_.d; ++c) clear_vectors(scratch_.d_keys[index][c], columns);
      for (int c = 0; c < p_.dv; ++c) clear_vectors(scratch_.d_values[index][c], columns);
    }
  }

  void write_transposed(backward::Stack sums, float factor, int channels, const Rows& to) const {
    for (int first = keys_.lo; first < keys_.hi; first += kLanes) {
      const Matrix columns = sums[tile_index(first)].from(0, first % kTileKeys);
      for (int c = 0; c < channels; c += kLanes) {
        transpose(columns.from(c), kLanes, scratch_.staged.from(0, c));
      }
      for (int key = first; key < std::min(first + kLanes, keys_.hi); ++key) {
        write_numbers(scratch_.staged[key - first], factor, channels,
                      to.row(key_slot(p_, task_.sequence, key), task_.kv_heads.first), to.dtype,
                      to.channel_stride);
      }
    }
  }

  void run_block() {
    const KeyRange keys = overlap(keys_, list_rows(p_, task_, scratch_.rows));
    if (!region_.owns_queries && keys.empty()) return;
    const RowBlock block(job_, task_, scratch_, keys);
    if (region_.owns_keys) block.transpose_rows();
    if (!region_.owns_queries) return sweep_tiles(block, keys);
    block.find_terms();
    for (int r = 0; r < task_.rows(); ++r) clear_vectors(scratch_.d_queries[r], p_.d);
    sweep_tiles(block, keys);
    for (int r = 0; r < task_.rows(); ++r) {
      write_numbers(scratch_.d_queries[r], p_.scale, p_.d,
                    row_of(p_.d_q, p_, task_, scratch_.rows[r]), p_.d_q.dtype,
                    p_.d_q.channel_stride);
    }
  }

  void sweep_tiles(const RowBlock& block, KeyRange keys) {
    if (keys.empty()) return;
    const int head = task_.kv_heads.first;
    KeyTile* tile = &tiles_[0];
    KeyTile* next = &tiles_[1];
    tile->locate(p_, task_, keys, keys.lo & -kTileKeys, kTileKeys);
    for (; tile->first < keys.hi; std::swap(tile, next)) {
      next->locate(p_, task_, keys, tile->first + kTileKeys, kTileKeys);
      if (block.is_hidden_by_blocks(*tile, {0, task_.rows()})) continue;
      lay_out(*tile);
      next_tile_.clear();
      keys_of(p_, *next, head).enqueue(next_tile_);
      values_of(p_, *next, head).enqueue(next_tile_);
      next_tile_.spread_over(int64_t{task_.rows()} * tile->filled.size() * p_.dv);
      block.for_each_panel(*tile, [&](const Panel& panel) { run_panel(block, *tile, panel); });
    }
  }

  void lay_out(const KeyTile& tile) const {
    const int head = task_.kv_heads.first;
    Columns keys{p_.k, p_.d, tile, head};
    keys.read_transposed(scratch_.staged, scratch_.transposed_keys);
    Columns{p_.v, p_.dv, tile, head}.read_transposed(scratch_.staged, scratch_.transposed_values);
    keys.clears_non_finite = true;
    if (region_.owns_queries) keys.read(tile.filled, scratch_.keys.from(tile.filled.lo));
  }

  void run_panel(const RowBlock& block, const KeyTile& tile, const Panel& panel) {
    const KeyRange scored = whole_vectors(panel.columns);
    const Span rows = panel.rows;
    const Matrix scores = scratch_.scores;
    const Matrix d_scores = scratch_.d_scores;
    score_terms_.clear();
    block.scorer().enqueue(tile, panel, score_terms_);
    score_terms_.spread_over(int64_t{rows.count} * scored.size() * p_.d);

    block.multiply_by_keys(rows, scored, [&](int work) { score_terms_.advance(work); });
    if (p_.softcap != 0) find_cap_slopes(rows.count, scored);
    block.scorer().finish(tile, panel, scored, scores);
    multiply({.a = scratch_.d_outs.from(rows.first),
              .b = scratch_.transposed_values.from(0, scored.lo),
              .c = d_scores.from(0, scored.lo),
              .depth = p_.dv},
             rows.count, scored.size(), [&](int work) { next_tile_.advance(work); });
    if (p_.dropout) {
      differentiate_with_dropout(block, tile, rows, scored);
    } else {
      for (int i = 0; i < rows.count; ++i) {
        SoftmaxGradient(block.terms(rows.first + i), block.scorer().deferred_scale())
            .apply(scores[i], d_scores[i], scored);
      }
    }
    if (region_.owns_queries && job_.d_bias) add_to_bias(tile, panel);
    if (p_.softcap != 0) apply_cap_slopes(rows.count, scored);

    if (region_.owns_keys) {
      const int index = tile_index(tile.first);
      const int own = rows.first / backward::kPanelRows;
      add_product(scratch_.transposed_d_outs[own], scores.from(0, scored.lo),
                  scratch_.d_values[index].from(0, scored.lo), p_.dv, rows.count, scored.size());
      add_product(scratch_.transposed_queries[own], d_scores.from(0, scored.lo),
                  scratch_.d_keys[index].from(0, scored.lo), p_.d, rows.count, scored.size());
    }
    if (region_.owns_queries) {
      add_product(d_scores.from(0, panel.columns.lo), scratch_.keys.from(panel.columns.lo),
                  scratch_.d_queries.from(rows.first), rows.count, panel.columns.size(), p_.d);
    }
  }

  /// Dropout stands between the softmax and the product with V, so dP and then P pass through it.
  HWY_NOINLINE void differentiate_with_dropout(const RowBlock& block, const KeyTile& tile,
                                               Span rows, KeyRange scored) const {
    for (int i = 0; i < rows.count; ++i) {
      const int r = rows.first + i;
      const RowDropout dropout(p_.dropout, task_.sequence, scratch_.rows[r], tile, scored);
      dropout.apply(scratch_.d_scores[i]);
      SoftmaxGradient(block.terms(r), block.scorer().deferred_scale())
          .apply(scratch_.scores[i], scratch_.d_scores[i], scored);
      dropout.apply(scratch_.scores[i]);
    }
  }

  static void add_product(Matrix a, Matrix b, Matrix sum, int rows, int depth, int columns) {
    multiply({a, b, sum, depth, /*accumulate=*/true}, rows, columns, [](int /*work*/) {});
  }

  /// The softcap's derivative, 1 - tanh^2, from the dot products.
  void find_cap_slopes(int rows, KeyRange scored) const {
    for (int i = 0; i < rows; ++i) {
      for (int j = scored.lo; j < scored.hi; j += kLanes) {
        const Vec t = tanh(get(scratch_.scores[i] + j) * splat(p_.scale) / splat(p_.softcap));
        put(scratch_.cap_slopes[i] + j, hn::NegMulAdd(t, t, splat(1)));
      }
      clear_non_finite(scratch_.cap_slopes[i] + scored.lo, scored.size());
    }
  }

  void apply_cap_slopes(int rows, KeyRange scored) const {
    for (int i = 0; i < rows; ++i) {
      float* d_scores = scratch_.d_scores[i];
      for (int j = scored.lo; j < scored.hi; j += kLanes) {
        put(d_scores + j, get(d_scores + j) * get(scratch_.cap_slopes[i] + j));
      }
    }
  }

  void add_to_bias(const KeyTile& tile, const Panel& panel) const {
    const int64_t stride = job_.d_bias.strides[3];
    const auto [lo, hi] = panel.columns;
    for (int i = 0; i < panel.rows.count; ++i) {
      const Row& row = scratch_.rows[panel.rows.first + i];
      const float* terms = scratch_.d_scores[i];
      std::byte* to = job_.d_bias.at(task_.sequence.index, row.head, row.query, tile.first + lo);
      int j = lo;
      if (job_.d_bias.dtype == DType::f64) {
        for (; j < hi; ++j, to += stride) store(to, load<double>(to) + terms[j]);
      }
      for (; stride == sizeof(float) && j + kLanes <= hi; j += kLanes, to += sizeof(Vec)) {
        put_bytes(to, get_as<float>(to) + get(terms + j));
      }
      for (; j < hi; ++j, to += stride) store(to, load<float>(to) + terms[j]);
    }
  }

  const backward::Job& job_;
  const BackwardProblem& p_;
  const backward::Region& region_;
  const backward::Scratch& scratch_;
  KeyRange keys_;
  Task task_;
  KeyTile tiles_[2];
  PrefetchQueue next_tile_;
  /// The bias and the mask of the current panel.
  PrefetchQueue score_terms_;
};

inline void run_region(const backward::Job& job, const backward::Region& region,
                       const backward::Scratch& scratch) {
  [[maybe_unused]] const FlushToZero flush;
  for (int index = region.sequences.first; index < region.sequences.end(); ++index) {
    const Sequence sequence = sequence_of(*job.problem, index);
    for (int head = region.kv_heads.first; head < region.kv_heads.end(); ++head) {
      HeadBackward(job, region, scratch, sequence, head).run();
    }
  }
}

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
