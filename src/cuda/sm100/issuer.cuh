// The warp that issues all products.
#pragma once

#include "cuda/sm100/storage.cuh"

namespace foveal::cuda::sm100 {

/// A step is one slab against one block. Each step's keys are multiplied before the values of the
/// step before it, also across tiles, so the tensor cores have work during the softmax.
template <class C>
class Issuer {
 public:
  FOVEAL_DEVICE Issuer(const Arguments& args, Storage<C>& shared, uint32_t tensor_memory)
      : args_(args),
        shared_(shared),
        base_(tensor_memory),
        key_at_(args.keys),
        value_at_(args.values) {}

  FOVEAL_DEVICE void run() {
    Step before{};
    bool has_begun = false;
    shared_.for_each_tile([&](const Tile& tile, int blocks) {
      const int slabs = C::kSlabs == 1 ? 1 : uniform(tile.slabs);
      for (int block = 0; block < blocks; ++block) {
#pragma unroll 1
        for (int slab = 0; slab < slabs; ++slab) {
          const Step step{slab, before.buffer.next(), block == 0, block == blocks - 1,
                          slab == slabs - 1};
          multiply_keys(step);  // S = Q K^T

          if (has_begun) multiply_values(before);  // O += P V
          before = step;
          has_begun = true;
        }
      }
    });
    if (has_begun) multiply_values(before);
  }

 private:
  struct Step {
    int slab = 0;
    /// The first step follows this one.
    Cursor<kScoreBuffers> buffer{kScoreBuffers - 1, 1};
    bool is_first_block = false;
    bool is_last_block = false;
    bool is_last_slab = false;
  };

  /// The buffer is free: the product that reads its probabilities is started, and products keep
  /// order.
  FOVEAL_DEVICE void multiply_keys(const Step& step) {
    constexpr uint32_t kInstruction =
        instruction_descriptor(C::kIsBFloat, C::kRows, C::kKeys, Summed::channels);
    const Stream& stream = args_.keys;
    const uint32_t scores = base_ + C::shape().scores(step.buffer.stage);
    uint32_t queries = shared_.panel_address(step.slab * stream.block_panels);
    if (step.is_first_block) await(shared_.queries_full[step.slab], queries_.next(step.slab));

    Place at = key_at_;
    for_each_slot(stream, at, [&](Place slot, int channel) {
      await_full(slot);
#pragma unroll 1
      for (int panel = slot.panel; panel < slot.panel + stream.slot_panels; ++panel) {
        FOVEAL_UNROLL
        for (int c = 0; c < kPanelChannels; c += kProductDepth) {
          start_product(scores, channel_slice(queries, c),
                        channel_slice(shared_.panel_address(panel), c), kInstruction,
                        c > 0 || channel > 0);
        }
        queries += C::kPanelBytes;
        channel += kPanelChannels;
      }
      if (step.is_last_slab && !args_.shares_values) commit(shared_.empty[slot.panel]);
    });
    if (step.is_last_slab) key_at_ = at;
    commit(shared_.scored[step.buffer.stage]);
    if (step.is_last_block) commit(shared_.queries_empty[step.slab]);
  }

  /// Once the probabilities are there the output is rescaled too, or the last tile's is taken away.
  FOVEAL_DEVICE void multiply_values(const Step& step) {
    const Stream& stream = args_.values;
    const uint32_t instruction = instruction_descriptor(
        C::kIsBFloat, C::kRows, stream.slot_panels * kPanelChannels, Summed::tokens);
    await(shared_.probs_ready[step.buffer.stage], step.buffer.parity);
    fence_after_sync();

    Place at = value_at_;
    for_each_slot(stream, at, [&](Place slot, int channel) {
      if (!args_.shares_values) await_full(slot);
      if (channel < args_.problem.dv) {
        const uint32_t output = base_ + C::shape().output(step.slab, channel);
        FOVEAL_UNROLL
        for (int key = 0; key < C::kKeys; key += kProductDepth) {
          start_product(output, base_ + C::shape().probs(step.buffer.stage, key, channel),
                        token_slice(shared_.panel_address(slot.panel), key, C::kPanelBytes),
                        instruction, key > 0 || !step.is_first_block);
        }
      }
      if (step.is_last_slab) commit(shared_.empty[slot.panel]);
    });
    if (step.is_last_slab) value_at_ = at;
    commit(shared_.summed[step.slab]);
  }

  FOVEAL_DEVICE void await_full(Place slot) const {
    await(shared_.full[slot.panel], slot.parity);
    // The gatherers do not wait for their copies, so they cannot fence them.
    if (C::kCanGather && args_.gathers) fence_async_proxy();
  }

  const Arguments& args_;
  Storage<C>& shared_;
  const uint32_t base_;
  Place key_at_;
  Place value_at_;
  Parities queries_;
};

}  // namespace foveal::cuda::sm100
