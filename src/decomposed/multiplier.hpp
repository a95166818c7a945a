// Runs GEMMs on the library's best candidate, which it measures when it first meets a shape.
#pragma once

#include <span>

#include "decomposed/platform.hpp"

namespace foveal::decomposed {

class Multiplier {
 public:
  /// The start of the workspace. The library gets the rest.
  static constexpr size_t kOwnBytes = Runs::kMostCtas * sizeof(Digest::Sums);
  /// No candidate of a shape is started after this many seconds.
  static constexpr double kTimeLimit = 2;

  Multiplier(const Platform& platform, const Queue& queue, const Context& context,
             std::byte* workspace);

  void launch(const Job& job) const { platform_.launch(job, queue_.device, context_); }
  /// Leaves the sum of the products in the output that they share.
  void multiply(std::span<const Gemm> parts) const;

 private:
  using Candidates = std::span<const Algorithm>;

  [[nodiscard]] size_t best_of(Candidates, const Gemm&) const;
  [[nodiscard]] std::optional<uint64_t> tune(Candidates, const Gemm&, const std::string& key) const;
  [[nodiscard]] std::vector<Digest::Sums> digest_of(const Gemm&, const Algorithm&) const;
  [[nodiscard]] std::string key_of(const GemmShape& bucket) const;
  void run(const Gemm&, const Algorithm&) const;

  const Platform& platform_;
  Queue queue_;
  const Context& context_;
  std::byte* workspace_;
  bool is_tuning_on_;
};

}  // namespace foveal::decomposed
