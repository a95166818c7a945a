#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "foveal/tensor.hpp"

namespace foveal {

/// Lets the layers of one model step share their schedule. On a GPU a call on many or long
/// sequences first balances its work from the lengths. Among the calls that name the same step in
/// their `Context`, only the first of each kind does: the same lengths and offsets arrays, shapes,
/// window and stream. Calls that differ only in their addresses share the choice of a route too.
/// Only shared prefixes change a result's last bits. Use a step from one thread at a time.
class FOVEAL_API Step {
 public:
  /// The memory that one kind of call takes with `batch` sequences.
  static std::size_t bytes(std::int64_t batch);
  /// The further memory that one kind of call takes for a mask that the step holds.
  static std::size_t mask_bytes(const Tensor& mask);

  /// `memory` is on the calls' device. The caller keeps it until their work is done. Calls that
  /// find it full schedule for themselves.
  explicit Step(std::span<std::byte> memory);
  ~Step();
  Step(Step&&) noexcept;
  Step& operator=(Step&&) noexcept;

  /// Says that a dense `mask` or `bias` stays as it is until `reset`, or until it is held again.
  /// Among the calls that name it, only the first of each kind then sorts its blocks.
  void hold(const Tensor& mask);

  /// A hint that the lengths have changed, so the next call balances its work anew. Without it
  /// calls may be slower, and are still right. It lets go of the masks. The memory is reused, so on
  /// another stream the next step must wait for this one's work.
  void reset();

  struct State;
  [[nodiscard]] State& state() { return *state_; }

 private:
  std::unique_ptr<State> state_;
};

}  // namespace foveal
