#include "cpu/cost.hpp"

#include <algorithm>

#include "core/sequence.hpp"

namespace foveal::cpu {
namespace {

double seconds_for(const Problem& p, const Prices& prices, int64_t queries, int keys) {
  if (queries == 0) return 0;
  // Listed keys are fetched anew for each query.
  const int64_t visits = p.indices ? queries : 1;
  const int64_t rows = queries / visits * p.group();
  const int channels =
      round_up(p.d, prices.channel_multiple) + round_up(p.dv, prices.channel_multiple);
  const double per_key =
      channels * prices.fetch + static_cast<double>(rows) * prices.score +
      static_cast<double>(round_up<int64_t>(rows, prices.row_multiple)) * channels * prices.product;
  const double per_visit = prices.head + static_cast<double>(rows) * prices.row +
                           round_up<int64_t>(int64_t{keys_per_query(p, keys)} + p.extra.index_count,
                                             prices.key_multiple) *
                               per_key;
  const double extra_fetches = static_cast<double>(queries - visits) * p.extra.index_count;
  return (per_visit * static_cast<double>(visits) + extra_fetches * channels * prices.fetch) *
         p.kv_heads;
}

}  // namespace

int keys_per_query(const Problem& p, int keys) {
  if (p.indices) return p.index_count;
  return static_cast<int>(
      std::min<int64_t>(keys, p.before / 2 + p.after / 2 < keys ? p.before + p.after + 1 : keys));
}

double seconds_when_full(const Problem& p, const Prices& prices) {
  const int batch = std::max(p.batch, 1);
  const int keys = p.kv_offsets ? std::min(p.max_keys, p.k.token_count / batch) : p.max_keys;
  return batch * seconds_for(p, prices, ceil_div<int64_t>(p.query_tokens(), batch), keys);
}

double seconds_now(const Problem& p, const Prices& prices) {
  if (!p.is_ragged()) return seconds_when_full(p, prices);
  double seconds = 0;
  for (int index = 0; index < p.batch; ++index) {
    const Sequence s = sequence_of(p, index);
    seconds += seconds_for(p, prices, s.queries, s.keys);
  }
  return seconds;
}

}  // namespace foveal::cpu
