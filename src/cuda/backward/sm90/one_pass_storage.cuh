// The shapes and the shared memory of the one-pass kernel.
#pragma once

#include "cuda/backward/results.cuh"
#include "cuda/backward/sm90/queue.cuh"

namespace foveal::cuda::backward::sm90 {

template <class Element, int Channels, Scores Kind>
struct OnePass {
  using T = Element;
  static constexpr Scores kScores = Kind;
  static constexpr int kChannels = Channels;
  static constexpr int kKeys = 2 * kSlabRows;
  /// S, dP, dK and dV together fill 192 registers.
  static constexpr int kQueries = Channels > 64 ? 64 : 128;
  /// Each warpgroup computes 64 queries of dQ, or all of them and 64 channels.
  static constexpr bool kSplitsQueries = kQueries > kSlabRows;
  static constexpr int kShare = kSplitsQueries ? Channels : kPanelChannels;
  /// Of a row of `Job::query_sums`.
  static constexpr int kSumChannels = kSplitsQueries ? kShare : 2 * kShare;

  /// A bias arrives where dS will be, and so needs a second buffer there.
  static constexpr int kScoreStages = Kind == Scores::biased ? 2 : 1;
  static constexpr int kKeyStages = Channels <= 64 && Kind != Scores::biased ? 2 : 1;
  static constexpr int kQueryStages = 2;
  /// 24 leave the consumers the 240 that they need here, but make the walking warp spill.
  static constexpr int kProducerRegisters = Channels == 128 || Kind == Scores::general ? 24 : 40;
};

/// One for each of the two warps that store dQ.
inline constexpr int kSumStages = 2;

template <class C>
struct OnePassStorage {
  struct KeyStage {
    SharedTile<kSlabRows, C::kChannels> keys[2];
    SharedTile<kSlabRows, C::kChannels> values[2];
  };
  struct QueryStage {
    SharedTile<C::kQueries, C::kChannels> queries;
    SharedTile<C::kQueries, C::kChannels> d_outs;
  };
  struct Terms {
    float log2_sums[C::kQueries];
    float deltas[C::kQueries];
  };
  using QuerySums = Spill<C::kShare>[kConsumerWarps];

  KeyStage key_stages[C::kKeyStages];
  QueryStage query_stages[C::kQueryStages];
  /// Queries by keys.
  SharedTile<kSlabRows, C::kKeys> d_scores[C::kScoreStages][C::kQueries / kSlabRows];
  QuerySums query_sums[kSumStages];
  Terms terms[C::kQueryStages];

  WorkQueue queue;

  Ring<C::kKeyStages> key_ring;
  Ring<C::kQueryStages> query_ring;
  Ring<C::kScoreStages> bias_ring;
  /// Full once the consumers may have the buffer, and empty once they are done with it.
  Ring<kSumStages> sum_ring;

  FOVEAL_DEVICE void init() {
    // Beside the consumers, the loader and one of the storing warps read each step.
    queue.ring.init(kConsumerWarps + 2);
    key_ring.init(kConsumerWarps);
    query_ring.init(kConsumerWarps);
    bias_ring.init(kConsumerWarps);
    sum_ring.init(kConsumerWarps);
    fence_async_proxy();
  }
};

}  // namespace foveal::cuda::backward::sm90
