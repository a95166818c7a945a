// The inverse rotary embedding and the quantized formats, straight from the registers.
#pragma once

#include "cuda/encoders.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/sm90/async.cuh"

namespace foveal::cuda::sm90::wide {

/// The output is written in runs of 128 channels of one row, which is row 0 of a `Run`.
inline constexpr int kRunChannels = kFp8OutputChannels;
using Run = Fragment<kRunChannels>;

/// Where a run goes.
struct Target {
  Slot slot;
  int head;
  int channel;
  bool exists;
};

/// The angles are needed only when the tile ends, and would then come all the way from memory.
FOVEAL_DEVICE void prefetch_angles(const Problem& p, const Tile& tile, const Row& row) {
  const Slot slot = query_slot(p, tile.sequence, row.query);
  const int pair = p.out_rotation.pairs * (lane_index() % 4) / 4;
  prefetch_to_l2(p.out_rotation.cos.at(slot.outer, slot.token, pair));
  prefetch_to_l2(p.out_rotation.sin.at(slot.outer, slot.token, pair));
}

FOVEAL_DEVICE void unrotate_run(Run& run, const Problem& p, Target to) {
  constexpr int kPart = 64;
  const Angles angles(p, to.slot, to.channel + first_column());
  FOVEAL_UNROLL
  for (int first = 0; first < kRunChannels; first += kPart) {
    if (to.channel + first + kPart <= p.dv - 2 * p.out_rotation.pairs) continue;
    FOVEAL_UNROLL
    for (int n = first / 4; n < (first + kPart) / 4; n += 2) {
      angles.unrotate(column_step(n) / 2, run(0, n), run(0, n + 1));
    }
  }
}

template <class Block>
FOVEAL_DEVICE Block fit_block(const Run& run, int index, float global_scale) {
  float largest = 0;
  FOVEAL_UNROLL
  for (int n = 0; n < Block::kChannels / 4; ++n) {
    largest = Block::larger(largest, run(0, index * Block::kChannels / 4 + n));
  }
  return Block(largest_across<Block, 4>(largest), global_scale);
}

/// The codes of a lane's elements `n` to `n + 3`.
template <class Block>
FOVEAL_DEVICE uint32_t encode_four(const Block& block, const Run& run, int n) {
  return block.encode(run(0, n), run(0, n + 1)) | block.encode(run(0, n + 2), run(0, n + 3))
                                                      << 2 * Block::kBits;
}

/// A lane's two words from each of its quad's lanes, as halves in turn.
FOVEAL_DEVICE uint4 interleave_halves(const uint32_t (&words)[4]) {
  return {__byte_perm(words[0], words[1], 0x5410), __byte_perm(words[2], words[3], 0x5410),
          __byte_perm(words[0], words[1], 0x7632), __byte_perm(words[2], words[3], 0x7632)};
}

/// The same as bytes in turn.
FOVEAL_DEVICE uint4 interleave_bytes(const uint32_t (&words)[4]) {
  const uint32_t halves[4] = {
      __byte_perm(words[0], words[1], 0x5140), __byte_perm(words[2], words[3], 0x5140),
      __byte_perm(words[0], words[1], 0x7362), __byte_perm(words[2], words[3], 0x7362)};
  const uint4 mixed = interleave_halves(halves);
  return {mixed.x, mixed.z, mixed.y, mixed.w};
}

/// Writes 16 bytes a lane at a time.
FOVEAL_DEVICE void store_fp8(const Run& run, const Rows& out, Target to) {
  const auto block = fit_block<Fp8Block>(run, 0, 1);
  std::byte* row = out.row(to.slot, to.head) + to.channel + first_column() * 8;
  FOVEAL_UNROLL
  for (int first = 0; first < kRunChannels; first += 64) {
    uint32_t words[4];
    FOVEAL_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = encode_four(block, run, first / 4 + i * 4);
    quad_transpose(words);
    if (to.exists) store(row + first, interleave_halves(words));
  }
  if (!to.exists || first_column() != 0) return;
  store(out.scales.at(to.slot.outer, to.slot.token, to.head, to.channel / kRunChannels),
        block.scale);
}

/// Each lane of a quad ends up with two blocks.
FOVEAL_DEVICE void store_nvfp4(const Run& run, const Rows& out, Target to, float global_scale) {
  uint32_t words[4] = {};
  uint8_t scales[2] = {};
  FOVEAL_UNROLL
  for (int i = 0; i < kRunChannels / kNvfp4Channels; ++i) {
    const auto block = fit_block<Nvfp4Block>(run, i, global_scale);
    words[i / 2] |= encode_four(block, run, i * 4) << i % 2 * 16;
    if (i / 2 == lane_index() % 4) scales[i % 2] = block.scale;
  }
  quad_transpose(words);
  if (!to.exists) return;
  const int channel = to.channel + first_column() * kNvfp4Channels;
  store(out.row(to.slot, to.head) + channel / 2, interleave_bytes(words));
  std::byte* at = out.scale_at(to.slot, to.head, channel / kNvfp4Channels);
  store(at, scales[0]);
  store(at + (out.swizzled_columns == 0 ? out.scales.strides[3] : 1), scales[1]);
}

/// Moves the next run to the front: the other row's, and then both of the next channels.
template <int Channels>
FOVEAL_DEVICE void advance_runs(Fragment<Channels>& output) {
  FOVEAL_UNROLL
  for (int n = 0; n < Fragment<Channels>::kPerRow; ++n) {
    output(0, n) = output(1, n);
    if (n + Run::kPerRow < Fragment<Channels>::kPerRow) output(1, n) = output(0, n + Run::kPerRow);
  }
}

/// Ends a lane's two rows. A quantized output has whole runs.
/// This runs once a tile, from a cold instruction cache, so a short loop beats unrolled code.
template <class T, int Channels>
FOVEAL_DEVICE void store_transformed(Fragment<Channels>& output, const Problem& p, const Tile& tile,
                                     const Row (&rows)[2], const float (&factors)[2],
                                     int first_channel) {
  Run& run = output.template part<kRunChannels>(0);
  const float global_scale = p.out.divisor();
  const int end = min(first_channel + Channels, p.dv);
#pragma unroll 1
  for (int step = 0; first_channel + step / 2 * kRunChannels < end; ++step, advance_runs(output)) {
    const Row row = step % 2 == 0 ? rows[0] : rows[1];
    const Target to{query_slot(p, tile.sequence, row.query), row.head,
                    first_channel + step / 2 * kRunChannels, row.exists};
    FOVEAL_UNROLL
    for (int n = 0; n < Run::kPerRow; ++n) run(0, n) *= step % 2 == 0 ? factors[0] : factors[1];
    if (to.channel + kRunChannels > p.dv - 2 * p.out_rotation.pairs && p.out_rotation.pairs > 0)
      unrotate_run(run, p, to);
    if (p.out.dtype == DType::fp8) {
      store_fp8(run, p.out, to);
    } else if (p.out.dtype == DType::nvfp4) {
      store_nvfp4(run, p.out, to, global_scale);
    } else {
      store_row<T>(run, 0, 1, p.out.row(to.slot, to.head) + to.channel * sizeof(T),
                   to.exists ? p.dv - to.channel : 0);
    }
  }
}

}  // namespace foveal::cuda::sm90::wide
