#include "cpu/backward/outputs.hpp"

#include <cstring>

namespace foveal::cpu::backward {
namespace {

void clear_elements(std::byte* first, int count, DType dtype, int64_t stride) {
  const size_t bytes = stride_bytes(dtype);
  if (count > 0 && stride == stride_bytes(dtype)) {
    std::memset(first, 0, count * bytes);
    return;
  }
  for (int i = 0; i < count; ++i) std::memset(first + i * stride, 0, bytes);
}

/// `used(sequence)` gives a sequence's tokens. Packed sequences are in rising order.
template <class Used>
void clear_unused(const Problem& p, const Rows& rows, int heads, int channels, bool is_packed,
                  Used used) {
  const auto clear = [&](int outer, int first, int end) {
    for (int token = first; token < end; ++token) {
      for (int head = 0; head < heads; ++head) {
        clear_elements(rows.row({outer, token}, head), channels, rows.dtype, rows.channel_stride);
      }
    }
  };
  int next = 0;
  for (int index = 0; index < p.batch; ++index) {
    const Span tokens = used(sequence_of(p, index));
    is_packed ? clear(0, next, tokens.first) : clear(index, tokens.count, rows.token_count);
    next = tokens.end();
  }
  if (is_packed) clear(0, next, rows.token_count);
}

template <class Visit>
void for_each_bias_row(const BackwardProblem& p, Visit visit) {
  for (int sequence = 0; sequence < p.bias_shape[0]; ++sequence) {
    for (int head = 0; head < p.bias_shape[1]; ++head) {
      for (int query = 0; query < p.bias_shape[2]; ++query) visit(sequence, head, query);
    }
  }
}

}  // namespace

void begin_outputs(const Job& job) {
  const BackwardProblem& p = *job.problem;
  const auto queries = [](const Sequence& s) { return Span{s.first_query, s.queries}; };
  const auto keys = [](const Sequence& s) { return Span{s.first_key, s.keys}; };
  clear_unused(p, p.d_q, p.heads, p.d, p.q_offsets.present, queries);
  clear_unused(p, p.d_k, p.kv_heads, p.d, p.kv_offsets.present, keys);
  clear_unused(p, p.d_v, p.kv_heads, p.dv, p.kv_offsets.present, keys);
  for_each_bias_row(p, [&, sums = job.d_bias](int sequence, int head, int query) {
    clear_elements(sums.at(sequence, head, query, 0), p.bias_shape[3], sums.dtype, sums.strides[3]);
  });
}

void finish_outputs(const Job& job) {
  const BackwardProblem& p = *job.problem;
  if (job.d_bias.dtype == DType::f64) {
    for_each_bias_row(p, [&](int sequence, int head, int query) {
      for (int key = 0; key < p.bias_shape[3]; ++key) {
        const auto sum = load<double>(job.d_bias.at(sequence, head, query, key));
        store(p.d_bias.at(sequence, head, query, key), static_cast<float>(sum));
      }
    });
  }
  for (int head = 0; p.d_sinks && head < p.heads; ++head) {
    double sum = 0;
    for (int index = 0; index < p.batch; ++index) {
      const Sequence s = sequence_of(p, index);
      for (int query = 0; query < s.queries; ++query) sum += job.terms_of(s, query, head).d_sink;
    }
    store(p.d_sinks.at(head), static_cast<float>(sum));
  }
}

}  // namespace foveal::cpu::backward
