// Joins normalized results over disjoint keys.
#include <algorithm>

#include "core/buffer.hpp"
#include "cuda/backend.hpp"
#include "cuda/ops/operations.hpp"
#include "cuda/ops/row_kernel.cuh"

namespace foveal::cuda {
namespace {

/// What fits in a kernel's argument. More parts are first written to a table in device memory.
constexpr int kInlineParts = 16;
/// Channels whose loads a lane has in flight together.
constexpr int kBurst = 4;

struct Parts {
  MergePart listed[kInlineParts];
  MergePart* table = nullptr;
  int count = 0;
};

struct Arguments {
  Parts parts;
  MergePart merged;
  int heads;
  int dv;
};

__global__ void tabulate_kernel(const __grid_constant__ Parts parts) {
  await_previous_kernel();
  parts.table[threadIdx.x] = parts.listed[threadIdx.x];
}

FOVEAL_DEVICE void merge_row(const Arguments& args, const MergePart* parts, Slot slot, int head) {
  const int count = args.parts.count;
  // flash_attn gives a row without keys an lse of +inf.
  const auto lse_of = [&](int n) {
    const auto lse = load<float>(parts[n].lse.at(slot.outer, slot.token, head));
    return lse == kInfinity ? -kInfinity : lse;
  };
  float top = -kInfinity;
  for (int n = 0; n < count; ++n) top = fmaxf(top, lse_of(n));
  float total = 0;
  for (int n = 0; n < count; ++n) total += lse_of(n) == -kInfinity ? 0 : expf(lse_of(n) - top);
  if (lane_index() == 0) store(args.merged.lse.at(slot.outer, slot.token, head), top + logf(total));

  const Rows& out = args.merged.out;
  for (int first = lane_index(); first < args.dv; first += kBurst * kWarpSize) {
    const auto for_burst = [&](auto visit) {
      FOVEAL_UNROLL
      for (int i = 0; i < kBurst; ++i) {
        if (first + i * kWarpSize < args.dv) visit(i, first + i * kWarpSize);
      }
    };
    float sums[kBurst] = {};
    for (int n = 0; n < count; ++n) {
      // An empty part's output may hold anything.
      if (lse_of(n) == -kInfinity) continue;
      const float share = expf(lse_of(n) - top) / total;
      const Rows& part = parts[n].out;
      const std::byte* row = part.row(slot, head);
      for_burst([&](int i, int channel) {
        sums[i] += share * load_number(row + channel * part.channel_stride, part.dtype);
      });
    }
    for_burst([&](int i, int channel) {
      store_number(out.row(slot, head) + channel * out.channel_stride, out.dtype, sums[i]);
    });
  }
}

__global__ void __launch_bounds__(kRowThreads)
    merge_kernel(const __grid_constant__ Arguments args) {
  await_previous_kernel();
  const MergePart* parts = args.parts.table != nullptr ? args.parts.table : args.parts.listed;
  for_each_row(args.merged.out, args.heads,
               [&](Slot slot, int head) { merge_row(args, parts, slot, head); });
}

Parts listed_from(std::span<const MergePart> all, int first) {
  Parts parts{.count = std::min(static_cast<int>(all.size()) - first, kInlineParts)};
  std::copy_n(all.begin() + first, parts.count, parts.listed);
  return parts;
}

}  // namespace

void merge(const MergeProblem& p, const Context& context) {
  const DeviceScope scope(p.device);
  Arguments args{listed_from(p.parts, 0), p.merged, p.heads, p.dv};
  Buffer table;
  if (p.parts.size() > kInlineParts) {
    table = allocate(backend(), p.parts.size() * sizeof(MergePart), p.device, context);
    args.parts.table = reinterpret_cast<MergePart*>(table.get());
    args.parts.count = static_cast<int>(p.parts.size());
    // Through kernel arguments, because a captured graph keeps those and not the host's memory.
    for (int first = 0; first < args.parts.count; first += kInlineParts) {
      Parts some = listed_from(p.parts, first);
      some.table = args.parts.table + first;
      launch(tabulate_kernel, some, {.threads = some.count}, p.device, context);
    }
  }
  launch(merge_kernel, args, grid_for_rows(row_count(p.merged.out, p.heads), p.device), p.device,
         context);
}

}  // namespace foveal::cuda
