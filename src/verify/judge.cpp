#include "verify/judge.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/argument.hpp"
#include "core/validate.hpp"
#include "reference/scores.hpp"
#include "verify/random.hpp"

namespace foveal::verify {
namespace {

constexpr int64_t kFewestRows = 16;
/// Below these counts a mean is mostly chance, and only the bound on each row applies.
constexpr int kRowsForMean = 8;
constexpr int kElementsForMean = 256;
/// Keeps that allowance under 1%, whatever the inputs are.
constexpr double kLargestProduct = 4096;
/// An fp8 q allows fp8 weights. An fp8 cache alone allows nothing.
constexpr double kFp8QueryTolerance = 3.6e-2;

/// Smaller outputs underflow, and are judged as if they had this size.
double smallest_output(DType dtype) { return dtype == DType::f16 ? 0x1p-12 : 0x1p-100; }

bool is_finite(const ExactRow& row) {
  return std::ranges::all_of(row.out, [](double x) { return std::isfinite(x); });
}

/// Counts faulty rows, and says where they are and what is wrong with the first few.
class Faults {
 public:
  void add(int sequence, int query, int head, std::string_view what) {
    const std::array at{sequence, query, head};
    if (count_ == 0) low_ = high_ = at;
    for (size_t axis = 0; axis < at.size(); ++axis) {
      low_[axis] = std::min(low_[axis], at[axis]);
      high_[axis] = std::max(high_[axis], at[axis]);
    }
    if (++count_ > 2) return;
    examples_ += fmt::format("\n    sequence {} query {} head {}: {}", sequence, query, head, what);
  }

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] std::string report(int64_t rows, std::string_view what) const {
    if (count_ == 0) return "";
    return fmt::format("\n  {} of {} {}, in sequences {}-{}, queries {}-{}, heads {}-{}{}", count_,
                       rows, what, low_[0], high_[0], low_[1], high_[1], low_[2], high_[2],
                       examples_);
  }

 private:
  int count_ = 0;
  std::array<int, 3> low_{};
  std::array<int, 3> high_{};
  std::string examples_;
};

/// The channels whose error is like the worst one's, and that one.
std::string wrong_channels(const Rows& out, Slot slot, int head, const std::vector<double>& want) {
  std::vector<double> errors;
  for (int c = 0; c < std::ssize(want); ++c) {
    const double error = std::abs(out.number(slot, head, c) - want[c]);
    errors.push_back(std::isnan(error) ? kInfinity : error);
  }
  const auto worst = static_cast<int>(std::ranges::max_element(errors) - errors.begin());
  const auto is_wrong = [&](double error) { return error >= errors[worst] / 16; };
  return fmt::format("{} channels in {}-{}; [{}] is {:.6g}, expected {:.6g}",
                     std::ranges::count_if(errors, is_wrong),
                     std::ranges::find_if(errors, is_wrong) - errors.begin(),
                     errors.rend() - std::find_if(errors.rbegin(), errors.rend(), is_wrong) - 1,
                     worst, out.number(slot, head, worst), want[worst]);
}

}  // namespace

double tolerance(DType dtype) {
  if (dtype == DType::bf16) return 3.5e-3;
  return dtype == DType::f16 ? 4.5e-4 : 2e-6;
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the copy is written through its view.
bool has_stray_writes(Output output, const Tensor& layout) {
  const Rows rows = Argument("output", output.view(layout), {}).rows();
  const int element = stride_bytes(layout.dtype);
  const int64_t heads = layout.rank < 2 ? 1 : layout.shape[layout.rank - 2];
  const int64_t channels = layout.rank < 1 ? 1 : layout.sizes().back();
  // In the units of the strides: a row of blocks counts as bytes.
  const int64_t width = row_bytes(layout.dtype, channels) / element;
  const int64_t run = rows.has_adjacent_channels() ? width : 1;
  for (int outer = 0; outer < rows.outer_count; ++outer) {
    for (int token = 0; token < rows.token_count; ++token) {
      for (int head = 0; head < heads; ++head) {
        for (int64_t c = 0; c < width; c += run) {
          std::fill_n(rows.row({outer, token}, head) + c * rows.channel_stride, run * element,
                      kPoison);
        }
      }
    }
  }
  return output.bytes != std::vector(output.bytes.size(), kPoison);
}

struct Judge::Got {
  Rows out;
  View<3> lse;

  [[nodiscard]] float lse_at(Slot slot, int head) const {
    return lse.number(slot.outer, slot.token, head);
  }
};

Judge::Judge(const Call& host, int64_t effort) : call_(host), p_(validate(host)) {
  sample_rows(effort);
  for (const Row& row : rows_) {
    if (!is_finite(row.exact)) spoiled_[{row.sequence, row.query, row.head}] = true;
  }
  add_padding_rows();
}

void Judge::add_padding_rows() {
  const int first = first_padding_token(p_);
  for (int token = first; token < p_.q.token_count; ++token) {
    for (int head = 0; head < p_.heads; ++head) {
      rows_.push_back({p_.batch, token - first, head, {0, token}, {std::vector<double>(p_.dv)}});
    }
  }
}

/// Every sequence gets its share of the rows, evenly spread, and its first and last.
void Judge::sample_rows(int64_t effort) {
  Random random(p_.max_keys);
  const int sequences = std::min(p_.batch, 512);
  for (int n = 0; n < sequences; ++n) {
    const int64_t index = sequences == 1 ? 0 : int64_t{n} * (p_.batch - 1) / (sequences - 1);
    const Sequence s = sequence_of(p_, static_cast<int>(index));
    const int64_t rows = int64_t{s.queries} * p_.heads;
    if (rows == 0) continue;
    const int64_t row_cost =
        std::max((p_.indices ? p_.index_count : s.keys) + p_.extra.index_count, 8) *
        int64_t{p_.d + p_.dv};
    const int64_t count = std::min(std::max(effort / row_cost, kFewestRows) / sequences + 1, rows);
    std::set<int64_t> chosen{0, rows - 1};
    for (int64_t i = 0; i < count; ++i) {
      const int64_t first = i * rows / count;
      chosen.insert(first +
                    random.between(0, static_cast<int>((i + 1) * rows / count - first - 1)));
    }
    for (const int64_t row : chosen) {
      const auto query = static_cast<int>(row / p_.heads);
      const auto head = static_cast<int>(row % p_.heads);
      rows_.push_back(
          {s.index, query, head, query_slot(p_, s, query), attend_exactly(p_, s, query, head)});
    }
  }
}

/// Whether the row sees a NaN or an infinity, and so may hold one.
bool Judge::is_spoiled(const Sequence& s, int query, int head) const {
  const auto [entry, is_new] = spoiled_.try_emplace({s.index, query, head});
  if (is_new) entry->second = !is_finite(attend_exactly(p_, s, query, head));
  return entry->second;
}

bool Judge::counts_in_mean(const Row& row) {
  return row.exact.squared_weights > 0 && is_finite(row.exact);
}

double Judge::tolerance_of(const Row& row) const {
  const double score_size = row.exact.score_size < largest_score_ ? row.exact.score_size : 0;
  const double of_queries = p_.q.dtype == DType::fp8 ? kFp8QueryTolerance : tolerance(p_.q.dtype);
  return std::max({of_queries, tolerance(p_.k.dtype), tolerance(p_.v.dtype),
                   kScoreRounding * score_size,
                   kProductRounding * std::fmin(row.exact.product_size, kLargestProduct)});
}

/// How many times the bound on the mean one row may be off. Narrow rows scatter more.
double Judge::row_allowance() const { return 4 + 4 / std::sqrt(p_.dv); }

/// Where values happen to cancel, as they often do in narrow rows, the L2 error is relative to half
/// the size that they usually come to. A row that is finite on one side only has an infinite one.
double Judge::relative_error(const Row& row, const Rows& out) const {
  double error = 0;
  double size = 0;
  bool got_finite = true;
  for (int c = 0; c < p_.dv; ++c) {
    const double want = row.exact.out[c];
    const double got = out.number(row.slot, row.head, c);
    error += (got - want) * (got - want);
    size += want * want;
    got_finite = got_finite && std::isfinite(got);
  }
  if (got_finite != is_finite(row.exact)) return kInfinity;
  if (!got_finite || error == 0) return 0;
  if (row.exact.squared_weights == 0 && size == 0) return kInfinity;
  const double usual = std::sqrt(row.exact.squared_weights) * row.exact.value_size;
  const double least = std::max(usual / 2, smallest_output(p_.q.dtype));
  return std::sqrt(error / std::max(size, least * least * p_.dv));
}

std::string Judge::fault_in(const Row& row, const Got& got, double error) const {
  const double allowance = row_allowance();
  if (!is_finite(row.exact)) return error == 0 ? "" : "finite, expected a NaN or an infinity";
  std::string fault;
  if (!(error <= allowance)) {
    fault = fmt::format("{:.3g} times the tolerance; {}. ", error,
                        wrong_channels(got.out, row.slot, row.head, row.exact.out));
  }
  if (!got.lse) return fault;
  const double lse = got.lse_at(row.slot, row.head);
  const double want = row.exact.lse;
  const double slack = allowance * tolerance_of(row) + 2 * kScoreRounding * std::abs(want);
  if (std::isinf(want) ? lse == want : std::abs(lse - want) <= slack) return fault;
  return fault + fmt::format("lse is {:.8g}, expected {:.8g}", lse, want);
}

std::string Judge::unwritten_rows(const Got& got) const {
  Faults faults;
  for (int index = 0; index < p_.batch; ++index) {
    const Sequence s = sequence_of(p_, index);
    for (int query = 0; query < s.queries; ++query) {
      const Slot slot = query_slot(p_, s, query);
      for (int head = 0; head < p_.heads; ++head) {
        int c = 0;
        while (c < p_.dv && std::isfinite(got.out.number(slot, head, c))) ++c;
        if (c < p_.dv) {
          // A route that fails everywhere would otherwise cost the whole reference.
          if (faults.count() < kFewestRows && is_spoiled(s, query, head)) continue;
          const auto bits = load<uint16_t>(got.out.row(slot, head) + c * got.out.channel_stride);
          const auto* state =
              bits == 0xFFFF ? "still poison (unwritten, or read from it)" : "not finite";
          faults.add(index, query, head, fmt::format("channel {} is {}", c, state));
        } else if (got.lse && std::isnan(got.lse_at(slot, head))) {
          faults.add(index, query, head, "lse is NaN or unwritten");
        }
      }
    }
  }
  return faults.report(p_.query_tokens() * p_.heads, "rows are unwritten or not finite");
}

Finding Judge::operator()(const Results& results) const {
  Finding finding;
  Got got;
  const auto read = [&](std::string_view name, const Output& output, const Tensor& layout) {
    if (has_stray_writes(output, layout)) {
      finding.failure += fmt::format("\n  memory around {} was written", name);
    }
    return output.view(layout);
  };
  if (call_.out) got.out = Argument("out", read("out", results.out, *call_.out), {}).rows();
  if (call_.lse) got.lse = Argument("lse", read("lse", results.lse, *call_.lse), {}).view<3>();
  finding.failure += unwritten_rows(got);

  Faults faults;
  double total = 0;
  int counted = 0;
  for (const Row& row : rows_) {
    const double error = relative_error(row, got.out) / tolerance_of(row);
    const std::string fault = fault_in(row, got, error);
    if (!fault.empty()) faults.add(row.sequence, row.query, row.head, fault);
    if (counts_in_mean(row)) {
      total += error;
      ++counted;
    }
  }
  finding.failure += faults.report(std::ssize(rows_), "judged rows are wrong");
  if (counted >= kRowsForMean && int64_t{counted} * p_.dv >= kElementsForMean) {
    finding.error = total / counted;
  }
  if (finding.failure.empty() && finding.error > 1) {
    finding.failure = fmt::format("\n  the mean error of {} rows is {:.3g} times the tolerance",
                                  counted, finding.error);
  }
  return finding;
}

}  // namespace foveal::verify
