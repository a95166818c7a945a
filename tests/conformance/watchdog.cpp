#include "conformance/watchdog.hpp"

#ifndef _WIN32
#include <unistd.h>
#endif

#include <array>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <utility>

namespace foveal::verify {
namespace {

/// Plain characters, for a signal handler to read.
std::array<char, 1024> watched{};

#ifndef _WIN32
void report(int /*signal*/) {
  for (const char* text : {"\nSTOPPED while running: ", std::as_const(watched).data(), "\n"}) {
    if (write(STDOUT_FILENO, text, std::strlen(text)) < 0) break;
  }
  _exit(EXIT_FAILURE);
}
#endif

}  // namespace

void watch(const std::string& what, [[maybe_unused]] int seconds) {
  watched[what.copy(watched.data(), watched.size() - 1)] = '\0';
#ifndef _WIN32
  std::signal(SIGALRM, report);
  std::signal(SIGTERM, report);
  alarm(seconds);
#endif
}

std::string last_watched() { return watched.data(); }

}  // namespace foveal::verify
