// Names the case that hung or faulted a device.
#pragma once

#include <string>

namespace foveal::verify {

/// Notes what is about to run. Unless the next note comes within `seconds`, or if the process is
/// terminated first, it is printed and the process ends. Zero seconds is no limit.
void watch(const std::string& what, int seconds);

std::string last_watched();

}  // namespace foveal::verify
