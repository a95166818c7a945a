#pragma once

#include <cstddef>
#include <cstdint>

namespace foveal {

inline constexpr size_t kWorkspaceAlignment = 256;

/// Hands out consecutive, aligned pieces of a workspace. Without memory it only counts them, so one
/// function both sizes a workspace and lays it out.
class Arena {
 public:
  /// `alignment` is a power of two.
  explicit Arena(std::byte* memory = nullptr, size_t alignment = kWorkspaceAlignment)
      : start_(reinterpret_cast<std::uintptr_t>(memory)), alignment_(alignment) {}

  template <class T = std::byte>
  T* take(size_t count) {
    std::byte* piece = rest();
    used_ += (count * sizeof(T) + alignment_ - 1) & -alignment_;
    return reinterpret_cast<T*>(piece);
  }
  /// Where the next piece would start.
  [[nodiscard]] std::byte* rest() const { return reinterpret_cast<std::byte*>(start_ + used_); }
  [[nodiscard]] size_t used() const { return used_; }

 private:
  std::uintptr_t start_;
  size_t alignment_;
  size_t used_ = 0;
};

}  // namespace foveal
