// A library for the tests to load.
#include "foveal/export.h"

extern "C" FOVEAL_API int foveal_count_calls() {
  static int calls = 0;
  return ++calls;
}
