// Which calls the route takes, what they cost, and which blockings fit the budget.
#include "decomposed/blocking.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/settings.hpp"
#include "decomposed/platform.hpp"

namespace foveal::decomposed {
namespace {

// Within these, every index that a kernel or a library forms has 31 bits.
constexpr int64_t kMostScores = int64_t{1} << 30;
constexpr int kMostRows = 1 << 20;
constexpr int kMostMatrices = 1 << 15;

constexpr int kFewestQueries = 64;

// The cost model's constants, beside each platform's `Rates`. No fit is on record for them: take
// them as estimates. To fit them, time this route forced on calls of few rows and of few keys.
/// Five launches, and the time that each takes to fill and drain the device.
constexpr double kSecondsPerRowBlock = 40e-6;
/// An f32 value GEMM with few rows walks its keys on a few multiprocessors.
constexpr double kF32SecondsPerKey = 40e-9;
/// The estimate leans against the route, which should not take a large workspace for a small gain.
constexpr double kCaution = 1.5;

int score_bytes(const Settings& settings) { return settings.f16_scores ? 2 : 4; }

bool multiplies_f32(const Problem& p, const Settings& settings) {
  return !settings.f16_scores &&
         (p.q.dtype == DType::f32 || p.k.dtype != p.q.dtype || p.v.dtype != p.q.dtype);
}

/// The keys that one query sees, on average.
double mean_keys(const Problem& p) {
  const auto keys = [&](int query) { return keys_of_block(p, query, 1).size(); };
  return (keys(0) + 4.0 * keys(p.max_queries / 2) + keys(std::max(p.max_queries - 1, 0))) / 6;
}

/// A score is written and read, and then so is its probability.
double seconds_per_score(const Rates& rates, const Problem& p, const Settings& settings) {
  const bool is_f32 = multiplies_f32(p, settings);
  const double flop = 1 / (is_f32 ? rates.flops_f32 : rates.flops_16_bit);
  const double score = score_bytes(settings) / rates.bytes;
  const double probability = (is_f32 ? 4 : 2) / rates.bytes;
  return std::max(2 * p.d * flop, score) + score + probability +
         std::max(2 * p.dv * flop, probability);
}

/// Equal parts of `count`, of at most `most`.
int even_part(int count, int64_t most) {
  const int64_t whole = std::max(count, 1);
  return static_cast<int>(ceil_div(whole, ceil_div(whole, most)));
}

/// As many queries as wanted if one head of them fits, and then as many heads as fit.
Blocking fit(const Problem& p, int wanted, const Settings& settings) {
  const int64_t room = std::min(settings.score_budget / score_bytes(settings), kMostScores);
  const auto scores = [&](int queries) {
    queries = clamp(queries, 1, p.max_queries);
    return int64_t{queries} * widest_row(p, queries);
  };
  int queries = wanted;
  while (queries > 1 && scores(queries) > room) queries /= 2;
  const int64_t rows = clamp(queries, 1, p.max_queries);
  const int64_t heads = std::max<int64_t>(std::min(room / scores(queries), kMostRows / rows), 1);
  if (heads < p.group()) return {queries, even_part(p.group(), heads), settings.f16_scores};

  // Copies of many matrices' queries, keys and values must not outgrow their scores' budget either.
  const int64_t tokens = rows * p.group() + keys_of_block(p, 0, p.max_queries).size();
  const int64_t copied_bytes = tokens * (p.d + p.dv + 2 * kRun) * 4;
  const int64_t matrices = std::min({heads / p.group(), settings.score_budget / copied_bytes,
                                     kMaxCount / tokens, int64_t{kMostMatrices}});
  const int available = batches_sequences(p) ? p.batch : p.kv_heads;
  return {queries, even_part(available, std::max<int64_t>(matrices, 1)) * p.group(),
          settings.f16_scores};
}

/// Long blocks multiply keys that their queries do not see, and short ones make many row blocks.
double seconds_with(Blocking blocking, const Problem& p, double per_score) {
  const int queries = clamp(blocking.queries, 1, p.max_queries);
  const double heads = static_cast<double>(p.batch) * p.heads;
  const int open_sides = (p.before < p.max_keys ? 1 : 0) + (p.after < p.max_keys ? 1 : 0);
  const double keys = std::min<double>(mean_keys(p) + open_sides * queries / 2.0, p.max_keys);
  const double blocks = std::ceil(heads / blocking.heads) * ceil_div(p.max_queries, queries);
  return heads * p.max_queries * keys * per_score + blocks * kSecondsPerRowBlock;
}

double cost(const Rates& rates, const Problem& p, const Settings& settings) {
  const double keys = mean_keys(p);
  const double scores = static_cast<double>(p.query_tokens()) * p.heads * keys;
  const double blocks = std::min(p.batch, p.kv_heads) +
                        scores * score_bytes(settings) / static_cast<double>(settings.score_budget);
  // A copy reads each element, writes it in f32 and has it read again.
  const double element_bytes = p.k.dtype == p.q.dtype && !settings.f16_scores ? 2 : 10;
  const double cache_bytes = keys * p.batch * p.kv_heads * (p.d + p.dv) * element_bytes;
  const double per_block =
      kSecondsPerRowBlock + (multiplies_f32(p, settings) ? keys * kF32SecondsPerKey : 0);
  return kCaution * (scores * seconds_per_score(rates, p, settings) + cache_bytes / rates.bytes +
                     blocks * per_block);
}

}  // namespace

KeyRange keys_of_block(const Problem& p, int first, int count) {
  if (p.q_starts) return {0, p.max_keys};
  const Sequence s = sequence_of(p, 0);
  const KeyRange seen{window_of(p, s, first).lo, window_of(p, s, first + count - 1).hi};
  const int width = std::min(round_up(seen.size(), kKeyMultiple), p.max_keys);
  const int lo = std::min(seen.lo, p.max_keys - width);
  return {lo, lo + width};
}

int widest_row(const Problem& p, int queries) {
  int64_t keys = keys_of_block(p, 0, p.max_queries).size();
  if (!p.q_starts && p.before < keys && p.after < keys) {
    keys = std::min(keys, p.before + p.after + queries);
  }
  return round_up(static_cast<int>(std::max<int64_t>(keys, 1)), kKeyMultiple);
}

Bid bid(const Platform& platform, const Problem& p) {
  const Settings& settings = settings_in_force();
  const int64_t row = int64_t{widest_row(p, 1)} * score_bytes(settings);
  if (row <= settings.score_budget) return {.seconds = cost(platform.rates(p.device), p, settings)};
  return {fmt::format("score_budget is {}, expected at least {} for one row of scores",
                      bytes_text(settings.score_budget), bytes_text(row))};
}

std::vector<Variant> variants(const Platform& platform, const Problem& p) {
  constexpr size_t kMostVariants = 3;
  const Settings& settings = settings_in_force();
  const double per_score = seconds_per_score(platform.rates(p.device), p, settings);
  std::vector<Variant> all;
  for (int queries = kFewestQueries; queries <= kMostRows; queries *= 2) {
    const Variant variant = fit(p, queries, settings).variant();
    if (all.empty() || variant != all.back()) all.push_back(variant);
    if (queries >= p.max_queries) break;
  }
  std::ranges::stable_sort(
      all, {}, [&](Variant variant) { return seconds_with(Blocking::of(variant), p, per_score); });
  all.resize(std::min(all.size(), kMostVariants));
  return all;
}

}  // namespace foveal::decomposed
