#include "core/step.hpp"

#include "core/backend.hpp"
#include "core/fail.hpp"

namespace foveal {

size_t Step::bytes(int64_t batch) {
  constexpr size_t kBytesPerSequence = 64;
  if (batch < 0 || batch > kMaxCount) bad_value("batch is {}, expected 0 to {}", batch, kMaxCount);
  return 2 * (10 * kWorkspaceAlignment + batch * kBytesPerSequence);
}

Step::Step(std::span<std::byte> memory) : state_(std::make_unique<State>(State{memory})) {}
Step::~Step() = default;
Step::Step(Step&&) noexcept = default;
Step& Step::operator=(Step&&) noexcept = default;

void Step::reset() { *state_ = {state_->memory}; }

std::byte* Step::State::take(size_t bytes, bool is_captured) {
  const size_t half = memory.size() / 2;
  size_t& used = is_captured ? used_by_graphs : used_directly;
  void* room = memory.data() + (is_captured ? half : 0) + used;
  size_t left = half - used;
  if (std::align(kWorkspaceAlignment, bytes, room, left) == nullptr) return nullptr;
  used = half - left + bytes;
  return static_cast<std::byte*>(room);
}

}  // namespace foveal
