// Giving up the GIL, in a way that survives the interpreter's exit.
//
// Once Python finalizes, it ends any other thread that asks for the GIL by unwinding its stack,
// which aborts the process in C++ code. So just before that, the exiting thread waits until the
// daemon threads that are in a call have stopped for good.
#pragma once

#include <nanobind/nanobind.h>

namespace foveal::python {

/// Marks a call that may give up the GIL, itself or in Python code. Make and destroy it with the
/// GIL.
class InCall {
 public:
  InCall();
  InCall(const InCall&) = delete;
  ~InCall();
};

/// Releases the GIL for its lifetime.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  InCall call_;
  PyThreadState* state_;
};

/// Runs Python's signal handlers and throws what they raise, such as `KeyboardInterrupt`. It also
/// ends a daemon thread's call at exit. Call it without the GIL.
void check_interrupt();

void register_exit_handler();

}  // namespace foveal::python
