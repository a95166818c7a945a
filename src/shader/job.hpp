// Which attention kernel serves a problem, on what grid and with what arguments.
#pragma once

#include "shader/kernels/layout.h"
#include "shader/launch.hpp"

namespace foveal::shader {

/// The types that the matrix instructions get. `mixed` is f32 queries and f16 for all else.
enum class Precision { f16, bf16, f32, mixed };

class Job {
 public:
  /// `variant.tile` is the threads of a threadgroup. The problem must outlive the job.
  Job(const Problem& p, const Gpu& gpu, Variant variant);

  [[nodiscard]] Precision precision() const { return precision_; }
  [[nodiscard]] int tile_rows() const { return tile_rows_; }
  /// The threadgroups of one split, idle ones included.
  [[nodiscard]] int64_t groups() const { return tiles_ * p_->kv_heads * slices_; }
  /// The threadgroups that it takes to keep the GPU busy.
  [[nodiscard]] int busy_groups() const { return busy_groups_; }
  /// The most keys that a tile walks through.
  [[nodiscard]] int64_t span() const;
  /// The most multiply-adds of a tile.
  [[nodiscard]] int64_t tile_work() const { return work_over(span()); }
  /// Whether its counts fit the kernel's 32 bits.
  [[nodiscard]] bool is_countable() const;
  [[nodiscard]] size_t workspace_bytes() const;

  void launch(Launcher& launcher, std::byte* workspace) const;

 private:
  [[nodiscard]] int64_t rows() const { return p_->query_tokens() * p_->heads; }
  [[nodiscard]] int64_t work_over(int64_t keys) const;
  /// The keys, or entries of `indices`, that one pass takes over all of its splits.
  [[nodiscard]] int64_t pass_keys() const;
  [[nodiscard]] int passes() const;
  /// A row's partial results: one for each split, and one that is carried between passes.
  [[nodiscard]] int parts() const { return variant_.splits + (passes() > 1 ? 1 : 0); }
  [[nodiscard]] bool writes_partials() const;

  const Problem* p_;
  Variant variant_;
  int busy_groups_;
  Precision precision_;
  int width_;
  int tile_rows_;
  kernels::Layout layout_;
  int rows_per_query_;
  int slices_;
  int64_t tiles_;
};

}  // namespace foveal::shader
