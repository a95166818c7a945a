// Holds the output of any implementation against float64, by the rules that Foveal's own routes
// have to meet. `foveal run --check` and `foveal bench` use it.
#pragma once

#include <memory>
#include <vector>

#include "foveal/attention.hpp"

namespace foveal {

namespace verify {
class Judge;
}

struct Accuracy {
  /// How many rows were compared. A row is one head of one query.
  std::int64_t rows = 0;
  /// Of the rows' relative L2 errors. A row that is finite on one side only has an infinite one.
  double mean_error = 0;
  double worst_error = 0;
  /// The mean error that the call's dtypes, output format and size of scores allow.
  double bound = 0;
  /// How much of its bound the mean uses, or the worst row of its own wider one. Up to 1 passes.
  double share = 0;
};

/// Computes the reference once, for any number of outputs.
class FOVEAL_API AccuracyCheck {
 public:
  /// Takes about `rows` rows of a call on host arrays, evenly spread and with the first and the
  /// last. It reads the arrays only here.
  AccuracyCheck(const Call& call, std::int64_t rows, const Context& context = {});

  /// `out` is on the host, in f32, f16 or bf16 whatever the call's dtype. Dequantize any other.
  [[nodiscard]] Accuracy operator()(const Tensor& out) const;

 private:
  std::shared_ptr<const verify::Judge> judge_;
};

struct SequenceShape {
  int queries = 0;
  int keys = 0;
  /// The position of query 0.
  std::int64_t q_start = 0;
};

/// The sequences of a call on host arrays, be it dense, packed or paged.
FOVEAL_API std::vector<SequenceShape> sequence_shapes(const Call& call);

}  // namespace foveal
