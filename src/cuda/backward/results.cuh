// How a warp's 16 rows of a gradient leave its registers: into a sum that thread blocks add to in
// turn, and from the last of them to the caller's array.
#pragma once

#include "cuda/backward/walk.cuh"
#include "cuda/ptx/fragment.cuh"

namespace foveal::cuda::backward {

FOVEAL_DEVICE int acquire(const int* from) {
  int value;
  asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
  return value;
}

FOVEAL_DEVICE void await_turn(const int* turns, int turn) {
  while (turn > 0 && acquire(turns) < turn) {
  }
}

/// It publishes the writes of the threads that have met this one at a barrier, too.
FOVEAL_DEVICE void end_turn(int* turns, int turn) {
  asm volatile("st.release.gpu.s32 [%0], %1;" ::"l"(turns), "r"(turn + 1) : "memory");
}

/// A warp's fragment in memory, in the order of its registers.
template <int Channels>
struct Spill {
  float4 quads[Channels / 8][kWarpSize];

  FOVEAL_DEVICE void write(const Fragment<Channels>& from) {
    const int lane = lane_register();
    FOVEAL_UNROLL
    for (int i = 0; i < Channels / 8; ++i) {
      const float* x = &from.values[4 * i];
      quads[i][lane] = {x[0], x[1], x[2], x[3]};
    }
  }
  /// Calls `visit(element of to, element here)`.
  template <class Visit>
  FOVEAL_DEVICE void read(Fragment<Channels>& to, Visit visit) const {
    const int lane = lane_register();
    FOVEAL_UNROLL
    for (int i = 0; i < Channels / 8; ++i) {
      const float4 quad = quads[i][lane];
      float* x = &to.values[4 * i];
      visit(x[0], quad.x), visit(x[1], quad.y), visit(x[2], quad.z), visit(x[3], quad.w);
    }
  }
  FOVEAL_DEVICE void add_to(Fragment<Channels>& to) const {
    read(to, [](float& x, float earlier) { x += earlier; });
  }
};

/// Where a warp's rows go. Rows from `rows` on and channels from `channels` on do not exist.
struct Target {
  std::byte* first;
  int64_t row_stride;
  int rows;
  int channels;
  float factor;
};

/// The first token and channel are the warp's.
template <class T>
FOVEAL_DEVICE Target query_target(const BackwardProblem& p, const Sequence& s, int head, int query,
                                  int channel) {
  return {p.d_q.row(query_slot(p, s, query), head) + channel * sizeof(T), p.d_q.token_stride,
          s.queries - query, p.d - channel, p.scale};
}

enum class OfKeys { k, v };

template <class T>
FOVEAL_DEVICE Target key_target(const BackwardProblem& p, const Sequence& s, OfKeys which, int head,
                                int key, int channel) {
  const bool is_k = which == OfKeys::k;
  const Rows& rows = is_k ? p.d_k : p.d_v;
  return {rows.row(unpaged_slot(p, s, key), head) + channel * sizeof(T), rows.token_stride,
          s.keys - key, (is_k ? p.d : p.dv) - channel, is_k ? p.scale : 1};
}

/// A result that is not finite calls for the careful run.
template <class T, int Channels>
FOVEAL_DEVICE void write_gradient(const Job& job, const Fragment<Channels>& sums,
                                  const Target& to) {
  const int lane = lane_register();
  FOVEAL_UNROLL
  for (int row = 0; row < 2; ++row) {
    const bool exists = lane / 4 + row * 8 < to.rows;
    std::byte* first = to.first + (lane / 4 + row * 8) * to.row_stride;
    float zero_if_finite = 0;
    const auto pair_at = [&](int channel) {
      const float2 pair{sums(row, channel / 4) * to.factor, sums(row, channel / 4 + 1) * to.factor};
      zero_if_finite = fmaf(pair.x + pair.y, 0, zero_if_finite);
      return pair;
    };
    FOVEAL_UNROLL
    for (int channel = 0; channel < Channels; channel += sizeof(T) == 4 ? 8 : 32) {
      if constexpr (sizeof(T) == 4) {
        const float2 pair = pair_at(channel);
        if (exists && channel < to.channels) store(first + (channel + lane % 4 * 2) * 4, pair);
      } else {
        uint32_t words[4];
        FOVEAL_UNROLL
        for (int i = 0; i < 4; ++i) {
          const float2 pair = pair_at(channel + i * 8);
          words[i] = pack<T>(pair.x, pair.y);
        }
        quad_transpose(words);
        const int own = channel + lane % 4 * 8;
        if (exists && own < to.channels) {
          store(first + own * 2, uint4{words[0], words[1], words[2], words[3]});
        }
      }
    }
    if (exists && zero_if_finite != 0) job.flags->is_spoiled = 1;
  }
}

/// Writes dK or dV for 16 keys, `first_row` into a tile whose gradients have `Width` channels,
/// after adding what the tile's earlier parts found.
template <class T, int Width, int Channels>
FOVEAL_DEVICE void finish_keys(const Job& job, const Tile& tile, OfKeys which, int first_row,
                               Fragment<Channels>& sums) {
  const Deal& deal = job.deal;
  if (deal.parts > 1) {
    const int64_t index =
        (int64_t{tile.index} * deal.blocks.size + first_row) / 8 + static_cast<int>(which);
    auto& earlier = *reinterpret_cast<Spill<Channels>*>(deal.key_sums + index * 16 * Width);
    await_turn(deal.key_turns + index, tile.part);
    if (tile.part > 0) earlier.add_to(sums);
    if (tile.part < deal.parts - 1) {
      earlier.write(sums);
      __syncwarp();
      if (lane_register() == 0) end_turn(deal.key_turns + index, tile.part);
      return;
    }
  }
  write_gradient<T>(job, sums,
                    key_target<T>(job.problem, tile.sequence, which, tile.head,
                                  tile.first_token + first_row, tile.chunk * Width));
}

}  // namespace foveal::cuda::backward
