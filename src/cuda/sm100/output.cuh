// A warp's 16 rows of a slab's output, which stay in tensor memory until their tile ends.
#pragma once

#include "cuda/epilogue/epilogue.cuh"
#include "cuda/epilogue/output_runs.cuh"
#include "cuda/sm100/storage.cuh"

namespace foveal::cuda::sm100 {

template <class C>
class Output {
 public:
  /// `lanes` is the address of the warp's first lane.
  FOVEAL_DEVICE Output(const Arguments& args, uint32_t lanes, int slab)
      : p_(args.problem), schedule_(args.schedule), lanes_(lanes), slab_(slab) {}

  /// A round trip through the registers. The caller awaits the stores.
  FOVEAL_DEVICE void scale_rows(const float (&factors)[2]) const {
#pragma unroll 1
    for (int channel = 0; channel < p_.dv; channel += kPanelChannels) {
      Fragment<kPanelChannels> part;
      read(part, channel);
      part.scale_rows(factors);
      start_store(part, address(channel));
    }
  }

  /// Ends the tile, a run of channels at a time.
  FOVEAL_DEVICE void finish(const Tile& tile, int first_row, const RowStats (&totals)[2]) const {
    const int runs = ceil_div(p_.dv, kRunChannels);
#pragma unroll 1
    for (int index = 0; index < runs; ++index) {
      const int channel = index * kRunChannels;
      Run run;
      run.clear();
      read(run.part<kPanelChannels>(0), channel);
      if (channel + kPanelChannels < p_.dv)
        read(run.part<kPanelChannels>(1), channel + kPanelChannels);
      end_tile(run, totals, p_, schedule_, tile, {first_row, index, runs},
               [&](const Row(&rows)[2], const float(&factors)[2]) {
                 run.scale_rows(factors);
                 write(run, 0, tile, rows[0], channel);
                 write(run, 1, tile, rows[1], channel);
               });
      __syncwarp();
    }
  }

 private:
  FOVEAL_DEVICE uint32_t address(int channel) const {
    return lanes_ + C::shape().output(slab_, channel);
  }

  FOVEAL_DEVICE void read(Fragment<kPanelChannels>& to, int channel) const {
    start_load(to, address(channel));
    await_loads(to);
  }

  /// A rotation is of the last panel, and a quantized output has whole runs.
  FOVEAL_DEVICE void write(Run& run, int row, const Tile& tile, Row of, int channel) const {
    const Target to{query_slot(p_, tile.sequence, of.query), of.head, of.exists};
    if (p_.out_rotation.pairs > 0 && channel + kRunChannels == p_.dv) {
      unrotate_row(run.part<kPanelChannels>(1), row, p_.out_rotation, to.slot);
    }
    if (p_.out.dtype == DType::fp8) {
      store_fp8(run, row, p_.out, to, channel);
    } else if (p_.out.dtype == DType::nvfp4) {
      store_nvfp4(run, row, p_.out, to, channel, p_.out.divisor());
    } else {
      store_row<typename C::T>(run, row, 1, p_.out.row(to.slot, to.head) + channel * 2,
                               to.exists ? p_.dv - channel : 0);
    }
  }

  const Problem& p_;
  const Schedule& schedule_;
  const uint32_t lanes_;
  const int slab_;
};

}  // namespace foveal::cuda::sm100
