#pragma once

#include <stdexcept>
#include <string>

#include "foveal/export.h"

namespace foveal {

enum class ErrorKind {
  invalid_value,  ///< A wrong rank, shape, device, option or index.
  invalid_type,   ///< A wrong dtype.
  unsupported,    ///< A valid call that no route of the chosen back end serves.
  out_of_memory,
  device,  ///< The driver or the device failed.
};

/// Everything that Foveal throws. Bad input is refused before anything is written.
class FOVEAL_API Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  [[nodiscard]] ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace foveal
