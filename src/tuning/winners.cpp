#include "tuning/winners.hpp"

#include <sstream>

#include "core/fail.hpp"
#include "core/settings.hpp"
#include "platform/files.hpp"
#include "tuning/memo.hpp"
#include "tuning/store.hpp"

namespace foveal::tuning {
namespace {

constexpr std::string_view kOwnChoice = "untuned";

Memo<Winner> winners;
/// Whether there is any winner, under the id 0.
Memo<bool> has_winners;

/// What of an array's layout decides how it can be loaded.
int64_t layout_of(const Rows& rows) {
  const auto address = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(rows.data));
  const bool is_aligned =
      (address | rows.outer_stride | rows.token_stride | rows.head_stride) % 16 == 0;
  return (rows.has_adjacent_channels() ? 0 : 1) + (is_aligned ? 0 : 2) +
         (rows.head_stride > rows.token_stride ? 4 : 0);
}

int64_t side_of(int64_t window) { return window >= kMaxCount ? 0 : bucket(window + 1); }

/// Calls `visit(name, value)` on all that a bucket's calls have in common.
template <class Visit>
void for_each_trait(const Problem& p, const Context& context, Visit visit) {
  visit("operation", p.operation);
  visit("q", p.q.dtype);
  visit("k", p.k.dtype);
  visit("v", p.v.dtype);
  visit("out", p.out.dtype);
  visit("batch", bucket(p.batch));
  visit("queries", bucket(p.expected_queries));
  visit("packed_queries", p.q_offsets ? bucket(p.query_tokens()) : 0);
  visit("keys", bucket(p.max_keys));
  visit("heads", p.heads);
  visit("kv_heads", p.kv_heads);
  visit("d", p.d);
  visit("dv", p.dv);
  visit("layouts", layout_of(p.q) | layout_of(p.k) << 3 | layout_of(p.v) << 6);
  visit("v_in_k", p.v.data == p.k.data);
  visit("page", p.page_table ? p.k.token_count : 0);
  visit("ragged", p.is_ragged());
  visit("before", side_of(p.before));
  visit("after", side_of(p.after));
  visit("q_start", p.has_q_start ? bucket(p.q_start) : 0);
  for_each_feature(p, [&](const FeatureUse& use) {
    if (use.is_keyed) visit(use.name, use.amount);
  });
  if (p.device.kind == DeviceKind::cpu) {
    visit("threads", backend_for(DeviceKind::cpu).threads(context));
  } else {
    visit("score_budget", settings_in_force().score_budget);
    visit("f16_scores", settings_in_force().f16_scores);
  }
}

uint64_t id_of(const Problem& p, std::string_view forced_route, const Context& context) {
  uint64_t id = hash_of({static_cast<int64_t>(stable_hash(forced_route)),
                         static_cast<int64_t>(p.device.kind), p.device.index});
  for_each_trait(p, context, [&](std::string_view /*name*/, auto value) {
    id = hash_of({static_cast<int64_t>(id) ^ static_cast<int64_t>(value)});
  });
  return id;
}

std::string key_of(const Problem& p, std::string_view forced_route, const Context& context) {
  return fmt::format("{}; {}; {}", device_key(backend_for(p.device.kind), p.device),
                     forced_route.empty() ? "any route" : forced_route,
                     describe_bucket(p, context));
}

Winner load_winner(std::span<const Route> routes, const Problem& p, std::string_view forced_route,
                   const Context& context) {
  const Backend& backend = backend_for(p.device.kind);
  if (p.device.index >= std::ssize(backend.device_names())) return {};
  const std::string key = key_of(p, forced_route, context);
  const std::optional<std::string> text = load_entry(Section::routes, key);
  if (!text || *text == kOwnChoice) return {};
  std::string name;
  Variant variant;
  if (std::istringstream(*text) >> name >> variant.tile >> variant.splits) {
    for (const Route& route : routes) {
      if (route.name == name) return {&route, variant};
    }
  }
  warn_of_entry(Section::routes, key, "names a route that this build lacks");
  return {};
}

}  // namespace

Winner stored_winner(std::span<const Route> routes, const Problem& problem,
                     std::string_view forced_route, const Context& context) {
  if (!settings_in_force().tuning || problem.batch_invariant) return {};
  if (!has_winners.find_or(0, [] { return has_entries(Section::routes); })) return {};
  return winners.find_or(id_of(problem, forced_route, context),
                         [&] { return load_winner(routes, problem, forced_route, context); });
}

bool store_winner(const Problem& problem, std::string_view forced_route, const Context& context,
                  Winner winner) {
  winners.put(id_of(problem, forced_route, context), winner);
  has_winners.put(0, true);
  const std::string text =
      winner.route == nullptr
          ? std::string(kOwnChoice)
          : fmt::format("{} {} {}", winner.route->name, winner.variant.tile, winner.variant.splits);
  return save_entry(Section::routes, key_of(problem, forced_route, context), text);
}

std::string describe_bucket(const Problem& problem, const Context& context) {
  std::string text;
  for_each_trait(problem, context, [&]<class Value>(std::string_view trait, Value value) {
    if constexpr (std::is_same_v<Value, DType>) {
      text += fmt::format(" {}={}", trait, name(value));
    } else if (value != Value{}) {
      text += fmt::format(" {}={}", trait, static_cast<int64_t>(value));
    }
  });
  return text.substr(1);
}

}  // namespace foveal::tuning
