// The judge on a user's arrays, whose values may have any size and whose output has no poison.
#include "foveal/accuracy.hpp"

#include <algorithm>
#include <set>

#include "core/argument.hpp"
#include "core/fail.hpp"
#include "core/interrupt.hpp"
#include "core/validate.hpp"
#include "verify/judge.hpp"
#include "verify/random.hpp"

namespace foveal {
namespace {

Problem validate_on_host(const Call& call) {
  if (call.q.device.kind != DeviceKind::cpu) {
    bad_value("q is on {}, expected cpu for the reference", name(call.q.device));
  }
  return validate(call);
}

/// The relative error that an output format itself adds to normal random values.
double format_error(DType out) {
  if (out == DType::nvfp4) return 0.11;
  return out == DType::fp8 ? 0.03 : 0;
}

/// One from each of `count` equal parts of `total` rows, and the first and the last.
std::set<int64_t> spread_rows(int64_t total, int64_t count) {
  if (total == 0) return {};
  verify::Random random(total);
  std::set<int64_t> chosen{0, total - 1};
  const int64_t parts = std::min(count, total);
  const auto start = [&](int64_t n) { return n * (total / parts) + std::min(n, total % parts); };
  for (int64_t n = 0; n < parts; ++n) {
    chosen.insert(start(n) + static_cast<int64_t>(random.bits() % (start(n + 1) - start(n))));
  }
  return chosen;
}

}  // namespace

namespace verify {

Judge::Judge(const Call& host, RowCount count, const Context& context)
    : call_(host), p_(validate_on_host(host)), largest_score_(0.999 * kSwampingBias) {
  check_index_values(p_);
  int64_t total = 0;
  for (int index = 0; index < p_.batch; ++index) total += sequence_of(p_, index).queries;
  const std::set<int64_t> chosen = spread_rows(total * p_.heads, count.rows);

  InterruptCheck interrupt(context);
  auto next = chosen.begin();
  int64_t first_token = 0;
  for (int index = 0; index < p_.batch; ++index) {
    const Sequence s = sequence_of(p_, index);
    for (; next != chosen.end() && *next / p_.heads < first_token + s.queries; ++next) {
      const auto query = static_cast<int>(*next / p_.heads - first_token);
      const auto head = static_cast<int>(*next % p_.heads);
      rows_.push_back({index, query, head, query_slot(p_, s, query),
                       attend_exactly(p_, s, query, head, &interrupt, Sizes::measured)});
    }
    first_token += s.queries;
  }
  if (count.rows >= total * p_.heads) add_padding_rows();
}

Accuracy Judge::measure(const Tensor& out) const {
  const Argument argument("out", out, p_.device);
  argument.expect_dtype({DType::f32, DType::f16, DType::bf16})
      .expect_shape(output_layout(call_, p_).sizes(), "q's shape with v's head size");
  const Rows got = argument.rows();

  Accuracy accuracy{.rows = std::ssize(rows_)};
  double shares = 0;
  int64_t counted = 0;
  for (const Row& row : rows_) {
    const double error = relative_error(row, got);
    const double bound = tolerance_of(row) + format_error(p_.out.dtype);
    accuracy.worst_error = std::max(accuracy.worst_error, error);
    accuracy.share = std::max(accuracy.share, error / bound / row_allowance());
    // Rows that are rightly zero or NaN would make the mean look better than it is.
    if (error == 0 && !counts_in_mean(row)) continue;
    accuracy.mean_error += error;
    accuracy.bound += bound;
    shares += error / bound;
    ++counted;
  }
  const auto count = static_cast<double>(std::max<int64_t>(counted, 1));
  accuracy.mean_error /= count;
  accuracy.bound /= count;
  accuracy.share = std::max(accuracy.share, shares / count);
  return accuracy;
}

}  // namespace verify

AccuracyCheck::AccuracyCheck(const Call& call, int64_t rows, const Context& context) {
  if (rows < 1) bad_value("rows is {}, expected at least 1", rows);
  judge_ = std::make_shared<verify::Judge>(call, verify::Judge::RowCount{rows}, context);
}

Accuracy AccuracyCheck::operator()(const Tensor& out) const { return judge_->measure(out); }

std::vector<SequenceShape> sequence_shapes(const Call& call) {
  const Problem p = validate_on_host(call);
  std::vector<SequenceShape> shapes;
  for (int index = 0; index < p.batch; ++index) {
    const Sequence s = sequence_of(p, index);
    shapes.push_back({s.queries, s.keys, s.q_start});
  }
  return shapes;
}

}  // namespace foveal
