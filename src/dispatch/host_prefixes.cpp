#include "dispatch/host_prefixes.hpp"

#include <algorithm>

#include "core/validate.hpp"
#include "dispatch/planner.hpp"

namespace foveal {
namespace {

/// Below these, the copies and the merge cost what the groups save.
constexpr int kLeastPrefixKeys = 256;
constexpr int kLeastSavedKeys = 1024;
constexpr double kLeastSavedShare = 0.25;
/// From this many heads for each key head on, a single token is bound by arithmetic as much as by
/// memory. Sharing then gains only with enough rows for a prompt's kernels, and over more keys.
constexpr int kBusyGroup = 4;
constexpr int kLeastBusyRows = 32;
constexpr double kLeastBusyShare = 0.5;

bool can_share(const Problem& p) {
  constexpr Features kAllowed =
      kRaggedBatches | kDsMlaCache | (kEveryFormat - Features{Feature::fp8_queries}) |
      Features{Feature::window, Feature::q_start, Feature::softcap, Feature::sinks};
  return p.device.kind == DeviceKind::cpu && p.page_table && p.batch > 1 &&
         p.query_tokens() <= int64_t{2} * p.batch && p.max_keys >= kLeastPrefixKeys &&
         p.before == kUnbounded && (Features::used_by(p) - kAllowed).empty();
}

/// Sorts the sequences by their pages, which makes neighbours of those that begin alike.
class PrefixSearch {
 public:
  explicit PrefixSearch(const Problem& p) : p_(p), keys_(p.batch) {
    for (int index = 0; index < p.batch; ++index) {
      const Sequence s = sequence_of(p, index);
      keys_[index] = s.queries == 1 ? window_of(p, s, 0).hi : 0;
      all_keys_ += keys_[index];
      if (keys_[index] >= kLeastPrefixKeys) order_.push_back(index);
    }
    std::ranges::stable_sort(order_, [&](int one, int other) {
      const int page = common_pages(one, other);
      if (page == std::min(pages(one), pages(other))) return pages(one) < pages(other);
      return p.page_table.integer(one, page) < p.page_table.integer(other, page);
    });
    for (size_t at = 1; at < order_.size(); ++at)
      shared_with_next_.push_back(common_pages(order_[at - 1], order_[at]) * p.k.token_count);
  }

  std::vector<HostPrefix> groups() && {
    const int64_t saved = choose(0, static_cast<int>(order_.size()), 0);
    const double share = p_.group() < kBusyGroup ? kLeastSavedShare : kLeastBusyShare;
    if (saved < kLeastSavedKeys || saved < share * all_keys_) return {};
    return std::move(groups_);
  }

 private:
  /// Deeper nests of prefixes are rare, and each level is a call on the stack.
  static constexpr int kMostLevels = 32;

  [[nodiscard]] int pages(int index) const { return keys_[index] / p_.k.token_count; }

  [[nodiscard]] int common_pages(int one, int other) const {
    const int most = std::min(pages(one), pages(other));
    int page = 0;
    while (page < most && p_.page_table.integer(one, page) == p_.page_table.integer(other, page))
      ++page;
    return page;
  }

  /// Prefixes nest, and a sequence joins one group. So the sequences from `first` to `end` become
  /// one group, or are cut where they part if that saves more. Returns the keys saved.
  int64_t choose(int first, int end, int level) {
    if (end - first < 2) return 0;
    const auto shared = shared_with_next_.begin();
    const int common = *std::min_element(shared + first, shared + end - 1);
    const size_t earlier_groups = groups_.size();
    int64_t saved_apart = 0;
    for (int start = first, at = first; level < kMostLevels && at < end; ++at) {
      if (at + 1 < end && shared[at] > common) continue;
      saved_apart += choose(start, at + 1, level + 1);
      start = at + 1;
    }
    const bool pays =
        common >= kLeastPrefixKeys &&
        (p_.group() < kBusyGroup || int64_t{end - first} * p_.group() >= kLeastBusyRows);
    const int64_t saved = pays ? int64_t{common} * (end - first - 1) : 0;
    if (saved <= saved_apart) return saved_apart;
    groups_.resize(earlier_groups);
    groups_.push_back({common, {order_.begin() + first, order_.begin() + end}});
    return saved;
  }

  const Problem& p_;
  /// By sequence: those that its only query sees.
  std::vector<int> keys_;
  int64_t all_keys_ = 0;
  std::vector<int> order_;
  std::vector<int> shared_with_next_;
  std::vector<HostPrefix> groups_;
};

template <int Rank>
View<Rank> view_of(std::vector<int>& values, std::array<int64_t, Rank> strides) {
  View<Rank> view{reinterpret_cast<std::byte*>(values.data()), {}, DType::i32, true};
  for (int axis = 0; axis < Rank; ++axis) view.strides[axis] = strides[axis] * sizeof(int);
  return view;
}

/// Room for a result in f32, laid out as the problem's queries. Its rows start empty.
struct Result {
  std::vector<float> out;
  std::vector<float> lse;
  MergePart part;

  explicit Result(const Problem& p)
      : out(p.query_tokens() * p.heads * p.dv),
        lse(p.query_tokens() * p.heads, -kInfinity),
        part{plain_output(p, DType::f32), {}} {
    constexpr int64_t kStep = sizeof(float);
    part.out.data = reinterpret_cast<std::byte*>(out.data());
    part.lse = {reinterpret_cast<std::byte*>(lse.data()),
                {kStep * p.heads * p.q.token_count, kStep * p.heads, kStep},
                DType::f32,
                true};
  }
};

void compute(Problem p, const Result& result, Context context) {
  // A caller's allocator may be asked only once.
  context.allocate = nullptr;
  p.out = result.part.out;
  p.lse = result.part.lse;
  run(plan(p, {}, context), p, context);
}

Slot token_of(const Problem& p, int sequence) { return query_slot(p, sequence_of(p, sequence), 0); }

/// Leaves each member's result over its prefix in its own rows of `result`.
void attend_to_prefixes(const Problem& p, const std::vector<HostPrefix>& prefixes,
                        const MergePart& result, const Context& context) {
  const int pages = p.max_keys / p.k.token_count;
  std::vector<int> offsets{0};
  std::vector<int> lengths;
  std::vector<int> table;
  std::vector<Slot> tokens;
  Problem groups = p;
  groups.max_queries = 0;
  for (const auto& [keys, members] : prefixes) {
    for (const int member : members) tokens.push_back(token_of(p, member));
    offsets.push_back(static_cast<int>(tokens.size()));
    lengths.push_back(keys);
    for (int page = 0; page < pages; ++page)
      table.push_back(p.page_table.integer(members[0], page));
    groups.max_queries = std::max(groups.max_queries, static_cast<int>(members.size()));
  }
  groups.batch = static_cast<int>(prefixes.size());
  groups.expected_queries = groups.max_queries;
  groups.max_keys = std::ranges::max(lengths);
  groups.q_offsets = view_of<1>(offsets, {1});
  groups.kv_lengths = view_of<1>(lengths, {1});
  groups.page_table = view_of<2>(table, {pages, 1});
  groups.after = kUnbounded;
  groups.has_q_start = false;
  groups.q_starts = groups.sinks = {};

  const int element_bytes = stride_bytes(p.q.dtype);
  std::vector<std::byte> queries(tokens.size() * p.heads * p.d * element_bytes);
  groups.q = {.data = queries.data(),
              .token_stride = p.heads * row_bytes(p.q.dtype, p.d),
              .head_stride = row_bytes(p.q.dtype, p.d),
              .channel_stride = element_bytes,
              .outer_count = 1,
              .token_count = offsets.back(),
              .dtype = p.q.dtype,
              .scales = {}};
  std::byte* next = queries.data();
  for (const Slot token : tokens) {
    for (int head = 0; head < p.heads; ++head) {
      for (int c = 0; c < p.d; ++c, next += element_bytes)
        std::copy_n(p.q.row(token, head) + c * p.q.channel_stride, element_bytes, next);
    }
  }

  const Result by_group(groups);
  compute(groups, by_group, context);
  for (int at = 0; at < std::ssize(tokens); ++at) {
    const auto& [out, lse] = by_group.part;
    std::copy_n(out.row({0, at}, 0), out.token_stride, result.out.row(tokens[at], 0));
    std::copy_n(lse.at(0, at, 0), lse.strides[1],
                result.lse.at(tokens[at].outer, tokens[at].token, 0));
  }
}

void attend_to_own_keys(const Problem& p, const std::vector<HostPrefix>& prefixes,
                        const Result& result, const Context& context) {
  std::vector<int> ranges;
  for (int64_t token = 0; token < p.query_tokens(); ++token)
    ranges.insert(ranges.end(), {0, kMaxCount});
  Problem rest = p;
  rest.key_ranges = view_of<3>(ranges, {int64_t{2} * p.q.token_count, 2, 1});
  for (const auto& [keys, members] : prefixes) {
    for (const int member : members) {
      const Slot token = token_of(p, member);
      store(rest.key_ranges.at(token.outer, token.token, 0), keys);
    }
  }
  compute(rest, result, context);
}

}  // namespace

std::vector<HostPrefix> find_host_prefixes(const Problem& p) {
  return can_share(p) ? PrefixSearch(p).groups() : std::vector<HostPrefix>{};
}

void attend_by_prefixes(const Problem& p, const std::vector<HostPrefix>& prefixes,
                        const Context& context) {
  const Result shared(p);
  const Result own(p);
  attend_to_prefixes(p, prefixes, shared.part, context);
  attend_to_own_keys(p, prefixes, own, context);
  const Result unwanted(p);
  backend_for(DeviceKind::cpu)
      .merge({p.device,
              p.heads,
              p.dv,
              {shared.part, own.part},
              {p.out, p.lse ? p.lse : unwanted.part.lse}},
             context);
}

}  // namespace foveal
