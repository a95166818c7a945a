#include "core/settings.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cctype>
#include <charconv>
#include <variant>

#include "core/fail.hpp"
#include "platform/environment.hpp"

namespace foveal {
namespace {

constexpr std::int64_t kLargestBudget = std::int64_t{1} << 40;

struct Field {
  std::string_view name;
  std::variant<bool Settings::*, std::optional<bool> Settings::*, std::int64_t Settings::*> member;
};

constexpr std::array<Field, 5> kFields{{{"tuning", &Settings::tuning},
                                        {"decomposed_tuning", &Settings::decomposed_tuning},
                                        {"score_budget", &Settings::score_budget},
                                        {"f16_scores", &Settings::f16_scores},
                                        {"tuning_log", &Settings::tuning_log}}};

/// Largest first.
constexpr std::array<std::pair<std::string_view, std::int64_t>, 11> kUnits{{{"GiB", 1 << 30},
                                                                            {"MiB", 1 << 20},
                                                                            {"KiB", 1 << 10},
                                                                            {"", 1},
                                                                            {"B", 1},
                                                                            {"G", 1 << 30},
                                                                            {"M", 1 << 20},
                                                                            {"K", 1 << 10},
                                                                            {"GB", 1'000'000'000},
                                                                            {"MB", 1'000'000},
                                                                            {"KB", 1000}}};

const Field& field_named(std::string_view name) {
  const auto field = std::ranges::find(kFields, name, &Field::name);
  if (field == kFields.end()) {
    std::vector<std::string_view> names;
    for (const Field& each : kFields) names.push_back(each.name);
    bad_value("the setting is '{}', expected one of {}", name, fmt::join(names, ", "));
  }
  return *field;
}

std::string in_capitals(std::string_view text) {
  std::string capitals(text);
  for (char& c : capitals) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  return capitals;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

void parse(std::string_view name, std::string_view text, bool& value) {
  const std::optional<bool> given = switch_from(text);
  if (!given) bad_value("{} is '{}', expected on or off", name, text);
  value = *given;
}

void parse(std::string_view name, std::string_view text, std::optional<bool>& value) {
  value = switch_from(text);
  if (!value && in_capitals(text) != "AUTO") {
    bad_value("{} is '{}', expected on, off or auto", name, text);
  }
}

void parse(std::string_view name, std::string_view text, std::int64_t& value) {
  std::int64_t count = 0;
  const char* end = std::from_chars(text.data(), text.data() + text.size(), count).ptr;
  const std::string suffix = in_capitals(trimmed(text.substr(end - text.data())));
  for (const auto& [unit, bytes] : kUnits) {
    if (suffix != in_capitals(unit) || count < 1 || count > kLargestBudget / bytes) continue;
    value = count * bytes;
    return;
  }
  bad_value("{} is '{}', expected a whole number of bytes, KiB, MiB or GiB, from 1 to {}", name,
            text, bytes_text(kLargestBudget));
}

/// `name` is the field's own or its variable's.
void assign(Settings& settings, const Field& field, std::string_view name, std::string_view text) {
  std::visit([&](auto member) { parse(name, trimmed(text), settings.*member); }, field.member);
}

std::string text_of(bool value) { return value ? "on" : "off"; }
std::string text_of(std::optional<bool> value) { return value ? text_of(*value) : "auto"; }
std::string text_of(std::int64_t value) { return bytes_text(value); }

/// Old versions are kept, so that readers take no lock.
struct Version {
  Settings settings;
  const Version* previous = nullptr;
};
std::atomic<const Version*> newest = nullptr;

/// Replaces the newest version with `change(newest version or null)`.
template <class Change>
void publish(const Change& change) {
  for (const Version* seen = newest;;) {
    const Settings changed = change(seen);
    if (seen != nullptr && changed == seen->settings) return;
    const auto* version = new Version{changed, seen};
    if (newest.compare_exchange_strong(seen, version)) return;
    delete version;
  }
}

Settings settings_of(const Version* version) {
  return version != nullptr ? version->settings : settings_from_environment();
}

}  // namespace

std::optional<bool> switch_from(std::string_view text) {
  const std::string word = in_capitals(text);
  if (word == "ON" || word == "1" || word == "TRUE" || word == "YES") return true;
  if (word == "OFF" || word == "0" || word == "FALSE" || word == "NO") return false;
  return std::nullopt;
}

std::string bytes_text(std::int64_t bytes) {
  const auto [unit, size] =
      *std::ranges::find_if(kUnits, [&](const auto& each) { return bytes % each.second == 0; });
  return fmt::format("{}{}", bytes / size, unit);
}

Settings settings_from_environment() {
  Settings settings;
  for (const Field& field : kFields) {
    const std::string variable = "FOVEAL_" + in_capitals(field.name);
    const std::string text = platform::variable(variable.c_str());
    if (!trimmed(text).empty()) assign(settings, field, variable, text);
  }
  return settings;
}

const Settings& settings_in_force() {
  if (newest == nullptr) publish(settings_of);
  return newest.load()->settings;
}

Settings settings() { return settings_in_force(); }

void set_settings(const Settings& settings) {
  std::int64_t budget = 0;
  parse("score_budget", std::to_string(settings.score_budget), budget);
  publish([&](const Version* /*old*/) { return settings; });
}

void set_setting(std::string_view name, std::string_view text) {
  const Field& field = field_named(name);
  publish([&](const Version* old) {
    Settings changed = settings_of(old);
    assign(changed, field, name, text);
    return changed;
  });
}

std::string setting_text(std::string_view name) {
  return std::visit([](auto member) { return text_of(settings_in_force().*member); },
                    field_named(name).member);
}

std::vector<std::pair<std::string, std::string>> setting_texts() {
  std::vector<std::pair<std::string, std::string>> texts;
  for (const Field& field : kFields) texts.emplace_back(field.name, setting_text(field.name));
  return texts;
}

}  // namespace foveal
