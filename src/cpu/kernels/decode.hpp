// Decode: few rows against a tile, which is bound by memory bandwidth. The query heads of a GQA
// group share each read of a key. All heads of a few tokens are read before the next tokens, which
// is the order in which a cache usually holds them.
#pragma once

#include "cpu/kernels/attend.hpp"
#include "cpu/kernels/decode_units.hpp"
#include "cpu/kernels/matmul.hpp"
#include "cpu/kernels/stream_reader.hpp"

HWY_BEFORE_NAMESPACE();
namespace foveal::cpu::HWY_NAMESPACE {

class DecodeEngine {
 public:
  DecodeEngine(const Job& job, const Task& task, const Scratch& scratch)
      : p_(*job.problem),
        task_(task),
        scratch_(scratch),
        keys_(job.problem->k, job.problem->d, scratch.staged),
        values_(job.problem->v, job.problem->dv, scratch.staged),
        dots_(load_stream_queries(job, task, scratch)),
        add_integers_(integer_value_kernels(p_, task)),
        words_(value_words_of(p_, task)) {}

  void attend(const KeyTile& tile, const KeyTile& next, const Scorer& scorer,
              const OnlineSoftmax& softmax) {
    const Matrix scores = scratch_.scores;
    // S = Q K^T
    keys_of(p_, tile, 0).is_transposed() ? score_transposed(tile) : score(tile, next);

    const Panel panel = scorer.panel(tile, {0, task_.rows()});
    const int streamed = round_up(tile.filled.size(), kStreamKeys);
    const KeyRange scored = whole_vectors({tile.filled.lo, tile.filled.lo + streamed});
    // S = scale * S, with the options and -inf for hidden keys
    scorer.finish(tile, panel, scored, scores);
    // m = max(m, max(S)), P = exp(S - m), l += sum(P)
    softmax.update<ProbabilitiesInPlace>(panel.rows, scored, scores, scores);

    // O += P V
    values_of(p_, tile, 0).is_transposed() ? accumulate_transposed(tile) : accumulate(tile, next);
  }

 private:
  HWY_INLINE void score(const KeyTile& tile, const KeyTile& next) {
    if (dots_.integers != nullptr) return score_integers(tile, next);
    const Matrix scores = scratch_.scores;
    keys_.begin(tile, next, false);
    const StreamKernel* dot = dots_.words != nullptr ? dots_.words : keys_.kernels().dot_keys;
    for_each_stream(keys_, tile, [&](const Stream& keys, int column, Span rows) {
      dot[rows.count - 1](keys, scratch_.queries.from(rows.first), scores[rows.first] + column);
    });
    if (keys_.leaves_scales()) apply_scales(keys_, tile, false);
  }

  /// The last stream may run on into the next row of scores, but only into columns before `filled`.
  HWY_NOINLINE void score_integers(const KeyTile& tile, const KeyTile& next) {
    const int per_head = task_.rows_per_head();
    keys_.begin(tile, next, false, kIntegerKeys);
    for (int first = 0; first < tile.filled.size(); first += kIntegerKeys) {
      for (int h = 0, row = 0; h < task_.kv_heads.count; ++h, row += per_head) {
        dots_.integers(keys_.open(tile, first, task_.kv_heads.first + h),
                       scratch_.queries.from(row), per_head,
                       scratch_.scores[row] + tile.filled.lo + first);
      }
    }
  }

  HWY_INLINE void accumulate(const KeyTile& tile, const KeyTile& next) {
    if (add_integers_ != nullptr) return accumulate_integers(tile, next);
    const Matrix scores = scratch_.scores;
    const bool has_words = words_.split != nullptr;
    values_.begin(tile, next, tile.is_careful && !has_words);
    if (values_.leaves_scales()) apply_scales(values_, tile, tile.is_careful);
    const StreamKernel* add = values_.kernels().add_values;
    if (has_words) {
      for (int r = 0; r < task_.rows(); ++r)
        words_.split(scores[r] + tile.filled.lo, tile.filled.size());
      add = tile.is_careful ? words_.add_without_nan : words_.add;
    }
    for_each_stream(values_, tile, [&](const Stream& values, int column, Span rows) {
      add[rows.count - 1](values, scratch_.chunk.outs.from(rows.first),
                          scores[rows.first] + column);
    });
  }

  HWY_NOINLINE void accumulate_integers(const KeyTile& tile, const KeyTile& next) {
    values_.begin(tile, next, false, kIntegerKeys);
    for_each_stream<kIntegerKeys>(values_, tile, [&](const Stream& values, int column, Span rows) {
      add_integers_[rows.count - 1](
          values, scratch_.chunk.outs.from(rows.first), scratch_.scores[rows.first] + column,
          std::min(kIntegerKeys, tile.filled.hi - column), tile.is_careful);
    });
  }

  // A cache that is stored as [channel][token] has no rows to stream, and takes prefill's products.
  HWY_NOINLINE void score_transposed(const KeyTile& tile) const {
    const KeyRange vectors = whole_vectors(tile.filled);
    const int per_head = task_.rows_per_head();
    for (int h = 0, first = 0; h < task_.kv_heads.count; ++h, first += per_head) {
      keys_of(p_, tile, task_.kv_heads.first + h)
          .read_transposed(scratch_.staged, scratch_.transposed_keys);
      multiply({.a = scratch_.queries.from(first),
                .b = scratch_.transposed_keys.from(0, vectors.lo),
                .c = scratch_.scores.from(first, vectors.lo),
                .depth = p_.d},
               per_head, vectors.size(), [](int /*work*/) {});
    }
  }

  HWY_NOINLINE void accumulate_transposed(const KeyTile& tile) const {
    const int per_head = task_.rows_per_head();
    for (int h = 0, first = 0; h < task_.kv_heads.count; ++h, first += per_head) {
      values_of(p_, tile, task_.kv_heads.first + h).read(tile.filled, scratch_.values);
      multiply({.a = scratch_.scores.from(first, tile.filled.lo),
                .b = scratch_.values,
                .c = scratch_.chunk.outs.from(first),
                .depth = tile.filled.size(),
                .accumulate = true},
               per_head, p_.dv, [](int /*work*/) {});
    }
  }

  void apply_scales(const StreamReader& reader, const KeyTile& tile, bool clears_non_finite) const {
    const int per_head = task_.rows_per_head();
    for (int h = 0, first = 0; h < task_.kv_heads.count; ++h, first += per_head) {
      reader.apply_scales(tile, task_.kv_heads.first + h, scratch_.scores.from(first), per_head,
                          clears_non_finite);
    }
  }

  template <int Keys = kStreamKeys, class Use>
  HWY_INLINE void for_each_stream(StreamReader& reader, const KeyTile& tile, Use use) const {
    const int per_head = task_.rows_per_head();
    for (int first = 0; first < tile.filled.size(); first += Keys) {
      for (int h = 0; h < task_.kv_heads.count; ++h) {
        const Stream stream = reader.open(tile, first, task_.kv_heads.first + h);
        for (int r = 0; r < per_head; r += kStreamRows) {
          use(stream, tile.filled.lo + first,
              Span{h * per_head + r, std::min(kStreamRows, per_head - r)});
        }
      }
    }
  }

  const Problem& p_;
  const Task& task_;
  const Scratch& scratch_;
  StreamReader keys_;
  StreamReader values_;
  KeyDots dots_;
  const IntegerValueKernel* add_integers_;
  ValueWords words_;
};

}  // namespace foveal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
