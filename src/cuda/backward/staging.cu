// Copies of the arrays that the kernels cannot use in place.
#include <algorithm>
#include <vector>

#include "cuda/backward/passes.hpp"
#include "cuda/ops/row_kernel.cuh"
#include "cuda/runtime/alignment.hpp"
#include "cuda/tma/layout.hpp"

namespace foveal::cuda::backward {
namespace {

constexpr int kChannelMultiple = 8;

/// Channels that only `to` has become zeros.
struct Copy {
  Rows from;
  Rows to;
  int heads;
  int from_channels;
  int to_channels;
};

__global__ void __launch_bounds__(kRowThreads) copy_kernel(const __grid_constant__ Copy copy) {
  await_previous_kernel();
  for_each_row(copy.to, copy.heads, [&](Slot slot, int head) {
    const std::byte* from = copy.from.row(slot, head);
    std::byte* to = copy.to.row(slot, head);
    for_each_channel(copy.to_channels, [&](int c) {
      const bool exists = c < copy.from_channels;
      store_number(to + c * copy.to.channel_stride, copy.to.dtype,
                   exists ? load_number(from + c * copy.from.channel_stride, copy.from.dtype) : 0);
    });
  });
}

bool is_usable(const Rows& rows, DType dtype, int channels) {
  const auto [least, most] = std::minmax({rows.outer_stride, rows.token_stride, rows.head_stride});
  return rows.dtype == dtype && channels % kChannelMultiple == 0 && has_whole_pieces(rows) &&
         least >= 0 && most < kTmaStrideLimit;
}

class Staging final : public Passes {
 public:
  Staging(const BackwardProblem& p, Arena& arena) : inner_(p) {
    const bool agree = p.k.dtype == p.q.dtype && p.v.dtype == p.q.dtype;
    const DType dtype = agree ? p.q.dtype : DType::f32;
    const auto stage = [&](Rows& rows, int heads, int channels, bool is_written) {
      if (is_usable(rows, dtype, channels)) return;
      const Rows given = rows;
      const int padded = round_up(channels, kChannelMultiple);
      rows.dtype = dtype;
      rows.channel_stride = stride_bytes(dtype);
      rows.head_stride = padded * rows.channel_stride;
      rows.token_stride = heads * rows.head_stride;
      rows.outer_stride = rows.token_count * rows.token_stride;
      rows.data = arena.take(rows.outer_count * rows.outer_stride);
      is_written ? after_.push_back({rows, given, heads, padded, channels})
                 : before_.push_back({given, rows, heads, channels, padded});
    };
    stage(inner_.q, p.heads, p.d, false);
    stage(inner_.k, p.kv_heads, p.d, false);
    stage(inner_.v, p.kv_heads, p.dv, false);
    stage(inner_.out, p.heads, p.dv, false);
    stage(inner_.d_out, p.heads, p.dv, false);
    stage(inner_.d_q, p.heads, p.d, true);
    stage(inner_.d_k, p.kv_heads, p.d, true);
    stage(inner_.d_v, p.kv_heads, p.dv, true);
    inner_.d = round_up(p.d, kChannelMultiple);
    inner_.dv = round_up(p.dv, kChannelMultiple);
  }

  [[nodiscard]] bool is_needed() const { return !before_.empty() || !after_.empty(); }
  [[nodiscard]] const Problem& inner() const override { return inner_; }
  /// Every route needs the same copies.
  [[nodiscard]] double seconds(double inner_seconds) const override { return inner_seconds; }
  void queue_before(const Context& context) const override { queue(before_, context); }
  void queue_after(const Context& context) const override { queue(after_, context); }

 private:
  void queue(const std::vector<Copy>& copies, const Context& context) const {
    const Device device = inner_.device;
    const DeviceScope scope(device);
    for (const Copy& copy : copies) {
      launch(copy_kernel, copy, grid_for_rows(row_count(copy.to, copy.heads), device), device,
             context);
    }
  }

  BackwardProblem inner_;
  std::vector<Copy> before_;
  std::vector<Copy> after_;
};

}  // namespace

std::unique_ptr<Passes> staging_passes(const Problem& p, Arena& arena) {
  auto passes = std::make_unique<Staging>(as_backward(p), arena);
  return passes->is_needed() ? std::move(passes) : nullptr;
}

}  // namespace foveal::cuda::backward
