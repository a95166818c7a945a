#include "gil.hpp"

#include <atomic>
#include <chrono>
#include <stdexcept>
#include <thread>

#include "errors.hpp"
#include "fork.hpp"

namespace foveal::python {
namespace {

using namespace std::chrono_literals;

/// A call that waits for a hung device must not keep the process from ending.
constexpr auto kLongestWait = 5s;

std::atomic<bool> is_exiting = false;
thread_local bool is_exiting_thread = false;
std::atomic<int> threads_in_calls = 0;
/// How many `InCall`s this thread has.
thread_local int depth = 0;

bool has_to_stop() { return is_exiting && !is_exiting_thread; }

/// Call it without the GIL.
[[noreturn]] void stop_for_good() {
  --threads_in_calls;
  while (true) std::this_thread::sleep_for(1h);
}

void stop_if_exiting() {
  if (!has_to_stop()) return;
  PyEval_SaveThread();
  stop_for_good();
}

void await_daemon_threads() {
  is_exiting = is_exiting_thread = true;
  const nb::gil_scoped_release unlocked;
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait;
  while (threads_in_calls > 0 && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
  }
}

}  // namespace

InCall::InCall() {
  if (depth++ == 0) ++threads_in_calls;
  stop_if_exiting();
}

InCall::~InCall() {
  stop_if_exiting();
  if (--depth == 0) --threads_in_calls;
}

WithoutGil::~WithoutGil() {
  if (has_to_stop()) stop_for_good();
  PyEval_RestoreThread(state_);
}

void check_interrupt() {
  if (has_to_stop()) throw std::runtime_error("the interpreter is exiting");
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void register_exit_handler() {
  // Other handlers may still join threads that call Foveal. `atexit` drops its handlers' arguments
  // after all have run, so the wait is in an argument's destructor.
  static bool has_run = false;
  const nb::capsule last_act(&has_run, [](void*) noexcept {
    if (has_run) await_daemon_threads();
  });
  const auto handler = nb::cpp_function([](nb::handle) { has_run = true; });
  nb::module_::import_("atexit").attr("register")(handler, last_act);
  // A daemon thread's frames hold their objects for good, which nanobind would report as leaks.
  nb::set_leak_warnings(false);
  after_fork_in_child([] { threads_in_calls = depth > 0 ? 1 : 0; });
}

}  // namespace foveal::python
