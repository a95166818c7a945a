#include "cpu/mask_map.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>

#include "cpu/isa.hpp"
#include "cpu/thread_pool.hpp"

namespace foveal::cpu {
namespace {

/// A map has at most this many chunks for each row of the call, which keeps the memory linear.
constexpr int64_t kMostChunksPerRow = 32;
/// The queries or tokens that a worker takes at a time.
constexpr int kBandSize = 64;
constexpr double kSecondsPerByte = 1e-10;
/// With fewer rows a key head, to check the keys takes about as long as to attend to them.
constexpr int kRowsWorthACheck = 64;

void raise(std::atomic<float>& most, float x) {
  float old = most.load(std::memory_order_relaxed);
  while (x > old && !most.compare_exchange_weak(old, x, std::memory_order_relaxed)) {
  }
}

bool can_skip_cells(const Problem& p) { return !p.indices && p.max_keys > kTileKeys; }

KeyRange window_of_all(const Problem& p, const Sequence& s) {
  return {window_of(p, s, 0).lo, window_of(p, s, s.queries - 1).hi};
}

/// The pass over one array.
class Survey {
 public:
  Survey(const Problem& p, const View<4>& term, const MaskMap& map)
      : p_(p),
        term_(term),
        map_(map),
        is_shared_(int64_t{map.extent(0)} * map.extent(1) * map.extent(2) <
                   int64_t{p.batch} * p.heads * p.max_queries),
        knows_sequence_(map.extent(0) == p.batch || !(p.is_ragged() || p.key_ranges)) {}

  void run(ThreadPool& pool, int threads) {
    const int bands = ceil_div(map_.extent(2), kBandSize);
    const int64_t planes = int64_t{map_.extent(0)} * map_.extent(1);
    const double bytes = static_cast<double>(planes * map_.extent(2)) * p_.max_keys *
                         static_cast<double>(term_.strides[3]);
    const int workers = threads_worth(bytes * kSecondsPerByte, threads);
    parallel_for(pool, workers, planes * bands, 1, [&](int /*worker*/, int64_t index) {
      const int64_t plane = index / bands;
      map_band(sequence_of(p_, static_cast<int>(plane / map_.extent(1))),
               static_cast<int>(plane % map_.extent(1)),
               static_cast<int>(index % bands) * kBandSize);
    });
  }

  [[nodiscard]] bool has_read_any() const { return has_read_any_; }
  /// The largest faint entry, if it is finite and some cell has none but faint ones, else -inf.
  [[nodiscard]] float top_faint() const { return has_faint_cell_ ? top_faint_.load() : -kInfinity; }

 private:
  /// The keys at which a row of the array can matter.
  [[nodiscard]] KeyRange keys_of(const Sequence& s, int query) const {
    if (!knows_sequence_) return {0, p_.max_keys};
    return map_.extent(2) == 1 ? window_of_all(p_, s) : visible_keys(p_, s, query);
  }

  [[nodiscard]] bool shows_any(const Sequence& s, int head, int query, KeyRange keys) const {
    bool any = false;
    for (int key = keys.lo; key < keys.hi; ++key) {
      any |= term_.flag(s.index, head, query, key);
    }
    return any;
  }

  /// Whether some probes find no hidden cell in rows that are best read beside the products, since
  /// nothing shares them or they hold a bias other than 0.
  [[nodiscard]] bool looks_dense(const Sequence& s, int head, int first, int last) const {
    constexpr int kProbes = 8;
    constexpr int kFlags = 16;
    const bool is_bias = is_float(term_.dtype);
    if (!is_bias && is_shared_) return false;
    bool is_zero = true;
    for (int probe = 0; probe < kProbes; ++probe) {
      const int query = probe % 2 == 0 ? last : first;
      const KeyRange keys = keys_of(s, query);
      if (keys.empty()) return false;
      const auto key = static_cast<int>(keys.lo + int64_t{keys.size() - 1} * probe / (kProbes - 1));
      if (!is_bias) {
        if (!shows_any(s, head, query, {std::max(keys.lo, key - kFlags + 1), key + 1}))
          return false;
        continue;
      }
      const float entry = term_.number(s.index, head, query, key);
      if (entry <= kFaintBias) return false;
      is_zero &= entry == 0;
    }
    return !is_zero || !is_shared_;
  }

  void map_band(const Sequence& s, int head, int first) {
    const int end = std::min({first + kBandSize, map_.extent(2),  //
                              knows_sequence_ ? s.queries : p_.max_queries});
    if (end <= first) return;
    if (looks_dense(s, head, first, end - 1)) {
      std::fill_n(map_.row(s.index, head, first), int64_t{end - first} * map_.chunks(), Cells{});
      return;
    }
    const auto map_row = current_isa().kernels->map_row;
    float top_faint = -kInfinity;
    uint64_t faint = 0;
    for (int query = first; query < end; ++query) {
      const std::span cells(map_.row(s.index, head, query), map_.chunks());
      std::ranges::fill(cells, Cells{0, 0, 0});
      top_faint = std::max(top_faint, map_row(term_.at(s.index, head, query, 0), term_.dtype,
                                              keys_of(s, query), cells.data()));
      for (const Cells& chunk : cells) faint |= chunk.shown & ~chunk.strong;
    }
    raise(top_faint_, top_faint);
    has_read_any_.store(true, std::memory_order_relaxed);
    if (faint != 0) has_faint_cell_.store(true, std::memory_order_relaxed);
  }

  const Problem& p_;
  const View<4>& term_;
  const MaskMap& map_;
  bool is_shared_;
  /// Whether all sequences that share a row of the array have the same lengths and ranges.
  bool knows_sequence_;
  std::atomic<bool> has_read_any_ = false;
  std::atomic<bool> has_faint_cell_ = false;
  std::atomic<float> top_faint_ = -kInfinity;
};

/// A bound on the magnitude of `scale * dot(q, k)`. It is not finite unless q, k and v all are.
double score_bound(const Problem& p, ThreadPool& pool, int threads) {
  const auto largest_square = current_isa().kernels->largest_square;
  const int bands = ceil_div(std::max(p.max_queries, p.max_keys), kBandSize);
  const double numbers = static_cast<double>(p.query_tokens()) * p.heads * p.d;
  const int workers = threads_worth(numbers * sizeof(float) * kSecondsPerByte, threads);
  std::atomic<float> squares[3] = {0, 0, 0};
  parallel_for(pool, workers, int64_t{p.batch} * bands, 1, [&](int /*worker*/, int64_t index) {
    const Sequence s = sequence_of(p, static_cast<int>(index / bands));
    if (s.queries == 0) return;
    const int first = static_cast<int>(index % bands) * kBandSize;
    const KeyRange keys = window_of_all(p, s);
    Slot slots[kBandSize];
    size_t count = 0;
    for (int i = first; i < std::min(first + kBandSize, s.queries); ++i) {
      slots[count++] = query_slot(p, s, i);
    }
    raise(squares[0], largest_square(p.q, {slots, count}, p.heads, p.d));
    count = 0;
    for (int j = std::max(first, keys.lo); j < std::min(first + kBandSize, keys.hi); ++j) {
      slots[count++] = key_slot(p, s, j);
    }
    raise(squares[1], largest_square(p.k, {slots, count}, p.kv_heads, p.d));
    raise(squares[2], largest_square(p.v, {slots, count}, p.kv_heads, p.dv));
  });
  if (squares[2] == kInfinity) return kInfinity;
  return std::abs(p.scale) * std::sqrt(double{squares[0]} * squares[1]);
}

/// Whether a key whose bias is at most `top_faint` changes no bit of a row that sees a strong key.
/// The row does see it, so a large enough score would count, and so would a NaN in its value.
bool can_skip_faint(const Problem& p, float top_faint, ThreadPool& pool, int threads) {
  if (top_faint == -kInfinity || p.mask || p.block_mask || p.tree_mask || p.alibi || p.qkv_bias)
    return false;
  if (int64_t{p.max_queries} * p.group() < kRowsWorthACheck) return false;
  // exp(-gap) is 0 from about 104 on. Two scores differ by twice the bound, before any rounding.
  const double gap = double{kFaintBias} - top_faint - 256;
  return gap > 0 && 3 * score_bound(p, pool, threads) < gap;
}

}  // namespace

MaskMap::MaskMap(const Problem& p, const View<4>& term, Arena& arena) {
  if (!term || term.strides[3] != stride_bytes(term.dtype)) return;
  if (!can_skip_cells(p)) return;
  const int chunks = ceil_div(p.max_keys, kChunkKeys);
  const int sizes[] = {p.batch, p.heads, p.max_queries};
  int64_t count = chunks;
  for (int axis = 2; axis >= 0; --axis) {
    extents_[axis] = term.strides[axis] == 0 ? 1 : sizes[axis];
    strides_[axis] = extents_[axis] == 1 ? 0 : count;
    count *= extents_[axis];
  }
  const int64_t rows = p.query_tokens() * p.heads;
  if (rows == 0 || p.batch == 0 || (extents_[2] > 1 && count > kMostChunksPerRow * rows)) return;
  chunks_ = chunks;
  cells_ = arena.take<Cells>(count);
}

MaskMaps::MaskMaps(const Problem& p, Arena& arena)
    : mask(p, p.mask, arena),
      bias(p, p.bias, arena),
      has_blocks(p.block_mask && can_skip_cells(p)) {}

Cells BlockCells::of_row(int head, int query) {
  static_assert(kCellKeys == kWordKeys);
  if (const std::byte* row = mask_.row_of(sequence_, head, query); row != row_) {
    row_ = row;
    read_blocks();
  }
  Cells cells{.shown = full_, .full = full_ & ~hidden_ & ~partial_};
  for (uint64_t left = partial_; left != 0; left &= left - 1) {
    const int first_key = (keys_.lo & -kChunkKeys) + std::countr_zero(left) * kCellKeys;
    const uint32_t shown = mask_.shown_from(sequence_, head, query, first_key);
    if (shown != 0) cells.shown |= left & -left;
    if (shown == ~0U) cells.full |= left & -left;
  }
  return cells;
}

void BlockCells::read_blocks() {
  full_ = hidden_ = partial_ = 0;
  const Divisor& width = mask_.block_keys;
  for (int block = width.quotient(keys_.lo); block <= width.quotient(keys_.hi - 1); ++block) {
    const int first = block * width.value();
    const uint64_t cells =
        cells_of({std::max(first, keys_.lo), std::min(first + width.value(), keys_.hi)});
    const Cover cover = mask_.cover_of(mask_.entry(row_, block));
    (cover == Cover::full ? full_ : cover == Cover::hidden ? hidden_ : partial_) |= cells;
  }
}

void fill_maps(const Problem& p, MaskMaps& maps, ThreadPool& pool, int threads) {
  if (maps.mask) {
    Survey survey(p, p.mask, maps.mask);
    survey.run(pool, threads);
    if (!survey.has_read_any()) maps.mask = {};
  }
  if (!maps.bias) return;
  Survey survey(p, p.bias, maps.bias);
  survey.run(pool, threads);
  maps.skips_faint = can_skip_faint(p, survey.top_faint(), pool, threads);
  if (!survey.has_read_any()) maps.bias = {};
}

}  // namespace foveal::cpu
