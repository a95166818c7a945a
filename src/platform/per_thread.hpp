// Use this in place of a `thread_local` that has a destructor.
#pragma once

#include <utility>

#ifdef __MINGW32__
#include <cxxabi.h>
#endif

namespace foveal::platform {

/// The calling thread's own `T`, which is destroyed when the thread ends.
template <class T>
T& per_thread() {
#ifdef __MINGW32__
  // MinGW frees a thread's variables before it runs their destructors.
  thread_local T* const value = [] {
    T* made = new T{};
    abi::__cxa_thread_atexit([](void* ended) { delete static_cast<T*>(ended); }, made, nullptr);
    return made;
  }();
  return *value;
#else
  // Other destructors and exit handlers may run after this one, and then get a new value.
  thread_local T* value = nullptr;
  struct Owner {
    ~Owner() { delete std::exchange(value, nullptr); }
  };
  thread_local const Owner owner;
  if (value == nullptr) value = new T{};
  return *value;
#endif
}

}  // namespace foveal::platform
