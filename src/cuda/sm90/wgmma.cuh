// A warpgroup's asynchronous products.
#pragma once

#include "cuda/sm90/wgmma_instructions.cuh"
#include "cuda/tma/shared_tile.cuh"

namespace foveal::cuda::sm90 {

/// Keeps the compiler from moving uses of an accumulator across the instructions around this.
template <int Columns>
FOVEAL_DEVICE void pin(Fragment<Columns>& fragment) {
  fragment.for_each([](int, int, float& x) { asm volatile("" : "+f"(x)::"memory"); });
}

template <int Columns>
FOVEAL_DEVICE void begin_product(Fragment<Columns>& sum) {
  pin(sum);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

FOVEAL_DEVICE void end_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits for all but the `Later` products that were started last.
template <int Later>
FOVEAL_DEVICE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Later) : "memory");
}

/// Waits for the product into `sum`, while the `Later` ones started after it may go on.
template <int Later, int Columns>
FOVEAL_DEVICE void await_product(Fragment<Columns>& sum) {
  await_products<Later>();
  pin(sum);
}

/// Starts `scores = queries * transpose(keys)`, or `+=` if it `Adds`.
template <class T, bool Adds = false, int Keys, int Channels>
FOVEAL_DEVICE void start_scores(Fragment<Keys>& scores,
                                const SharedTile<kSlabRows, Channels>& queries,
                                const SharedTile<Keys, Channels>& keys) {
  begin_product(scores);
  Wgmma<T, Keys>::template issue<false, Adds>(scores, queries.channel_slice(0),
                                              keys.channel_slice(0));
  FOVEAL_UNROLL
  for (int c = 16; c < Channels; c += 16) {
    Wgmma<T, Keys>::template issue<false, true>(scores, queries.channel_slice(c),
                                                keys.channel_slice(c));
  }
  end_product();
}

/// The same with the queries in registers.
template <class T, int Keys, int Channels>
FOVEAL_DEVICE void start_scores(Fragment<Keys>& scores, const Operand<T, Channels>& queries,
                                const SharedTile<Keys, Channels>& keys) {
  begin_product(scores);
  Wgmma<T, Keys>::template issue<false, false>(scores, queries.pairs, keys.channel_slice(0));
  FOVEAL_UNROLL
  for (int c = 16; c < Channels; c += 16) {
    Wgmma<T, Keys>::template issue<false, true>(scores, &queries.pairs[c / 4],
                                                keys.channel_slice(c));
  }
  end_product();
}

/// Starts `output += probabilities * values`, in instructions of `Width` channels. One
/// instruction's registers have to fit in those that the kernel is launched with.
template <int Width, class T, int Keys, int Channels>
FOVEAL_DEVICE void start_output(Fragment<Channels>& output, const Operand<T, Keys>& probs,
                                const SharedTile<Keys, Channels>& values) {
  begin_product(output);
  FOVEAL_UNROLL
  for (int key = 0; key < Keys; key += 16) {
    FOVEAL_UNROLL
    for (int n = 0; n < Channels / Width; ++n) {
      Wgmma<T, Width>::template issue<true, true>(
          output.template part<Width>(n), &probs.pairs[key / 4],
          values.token_slice(key, n * Width / kPanelChannels));
    }
  }
  end_product();
}

/// Starts `product = codes * transpose(values)` in fp8. A row of `values` is a channel's 128 keys,
/// and eight more rows follow them.
FOVEAL_DEVICE void start_fp8_product(Fragment<136>& product, const uint32_t (&codes)[16],
                                     const SharedTile<128, kPanelChannels>& values) {
  begin_product(product);
  Wgmma<E4m3, 136>::issue<false, false>(product, &codes[0], values.channel_slice(0));
  FOVEAL_UNROLL
  for (int step = 1; step < 4; ++step) {
    Wgmma<E4m3, 136>::issue<false, true>(product, &codes[step * 4],
                                         values.channel_slice(step * 16));
  }
  end_product();
}

}  // namespace foveal::cuda::sm90
