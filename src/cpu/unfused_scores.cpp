#include "cpu/unfused_scores.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/argument.hpp"
#include "core/masked.hpp"
#include "core/read_biased.hpp"
#include "core/validate.hpp"
#include "cpu/isa.hpp"
#include "cpu/thread_pool.hpp"
#include "cpu/workspace.hpp"

namespace foveal::cpu {
namespace {

constexpr double kSecondsPerProduct = 0.03e-9;
constexpr double kSecondsPerScore = 0.5e-9;
/// The queries that are scored at once.
constexpr int kPanelRows = 24;

/// One thread's memory.
struct Room {
  Room(const Problem& p, int64_t columns)
      : stride(round_up(columns, int64_t{2} * kMaxLanes) + kMaxLanes),
        keys(stride * p.d),
        queries(static_cast<size_t>(kPanelRows) * p.d),
        scores(kPanelRows * stride) {}

  /// Of the scores and of the keys, which are transposed.
  int64_t stride;
  std::vector<float> keys;
  std::vector<float> queries;
  std::vector<float> scores;
  /// The sequence and the key head of `keys`.
  std::pair<int, int> owner{-1, -1};
};

/// Turns a query's dot products into its scores, and all else in the row into `hidden`.
void finish_row(const Problem& p, const Sequence& s, int head, int query, float hidden,
                std::span<float> row) {
  const auto [lo, hi] = visible_keys(p, s, query);
  float* x = row.data();
  const float scale = p.scale;
  for (int key = lo; key < hi; ++key) x[key] *= scale;
  if (p.softcap != 0 && lo < hi) current_isa().kernels->cap(x + lo, hi - lo, p.softcap);
  if (p.bias && p.bias.dtype == DType::f32 && p.bias.strides[3] == sizeof(float)) {
    const std::byte* bias = p.bias.at(s.index, head, query, 0);
    for (int64_t key = lo; key < hi; ++key)
      x[key] = biased(x[key], load<float>(bias + key * sizeof(float)));
  } else if (p.bias) {
    for (int key = lo; key < hi; ++key)
      x[key] = biased(x[key], p.bias.number(s.index, head, query, key));
  }
  if (p.mask && p.mask.strides[3] == 1) {
    const std::byte* flags = p.mask.at(s.index, head, query, 0);
    for (int64_t key = lo; key < hi; ++key) x[key] = flags[key] != std::byte{} ? x[key] : hidden;
  } else if (p.mask) {
    for (int key = lo; key < hi; ++key)
      x[key] = p.mask.flag(s.index, head, query, key) ? x[key] : hidden;
  }
  std::ranges::fill(row.first(lo < hi ? lo : 0), hidden);
  std::ranges::fill(row.subspan(lo < hi ? hi : 0), hidden);
}

void write_head(const Problem& p, const Sequence& s, int head, ScoreOutput what, const View<4>& out,
                int columns, Room& room) {
  const Kernels& kernels = *current_isa().kernels;
  const Matrix keys{room.keys.data(), room.stride};
  const Matrix queries{room.queries.data(), p.d};
  const Matrix scores{room.scores.data(), room.stride};
  const auto query_row = [&](int n) { return std::span(queries[n], p.d); };
  const std::pair owner{s.index, head / p.group()};
  const bool has_keys = std::exchange(room.owner, owner) == owner;
  for (int key = 0; !has_keys && key < s.keys; ++key) {
    read_biased<float>(p.k, p.qkv_bias.k, key_slot(p, s, key), owner.second, query_row(0));
    for (int c = 0; c < p.d; ++c) keys[c][key] = queries[0][c];
  }
  for (int first = 0; first < s.queries; first += kPanelRows) {
    const int rows = std::min(kPanelRows, s.queries - first);
    KeyRange seen{s.keys, 0};
    for (int n = 0; n < rows; ++n) {
      read_biased<float>(p.q, p.qkv_bias.q, query_slot(p, s, first + n), head, query_row(n));
      const KeyRange own = visible_keys(p, s, first + n);
      if (!own.empty()) seen = {std::min(seen.lo, own.lo), std::max(seen.hi, own.hi)};
    }
    kernels.multiply(queries, keys.from(0, seen.lo), scores.from(0, seen.lo), rows, seen.size(),
                     p.d);
    for (int n = 0; n < rows; ++n) {
      finish_row(p, s, head, first + n, what.is_normalized ? -kInfinity : what.hidden,
                 std::span(scores[n], room.stride));
      if (what.is_normalized) {
        kernels.normalize(scores[n], columns, p.sinks ? p.sinks.number(head) : -kInfinity);
      }
      std::byte* to = out.at(s.index, head, first + n, 0);
      if (out.dtype == DType::f32 && out.strides[3] == sizeof(float)) {
        std::memcpy(to, scores[n], columns * sizeof(float));
        continue;
      }
      for (int key = 0; key < columns; ++key)
        store_number(to + key * out.strides[3], out.dtype, scores[n][key]);
    }
  }
}

}  // namespace

void write_scores(const Call& call, ScoreOutput what, const Tensor& out, const Context& context) {
  const Problem p = validate(call);
  const View<4> view = Argument("qk", out, p.device).view<4>();
  ThreadPool& pool = pool_of(context);
  const double seconds =
      (kSecondsPerScore + kSecondsPerProduct * p.d) * static_cast<double>(out.elements());
  const int workers = threads_worth(seconds, pool.size());
  // A worker may not throw, so its memory comes first.
  const auto columns = static_cast<int>(out.shape[3]);
  std::vector<Room> rooms;
  while (std::ssize(rooms) < workers) rooms.emplace_back(p, std::max(columns, p.max_keys));
  parallel_for(pool, workers, int64_t{p.batch} * p.heads, 1, [&](int worker, int64_t task) {
    write_head(p, sequence_of(p, static_cast<int>(task / p.heads)),
               static_cast<int>(task % p.heads), what, view, columns, rooms[worker]);
  });
}

}  // namespace foveal::cpu
