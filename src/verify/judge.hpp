// Holds results against the float64 reference, row by row.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "foveal/accuracy.hpp"
#include "reference/reference.hpp"
#include "verify/placement.hpp"

namespace foveal::verify {

/// The contract's bound on the mean relative L2 error of a row.
double tolerance(DType dtype);

struct Finding {
  /// Empty if the results are right.
  std::string failure;
  /// The mean error of a row as a share of the contract's bound. Zero if rows are too few to tell.
  double error = 0;
};

/// Computes the reference once, for any number of results.
class Judge {
 public:
  static constexpr int64_t kDefaultEffort = int64_t{1} << 22;

  /// Where all rows would take the reference more than `effort` multiplications it samples them.
  /// The others are still checked for being written and finite.
  explicit Judge(const Call& host, int64_t effort = kDefaultEffort);

  [[nodiscard]] Finding operator()(const Results& results) const;

  struct RowCount {
    int64_t rows;
  };
  /// For `AccuracyCheck`, which says what these do. They are in accuracy.cpp.
  Judge(const Call& host, RowCount count, const Context& context);
  [[nodiscard]] Accuracy measure(const Tensor& out) const;

 private:
  struct Row {
    int sequence = 0;
    int query = 0;
    int head = 0;
    Slot slot;
    ExactRow exact;
  };
  struct Got;

  void sample_rows(int64_t effort);
  void add_padding_rows();
  [[nodiscard]] static bool counts_in_mean(const Row& row);
  [[nodiscard]] double tolerance_of(const Row& row) const;
  [[nodiscard]] double row_allowance() const;
  [[nodiscard]] double relative_error(const Row& row, const Rows& out) const;
  [[nodiscard]] std::string fault_in(const Row& row, const Got& got, double error) const;
  [[nodiscard]] std::string unwritten_rows(const Got& got) const;
  [[nodiscard]] bool is_spoiled(const Sequence& s, int query, int head) const;

  Call call_;
  Problem p_;
  /// Larger scores come from a swamping bias, which the reference rounds as the kernels do.
  double largest_score_ = kSwampingBias / 2;
  std::vector<Row> rows_;
  /// By sequence, query and head: whether the reference is not finite, where that is known.
  mutable std::map<std::array<int, 3>, bool> spoiled_;
};

/// Whether anything but the elements of `layout` was written.
bool has_stray_writes(Output output, const Tensor& layout);

}  // namespace foveal::verify
