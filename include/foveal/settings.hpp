// Settings of the whole process. Each starts from the variable FOVEAL_ and its name in capitals.
// docs/guide/settings.md describes them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "foveal/export.h"

namespace foveal {

struct Settings {
  /// Whether anything is measured, and whether stored winners are used.
  bool tuning = true;
  /// Overrides `tuning` for the GEMMs of the decomposed routes.
  std::optional<bool> decomposed_tuning{};
  /// The most bytes of scores that a decomposed route holds at once.
  std::int64_t score_budget = std::int64_t{2} << 30;
  /// Lets the decomposed routes round scores to f16, which is outside the usual error bounds.
  bool f16_scores = false;
  /// Prints a line on standard error for each shape that is tuned.
  bool tuning_log = false;

  bool operator==(const Settings&) const = default;
};

/// Throws if a variable is malformed, as every call does until the settings are replaced.
FOVEAL_API Settings settings();
/// Calls that have started keep the old ones.
FOVEAL_API void set_settings(const Settings& settings);

/// Changes one setting, written as in its variable: `set_setting("score_budget", "512MiB")`.
FOVEAL_API void set_setting(std::string_view name, std::string_view text);
/// The name and text of every setting.
FOVEAL_API std::vector<std::pair<std::string, std::string>> setting_texts();

}  // namespace foveal
