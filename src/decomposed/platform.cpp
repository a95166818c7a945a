#include "decomposed/platform.hpp"

#include "core/fail.hpp"

namespace foveal::decomposed {

const GemmLibrary& Platform::library() const {
  std::call_once(opened_, [this] {
    try {
      library_ = open_library();
    } catch (const Error& error) {
      why_no_library_ = error.what();
    }
  });
  if (!library_) fail(ErrorKind::unsupported, "{}", why_no_library_);
  return *library_;
}

Platform::Candidates Platform::candidates(const GemmShape& shape, const Queue& queue) const {
  // A growing KV cache keeps bringing new shapes, so the map needs a bound.
  constexpr size_t kMostShapes = 4096;
  const std::scoped_lock lock(mutex_);
  if (candidates_.size() >= kMostShapes) candidates_.clear();
  Candidates& known = candidates_[{queue.device.index, shape}];
  if (!known) known = std::make_shared<std::vector<Algorithm>>(library().candidates(shape, queue));
  return known;
}

Refusal unavailable(const Platform& platform, Device device) {
  if (Refusal reason = platform.absent(device)) return reason;
  try {
    static_cast<void>(platform.library());
    return std::nullopt;
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace foveal::decomposed
