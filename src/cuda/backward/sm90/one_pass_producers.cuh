// The one-pass kernel's first warpgroup: a warp that finds the steps, one that loads their
// operands, and two that take turns at adding dQ to its sum in L2.
#pragma once

#include "cuda/backward/sm90/one_pass_storage.cuh"

namespace foveal::cuda::backward::sm90 {

/// Finding a tile and loading its first operands takes about this many steps.
inline constexpr int kStepsAhead = 4;

template <class C>
FOVEAL_DEVICE void draw_tiles(const Job& job, WorkQueue& queue) {
  WorkCursor at;
  for (const bool has_work = job.flags->has_bad_layout == 0; has_work;) {
    // Other blocks may wait for a ticket's tile, so it is drawn only just in time.
    queue.await_fewer(at, kStepsAhead);
    const int ticket = uniform(lane_index() == 0 ? atomicAdd(job.deal.next_ticket, 1) : 0);
    if (ticket >= job.deal.tickets()) break;
    queue.publish_tile<Axis::keys, C::kQueries, C::kKeys>(at, job, ticket);
  }
  for (int n = 0; n < kSumStages; ++n) queue.publish_end(at);
}

template <class C>
FOVEAL_DEVICE void load_operands(const TmaJob& args, OnePassStorage<C>& shared) {
  const Problem& p = args.job.problem;
  WorkCursor at;
  Cursor<C::kKeyStages> key_at;
  Cursor<C::kQueryStages> query_at;
  Cursor<C::kScoreStages> score_at;
  bool starts_tile = true;
  while (const Work* work = shared.queue.await(at)) {
    const BoxCoord keys = key_coord(p, *work, work->tile.head);
    if (C::kKeyStages == 1 && starts_tile && lane_index() < 2) {
      const BoxCoord own{keys.outer, keys.token + lane_index() * kSlabRows, keys.head};
      prefetch_rows<C::kChannels>(args.k, own);
      prefetch_rows<C::kChannels>(args.v, own);
    }

    shared.query_ring.await_empty(query_at);
    if (elected()) {
      Barrier& landed = shared.query_ring.full[query_at.stage];
      auto& stage = shared.query_stages[query_at.stage];
      auto& terms = shared.terms[query_at.stage];
      landed.arrive_expecting(sizeof(stage) + sizeof(terms));
      copy_tile(stage.queries, args.q, query_coord(p, *work), landed);
      copy_tile(stage.d_outs, args.d_out, query_coord(p, *work), landed);
      copy_in(terms.log2_sums, args.job.log2_sums + work->step.row, landed);
      copy_in(terms.deltas, args.job.deltas + work->step.row, landed);
    }
    query_at.advance();

    if constexpr (C::kScores == Scores::biased) {
      shared.bias_ring.await_empty(score_at);
      if (elected()) {
        Barrier& landed = shared.bias_ring.full[score_at.stage];
        const Step& step = work->step;
        landed.arrive_expecting(sizeof(shared.d_scores[0]));
        copy_slabs(shared.d_scores[score_at.stage], args.bias,
                   {work->tile.sequence.index, step.first_query, step.head, step.first_key},
                   landed);
      }
      score_at.advance();
    }

    if (starts_tile) {
      shared.key_ring.await_empty(key_at);
      if (elected()) {
        Barrier& landed = shared.key_ring.full[key_at.stage];
        auto& stage = shared.key_stages[key_at.stage];
        landed.arrive_expecting(sizeof(stage));
        copy_slabs(stage.keys, args.k, keys, landed);
        copy_slabs(stage.values, args.v, keys, landed);
      }
      key_at.advance();
    }
    starts_tile = uniform(work->step.ends_tile);
    shared.queue.release(at);
  }
}

/// Orders this thread's copies to and from global memory with its other accesses there.
FOVEAL_DEVICE void fence_global_copies() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

/// Returns once the floats have arrived.
template <class Array>
FOVEAL_DEVICE void copy_out(float* to, const Array& from, bool adds) {
  if (adds) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
        "r"(shared_address(&from)), "n"(sizeof(Array))
        : "memory");
  } else {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to),
                 "r"(shared_address(&from)), "n"(sizeof(Array))
                 : "memory");
  }
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
}

/// Saves L2 writing back what nobody will read.
template <int Bytes>
FOVEAL_DEVICE void discard(const float* first) {
  constexpr int kLine = 128;
  for (int byte = lane_index() * kLine; byte < Bytes; byte += kWarpSize * kLine) {
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(first + byte / 4) : "memory");
  }
}

/// The first turn at a block of dQ stores it, and later ones add to it. The last brings the sum
/// back instead, for the consumers to finish: so no pass clears the sums, and none converts them.
template <class C>
FOVEAL_DEVICE void pass_on_query_sums(const Job& job, OnePassStorage<C>& shared, int stage) {
  auto& buffer = shared.query_sums[stage];
  Barrier& ready = shared.sum_ring.full[stage];
  WorkCursor at{stage};
  for (uint32_t parity = 0; const Work* work = shared.queue.await(at); parity ^= 1) {
    const int turn = uniform(work->step.turn);
    const bool is_last = uniform(work->step.is_last_turn);
    float* sums = job.query_sums + int64_t{work->step.row} * C::kSumChannels;
    int* turns = job.deal.query_turns + work->step.row / kSpanQueries;
    shared.queue.release(at);
    at.advance();

    const bool brings_sums = is_last && turn > 0;
    if (elected()) {
      if (!brings_sums) ready.arrive();
      await_turn(turns, turn);
      fence_global_copies();
      if (brings_sums) {
        ready.arrive_expecting(sizeof(buffer));
        copy_in(buffer, sums, ready);
      }
      shared.sum_ring.empty[stage].wait(parity);
      if (!is_last) {
        // For the consumers' writes. Here it does not hold them up.
        fence_async_proxy();
        copy_out(sums, buffer, turn > 0);
        fence_global_copies();
        end_turn(turns, turn);
      }
    }
    __syncwarp();
    if (brings_sums) discard<sizeof(buffer)>(sums);
  }
}

}  // namespace foveal::cuda::backward::sm90
