#pragma once

#include "foveal/settings.hpp"

namespace foveal {

/// `settings()` for the price of a load. The reference stays valid and never changes.
const Settings& settings_in_force();

/// The defaults, changed by the variables that are set and not empty.
Settings settings_from_environment();

/// What "on", "off" and their like mean, in any case. Nothing for another word.
std::optional<bool> switch_from(std::string_view text);

std::string setting_text(std::string_view name);

/// The most exact of "2GiB", "3MiB", "5KiB" and "1000".
std::string bytes_text(std::int64_t bytes);

}  // namespace foveal
