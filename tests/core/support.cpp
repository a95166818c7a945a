#include "core/support.hpp"

#ifndef _WIN32
#include <sys/wait.h>
#include <unistd.h>
#endif

#include "platform/environment.hpp"
#include "platform/fork.hpp"

#if FOVEAL_SANITIZE
/// Some tests ask for more memory than there is.
extern "C" FOVEAL_API const char* __asan_default_options() { return "allocator_may_return_null=1"; }
#endif

namespace foveal::verify {

std::string error_from(const std::function<void()>& action, ErrorKind kind) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    return error.what();
  }
  return "no error";
}

std::string faults_of(const Sample& sample, const Context& context) {
  const Placement placed(sample.memory, {});
  attention(placed(sample.call), context);
  return Judge(sample.call)(placed.collect(sample.call)).failure;
}

#ifdef _WIN32
Child::Child(const std::function<bool()>& /*body*/) : id_(0) {
  [] { GTEST_SKIP() << "Windows has no fork"; }();
}

bool Child::succeeds() const { return id_ == 0; }
#else
Child::Child(const std::function<bool()>& body) : id_(fork()) {
  if (id_ != 0) return;
  alarm(60);
  [&]() noexcept { _exit(body() ? EXIT_SUCCESS : EXIT_FAILURE); }();
}

bool Child::succeeds() const {
  int status = -1;
  return waitpid(id_, &status, 0) == id_ && status == 0;
}
#endif

void WithCacheDir::SetUp() {
  folder_ = std::filesystem::path(testing::TempDir()) /
            ("foveal " + std::to_string(platform::process_id()));
  setenv("FOVEAL_CACHE_DIR", platform::text_of(folder_).c_str(), 1);
}

void WithCacheDir::TearDown() {
  unsetenv("FOVEAL_CACHE_DIR");
  std::filesystem::remove_all(folder_);
}

}  // namespace foveal::verify
