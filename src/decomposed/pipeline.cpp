// The route itself: for each row block, S = Q K^T, P = exp(S - m), O = P V and out = O / l, where m
// is the row max and l the row sum. The query heads of a GQA group are rows of one matrix, so keys
// and values are never repeated.
#include <algorithm>
#include <utility>

#include "decomposed/blocking.hpp"
#include "decomposed/multiplier.hpp"

namespace foveal::decomposed {
namespace {

/// A sum over more keys than these in one GEMM would lose the accuracy of its inputs.
int keys_per_sum(DType values) { return values == DType::f32 ? 2048 : 32'768; }

struct Dtypes {
  DType queries_and_keys;
  DType scores;
  DType probabilities_and_values;
};

/// Mixed and quantized operands are exact in f32. So is bf16, for a library that lacks bf16 GEMMs
/// with an f32 output. Neither library multiplies bf16 into f16.
Dtypes dtypes_for(const Platform& platform, const Problem& p, bool f16_scores, const Queue& queue) {
  using enum DType;
  const auto is_multiplied = [&](DType dtype) {
    constexpr Strides kSquare{64, 64 * 64};
    const GemmShape probe{dtype, f32, true, 64, 64, 64, 1, kSquare, kSquare, kSquare};
    return is_float(dtype) && !platform.candidates(probe, queue)->empty();
  };
  if (f16_scores) return {f16, f16, p.v.dtype == bf16 && is_multiplied(bf16) ? bf16 : f16};
  const DType dtype = p.q.dtype;
  if (p.k.dtype == dtype && p.v.dtype == dtype && is_multiplied(dtype)) return {dtype, f32, dtype};
  return {f32, f32, f32};
}

Matrix take_matrix(Arena& arena, DType dtype, int64_t rows, int columns) {
  const int pitch = round_up(columns, kRun);
  return {arena.take(rows * pitch * stride_bytes(dtype)), dtype, pitch};
}

/// Keys or values: read in place if the library can, else from a copy.
class CacheSource {
 public:
  /// `all` is the largest row block of them.
  CacheSource(const Rows& rows, int channels, DType dtype, const RowBlock& all, Arena& arena)
      : rows_(&rows), channels_(channels) {
    const int64_t token_bytes = row_bytes(dtype, channels);
    is_copied_ = rows.dtype != dtype || !has_aligned_runs(rows, channels) ||
                 rows.token_stride < token_bytes || rows.token_stride > kMaxCount ||
                 (all.matrices > 1 && matrix_stride(all) <= 0);
    copy_ = take_matrix(arena, dtype, is_copied_ ? all.rows() : 0, channels);
  }

  template <class Steps>
  void prepare(const RowBlock& block, Steps& steps) const {
    if (is_copied_ && block.tokens > 0) {
      steps.launch(Pack{{copy_, block.rows(), channels_}, *rows_, block});
    }
  }

  [[nodiscard]] Operand from(int key, const RowBlock& block) const {
    if (is_copied_) {
      return {copy_.at(key - block.first.token, 0), copy_.pitch, block.tokens * copy_.pitch};
    }
    const int element = stride_bytes(rows_->dtype);
    return {rows_->row({block.first.sequence, key}, block.first.head),
            rows_->token_stride / element, block.matrices > 1 ? matrix_stride(block) / element : 0};
  }

 private:
  [[nodiscard]] int64_t matrix_stride(const RowBlock& block) const {
    return block.sequence_step * rows_->outer_stride + block.head_step * rows_->head_stride;
  }

  const Rows* rows_;
  int channels_;
  bool is_copied_;
  Matrix copy_;
};

class Pipeline {
 public:
  Pipeline(const Problem& p, Blocking blocking, Dtypes dtypes, Arena& arena)
      : p_(p),
        dtypes_(dtypes),
        queries_(std::min(blocking.queries, p.max_queries)),
        heads_(std::min(blocking.heads, p.group())),
        matrices_(std::min(blocking.heads / heads_, batches_sequences(p) ? p.batch : p.kv_heads)),
        k_(p.k, p.d, dtypes.queries_and_keys, cache_block(0, 0), arena),
        v_(p.v, p.dv, dtypes.probabilities_and_values, cache_block(0, 0), arena) {
    const int64_t rows = int64_t{matrices_} * queries_ * heads_;
    q_ = take_matrix(arena, dtypes.queries_and_keys, rows, p.d);
    scores_ = take_matrix(arena, dtypes.scores, rows, widest_row(p, queries_));
    sums_ = take_matrix(arena, DType::f32, rows, p.dv);
    factors_ = arena.take<float>(rows);
  }

  /// Hands each kernel to `steps.launch`, and the GEMMs that share an output to `steps.multiply`.
  template <class Steps>
  void run(Steps& steps) const {
    const bool across = batches_sequences(p_);
    for (int sequence = 0; sequence < p_.batch; sequence += across ? matrices_ : 1) {
      for (int kv_head = 0; kv_head < p_.kv_heads; kv_head += across ? 1 : matrices_) {
        const RowBlock cache = cache_block(sequence, kv_head);
        k_.prepare(cache, steps);
        v_.prepare(cache, steps);
        // Shapes of similar size share one tuned algorithm, which the first of them decides. Under
        // a causal mask the last queries have the largest GEMM, so they come first.
        for (int n = ceil_div(p_.max_queries, queries_) - 1; n >= 0; --n) {
          for (int head = 0; head < p_.group(); head += heads_) {
            attend(query_block(cache, n * queries_, head), cache, steps);
          }
        }
      }
    }
  }

 private:
  [[nodiscard]] RowBlock cache_block(int sequence, int kv_head) const {
    const bool across = batches_sequences(p_);
    const KeyRange keys = keys_of_block(p_, 0, p_.max_queries);
    // Each block of queries rounds its own range of keys up, so it may reach past the range of all
    // the queries together.
    const int lo = std::max(keys.lo - kKeyMultiple, 0);
    const int hi = std::min(keys.hi + kKeyMultiple, p_.max_keys);
    return {.first = {sequence, lo, kv_head},
            .matrices = std::min(matrices_, across ? p_.batch - sequence : p_.kv_heads - kv_head),
            .tokens = hi - lo,
            .sequence_step = across ? 1 : 0,
            .head_step = across ? 0 : 1};
  }

  [[nodiscard]] RowBlock query_block(const RowBlock& cache, int query, int head_in_group) const {
    return {.first = {cache.first.sequence, query, cache.first.head * p_.group() + head_in_group},
            .matrices = cache.matrices,
            .tokens = std::min(queries_, p_.max_queries - query),
            .heads = std::min(heads_, p_.group() - head_in_group),
            .sequence_step = cache.sequence_step,
            .head_step = cache.head_step * p_.group()};
  }

  /// The libraries are column-major, and see each row-major matrix as its transpose. So they
  /// compute S^T = K Q^T and O^T = V^T P^T, with keys or values as the left operand.
  static Gemm product(const RowBlock& block, bool transposes_a, int m, int k, const Operand& left,
                      const Matrix& right, const Matrix& result) {
    const int n = block.matrix_rows();
    const auto strides = [&](const Matrix& of) { return Strides{of.pitch, n * of.pitch}; };
    return {{right.dtype, result.dtype, transposes_a, m, n, k, block.matrices,
             Strides{left.key_stride, left.matrix_stride}, strides(right), strides(result)},
            left.first_key,
            right.data,
            result.data};
  }

  template <class Steps>
  void attend(const RowBlock& block, const RowBlock& cache, Steps& steps) const {
    const KeyRange keys = keys_of_block(p_, block.first.token, block.tokens);
    const Matrix scores{scores_.data, scores_.dtype, round_up(keys.size(), kKeyMultiple)};
    const DType narrow = dtypes_.probabilities_and_values;
    const Matrix probabilities{scores.data, narrow,
                               scores.pitch * stride_bytes(scores.dtype) / stride_bytes(narrow)};
    // Unscaled scores could overflow f16, so there the GEMM applies the scale. A scale of zero is
    // left to the softmax, since a GEMM with a zero alpha skips its operands and loses their NaN.
    const bool scales_early = scores.dtype == DType::f16 && p_.scale != 0;

    // S = Q K^T
    if (!keys.empty()) {
      steps.launch(Pack{{q_, block.rows(), p_.d}, p_.q, block});
      Gemm gemm = product(block, true, keys.size(), static_cast<int>(q_.pitch),
                          k_.from(keys.lo, cache), q_, scores);
      gemm.alpha = scales_early ? p_.scale : 1;
      steps.multiply({&gemm, 1});
    }
    // P = exp(S - m), and the factors 1 / l
    const float scale = scales_early ? 1 : p_.scale;
    if (p_.has_general_scores()) {
      steps.launch(Softmax<true>{p_, block, keys, scores, probabilities, scale, factors_});
    } else {
      steps.launch(Softmax<false>{p_, block, keys, scores, probabilities, scale, factors_});
    }
    // O = P V
    std::vector<Gemm> parts;
    for (int first = 0; first < keys.size(); first += keys_per_sum(narrow)) {
      const int count = std::min(keys_per_sum(narrow), keys.size() - first);
      parts.push_back(product(block, false, static_cast<int>(sums_.pitch), count,
                              v_.from(keys.lo + first, cache),
                              {probabilities.at(0, first), narrow, probabilities.pitch}, sums_));
    }
    steps.multiply(parts);
    // out = O / l
    steps.launch(Finish{p_, block, keys, probabilities, v_.from(keys.lo, cache), sums_, factors_});
  }

  const Problem& p_;
  Dtypes dtypes_;
  /// The most that a row block has.
  int queries_;
  int heads_;
  int matrices_;
  CacheSource k_;
  CacheSource v_;
  Matrix q_;
  Matrix scores_;
  Matrix sums_;
  float* factors_;
};

/// Steps that only find the largest workspace that any candidate of any GEMM wants.
struct Survey {
  const Platform& platform;
  Queue queue;
  size_t most_bytes = 0;

  static void launch(const auto& /*job*/) {}
  void multiply(std::span<const Gemm> gemms) {
    for (const Gemm& gemm : gemms) {
      const Platform::Candidates candidates = platform.candidates(gemm.shape, queue);
      for (const Algorithm& each : *candidates) {
        most_bytes = std::max(most_bytes, each.workspace_bytes);
      }
    }
  }
};

Pipeline lay_out(const Platform& platform, const Problem& p, Variant variant, const Queue& queue,
                 Arena& arena) {
  const Blocking blocking = Blocking::of(variant);
  return {p, blocking, dtypes_for(platform, p, blocking.f16_scores, queue), arena};
}

}  // namespace

size_t workspace_bytes(const Platform& platform, const Problem& p, Variant variant,
                       const Context& context) {
  Arena arena;
  platform.with_device(p.device, [&] {
    Survey survey{platform, platform.queue(p.device, context)};
    lay_out(platform, p, variant, survey.queue, arena).run(survey);
    arena.take(Multiplier::kOwnBytes + survey.most_bytes);
  });
  return arena.used();
}

void launch(const Platform& platform, const Problem& p, Variant variant, std::byte* workspace,
            const Context& context) {
  platform.with_device(p.device, [&] {
    Arena arena(workspace);
    const Queue queue = platform.queue(p.device, context);
    const Pipeline pipeline = lay_out(platform, p, variant, queue, arena);
    const Multiplier steps(platform, queue, context, arena.rest());
    pipeline.run(steps);
  });
}

}  // namespace foveal::decomposed
