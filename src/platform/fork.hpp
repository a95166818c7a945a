// A forked child has its parent's memory, and none of its other threads.
#pragma once

namespace foveal::platform {

/// Has every later child call `action` before its `fork` returns.
void after_fork_in_child(void (*action)());

/// Differs between a parent and its child.
int process_id();

}  // namespace foveal::platform
