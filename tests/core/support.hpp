#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <functional>
#include <string>

#include "foveal/foveal.hpp"
#include "platform/posix.hpp"
#include "verify/trial.hpp"

namespace foveal::verify {

using testing::HasSubstr;

/// The message of the `Error` that `action` throws, which has to be of that kind.
std::string error_from(const std::function<void()>& action,
                       ErrorKind kind = ErrorKind::invalid_value);

/// Runs a sample through the public API. Returns what is wrong with the results, if anything.
std::string faults_of(const Sample& sample, const Context& context = {});

/// Runs `body` in a child process, which is ended after a minute. Windows skips the test.
class Child {
 public:
  explicit Child(const std::function<bool()>& body);
  /// Waits, and tells whether `body` returned true.
  [[nodiscard]] bool succeeds() const;

 private:
  int id_;
};

/// Points FOVEAL_CACHE_DIR at a folder that does not exist yet, and removes it afterwards.
class WithCacheDir : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  std::filesystem::path folder_;
};

}  // namespace foveal::verify
