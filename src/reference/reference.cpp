// The contract in float64. This file is the definition that every route is judged against.
#include "reference/reference.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include "core/fail.hpp"
#include "core/features.hpp"
#include "core/interrupt.hpp"
#include "core/masked.hpp"
#include "core/read_biased.hpp"
#include "core/validate.hpp"
#include "reference/scores.hpp"
#include "reference/wide_inputs.hpp"

namespace foveal {
namespace {

void undo_rotation(const OutRotation& r, Slot slot, std::vector<double>& out) {
  for (int pair = 0; pair < r.pairs; ++pair) {
    double* x = &out[out.size() - size_t{2} * (r.pairs - pair)];
    const double cos = r.cos.number(slot.outer, slot.token, pair);
    const double sin = r.sin.number(slot.outer, slot.token, pair);
    const double even = x[0];
    x[0] = even * cos + x[1] * sin;
    x[1] = x[1] * cos - even * sin;
  }
}

void write(const Problem& p, Slot slot, int head, const ExactRow& row) {
  for (int c = 0; c < p.dv; ++c) {
    store(p.out.row(slot, head) + c * p.out.channel_stride, row.out[c]);
  }
  if (p.lse) store(p.lse.at(slot.outer, slot.token, head), row.lse);
}

}  // namespace

std::vector<int> keys_seen(const Problem& p, const Sequence& s, int query, int head) {
  const KeyRange range = visible_keys(p, s, query);
  const Slot slot = query_slot(p, s, query);
  std::vector<int> keys;
  for (int n = 0; n < (p.indices ? p.index_count : range.size()); ++n) {
    const int key = p.indices ? p.indices.integer(slot.outer, slot.token, n) : range.lo + n;
    if (range.contains(key) && !is_masked(p, s.index, head, query, key)) keys.push_back(key);
  }
  return keys;
}

ExactRow attend_exactly(const Problem& p, const Sequence& s, int query, int head,
                        InterruptCheck* interrupt, Sizes sizes) {
  // One row can take seconds.
  const auto check_at_key = [&](size_t n) {
    if (interrupt != nullptr && n % 1024 == 0 && interrupt->is_due()) interrupt->run();
  };
  check_at_key(0);
  const int kv_head = head / p.group();
  std::vector<double> q(p.d);
  std::vector<double> k(p.d);
  std::vector<double> v(p.dv);
  read_biased<double>(p.q, p.qkv_bias.q, query_slot(p, s, query), head, q);

  const bool measures = sizes == Sizes::measured;
  double key_squares = 0;
  double value_squares = 0;
  std::vector<double> scores;
  std::vector<std::pair<const Rows*, Slot>> values;
  const std::vector<int> seen = keys_seen(p, s, query, head);
  for (const int key : seen) {
    check_at_key(scores.size() + 1);
    const Slot slot = key_slot(p, s, key);
    read_biased<double>(p.k, p.qkv_bias.k, slot, kv_head, k);
    scores.push_back(with_biases(capped_score(p, q, k), p, s, query, head, key));
    values.emplace_back(&p.v, slot);
    if (measures) key_squares += mean_square(k);
  }
  for (int entry = 0; entry < p.extra.index_count; ++entry) {
    const int key = extra_key(p.extra, query_slot(p, s, query), entry);
    if (key < 0) continue;
    const Slot slot = extra_slot(p.extra, s, key);
    read_biased<double>(p.extra.k, p.qkv_bias.k, slot, kv_head, k);
    scores.push_back(capped_score(p, q, k));
    values.emplace_back(&p.extra.v, slot);
    if (measures) key_squares += mean_square(k);
  }
  scores.push_back(p.sinks ? p.sinks.number(head) : kHidden);

  ExactRow row{std::vector<double>(p.dv)};
  if (std::ranges::all_of(scores, [](double score) { return score == kHidden; })) return row;
  const double top = *std::ranges::max_element(scores);
  double total = 0;
  for (const double score : scores) total += std::exp(score - top);
  row.lse = top + std::log(total);

  double keys_weight = 0;
  for (size_t n = 0; n < values.size(); ++n) {
    check_at_key(n + 1);
    const auto [rows, slot] = values[n];
    read_biased<double>(*rows, p.qkv_bias.v, slot, kv_head, v);
    const double weight = std::exp(scores[n] - top) / total;
    const double kept = weight * (n < seen.size() ? dropout_factor(p, s, query, head, seen[n]) : 1);
    for (int c = 0; c < p.dv; ++c) row.out[c] += kept * v[c];
    row.squared_weights += kept * kept;
    if (weight > 0) row.score_size += weight * std::abs(scores[n]);
    keys_weight += weight;
    if (measures) value_squares += kept * kept * mean_square(v);
  }
  if (measures && row.squared_weights > 0) {
    row.value_size = std::sqrt(value_squares / row.squared_weights);
    key_squares /= static_cast<double>(values.size());
    row.product_size = std::abs(p.scale) * std::sqrt(p.d * mean_square(q) * key_squares);
  }
  if (keys_weight > 0) row.score_size /= keys_weight;
  undo_rotation(p.out_rotation, query_slot(p, s, query), row.out);
  return row;
}

void reference(const Call& call, const Context& context) {
  if (!call.out) bad_value("out is missing, expected an f64 tensor");
  if (call.q.device.kind != DeviceKind::cpu) {
    bad_value("q is on {}, expected cpu for the reference", name(call.q.device));
  }
  Problem p = validate(as_f32(call), Precision::f64);
  const WideInputs wide(call, p);
  constexpr Features kDefined = kMasksAndScores | kBlockMask | kRaggedBatches | kEveryFormat |
                                kListedKeys | kQkvBias | kOutputTransforms | kBatchInvariance |
                                kDropout | kTreeMask | kDsMlaCache;
  if (const Features undefined = Features::used_by(p) - kDefined; !undefined.empty()) {
    fail(ErrorKind::unsupported, "the reference does not serve {}", undefined.names().front());
  }
  InterruptCheck interrupt(context);
  for (int head = 0; head < p.heads; ++head) {
    for (int index = 0; index < p.batch; ++index) {
      const Sequence s = sequence_of(p, index);
      for (int query = 0; query < s.queries; ++query) {
        write(p, query_slot(p, s, query), head, attend_exactly(p, s, query, head, &interrupt));
      }
    }
    for (int token = first_padding_token(p); token < p.q.token_count; ++token) {
      write(p, {0, token}, head, {std::vector<double>(p.dv)});
    }
  }
}

}  // namespace foveal
