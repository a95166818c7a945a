#include "cpu/unfused_scores.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/argument.hpp"
#include "core/masked.hpp"
#include "core/read_biased.hpp"
#include "core/validate.hpp"
#include "cpu/thread_pool.hpp"

namespace foveal::cpu {
namespace {

constexpr double kSecondsPerProduct = 0.5e-9;

void normalize(std::span<float> scores, float sink) {
  const float top = std::accumulate(scores.begin(), scores.end(), sink,
                                    [](float a, float b) { return std::max(a, b); });
  if (top == -kInfinity) return std::fill(scores.begin(), scores.end(), 0.0F);
  double total = std::exp(sink - top);
  for (float& x : scores) total += x = std::exp(x - top);
  for (float& x : scores) x = static_cast<float>(x / total);
}

/// One thread's memory.
struct Room {
  std::vector<float> keys;
  std::vector<float> query;
  std::vector<float> scores;
};

void write_head(const Problem& p, const Sequence& s, int head, ScoreOutput what, const View<4>& out,
                Room& room) {
  const auto key_row = [&](size_t key) { return std::span(room.keys).subspan(key * p.d, p.d); };
  for (int key = 0; key < s.keys; ++key) {
    read_biased<float>(p.k, p.qkv_bias.k, key_slot(p, s, key), head / p.group(), key_row(key));
  }
  for (int query = 0; query < s.queries; ++query) {
    read_biased<float>(p.q, p.qkv_bias.q, query_slot(p, s, query), head, room.query);
    std::ranges::fill(room.scores, what.is_normalized ? -kInfinity : what.hidden);
    const KeyRange visible = visible_keys(p, s, query);
    for (int key = visible.lo; key < visible.hi; ++key) {
      if (p.mask && !p.mask.flag(s.index, head, query, key)) continue;
      float score = p.scale * std::transform_reduce(room.query.begin(), room.query.end(),
                                                    key_row(key).begin(), 0.0F);
      if (p.softcap != 0) score = p.softcap * std::tanh(score / p.softcap);
      room.scores[key] = p.bias ? biased(score, p.bias.number(s.index, head, query, key)) : score;
    }
    if (what.is_normalized) normalize(room.scores, p.sinks ? p.sinks.number(head) : -kInfinity);
    for (int key = 0; key < std::ssize(room.scores); ++key) {
      store_number(out.at(s.index, head, query, key), out.dtype, room.scores[key]);
    }
  }
}

}  // namespace

void write_scores(const Call& call, ScoreOutput what, const Tensor& out, const Context& context) {
  const Problem p = validate(call);
  const View<4> view = Argument("qk", out, p.device).view<4>();
  ThreadPool& pool = pool_of(context);
  const double seconds = kSecondsPerProduct * static_cast<double>(out.elements()) * p.d;
  const int workers = threads_worth(seconds, pool.size());
  // A worker may not throw, so its memory comes first.
  std::vector rooms(workers, Room{std::vector<float>(static_cast<size_t>(p.max_keys) * p.d),
                                  std::vector<float>(p.d), std::vector<float>(out.shape[3])});
  parallel_for(pool, workers, int64_t{p.batch} * p.heads, 1, [&](int worker, int64_t task) {
    write_head(p, sequence_of(p, static_cast<int>(task / p.heads)),
               static_cast<int>(task % p.heads), what, view, rooms[worker]);
  });
}

}  // namespace foveal::cpu
