#include "core/step.hpp"

#include "core/argument.hpp"
#include "core/backend.hpp"
#include "core/fail.hpp"

namespace foveal {
namespace {

Step::State::HeldMask read_mask(const Tensor& mask) {
  const Argument given("mask", mask, mask.device);
  given.expect_dtype({DType::boolean, DType::f32, DType::f16, DType::bf16});
  Step::State::HeldMask held{mask.device, given.view<4>(), {}};
  for (int axis = 0; axis < 4; ++axis) {
    held.shape[axis] = held.view.strides[axis] == 0 ? 1 : given.size(axis - 4);
  }
  return held;
}

}  // namespace

size_t Step::bytes(int64_t batch) {
  constexpr size_t kBytesPerSequence = 64;
  if (batch < 0 || batch > kMaxCount) bad_value("batch is {}, expected 0 to {}", batch, kMaxCount);
  return 2 * (10 * kWorkspaceAlignment + batch * kBytesPerSequence);
}

size_t Step::mask_bytes(const Tensor& mask) {
  // For a group of keys: a row's bits with its share of the lists, and the lists of few rows.
  constexpr size_t kGroupKeys = 128;
  constexpr size_t kBytesPerRow = 24;
  constexpr size_t kBytesPerPlane = 256;
  const auto [sequences, heads, queries, keys] = read_mask(mask).shape;
  const size_t groups = size_t{1} * sequences * heads * (keys / kGroupKeys + 1);
  return 2 * (8 * kWorkspaceAlignment + groups * (kBytesPerPlane + queries * kBytesPerRow));
}

Step::Step(std::span<std::byte> memory) : state_(std::make_unique<State>(State{memory})) {}
Step::~Step() = default;
Step::Step(Step&&) noexcept = default;
Step& Step::operator=(Step&&) noexcept = default;

void Step::hold(const Tensor& mask) { state_->masks.push_back(read_mask(mask)); }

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

std::optional<int> Step::State::hold_of(const Problem& p, const View<4>& array) const {
  const int extents[] = {p.batch, p.heads, p.max_queries, p.max_keys};
  for (int n = static_cast<int>(masks.size()) - 1; n >= 0; --n) {
    const auto& [device, view, shape] = masks[n];
    if (device != p.device || view.data != array.data) continue;
    bool covers = view.dtype == array.dtype;
    for (int axis = 0; axis < 4; ++axis) {
      covers &= array.strides[axis] == 0 ||
                (array.strides[axis] == view.strides[axis] && extents[axis] <= shape[axis]);
    }
    return covers ? std::optional(n) : std::nullopt;
  }
  return std::nullopt;
}

}  // namespace foveal
