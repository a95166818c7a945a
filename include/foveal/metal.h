/* Calling Foveal inside a Metal command buffer, from C, C++ or Objective-C.
 * See docs/backends/metal.md. */
#ifndef FOVEAL_METAL_H
#define FOVEAL_METAL_H

#include <stddef.h>

/* What a context's `stream` points to on Metal. It is read during the call only.
 *
 * A tensor's `data` is its buffer's `gpuAddress` plus an offset in bytes. */
typedef struct foveal_metal_stream {
  /* The MTLCommandBuffer to encode into. It has no open encoder, and the caller commits it. */
  void* command_buffer;
  /* Each MTLBuffer that holds a tensor of the call or its workspace. */
  void* const* buffers;
  size_t buffer_count;
} foveal_metal_stream;

#endif /* FOVEAL_METAL_H */
