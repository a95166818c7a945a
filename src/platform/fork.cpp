#include "platform/fork.hpp"

#ifdef _WIN32
#include <process.h>
#else
#include <pthread.h>
#include <unistd.h>
#endif

namespace foveal::platform {

#ifdef _WIN32
void after_fork_in_child(void (* /*action*/)()) {}
int process_id() { return _getpid(); }
#else
void after_fork_in_child(void (*action)()) { pthread_atfork(nullptr, nullptr, action); }
int process_id() { return getpid(); }
#endif

}  // namespace foveal::platform
