// foveal.Step: a step that takes its memory from the allocator of its calls' arrays.
#pragma once

#include "options.hpp"

namespace foveal::python {

class OwnedStep {
 public:
  OwnedStep() = default;
  OwnedStep(const OwnedStep&) = delete;
  OwnedStep& operator=(const OwnedStep&) = delete;

  /// The step for a call, with room for its batch and the masks. Null on the host, where nothing is
  /// scheduled.
  Step* prepare(Request& request);
  void hold(nb::handle mask);
  void reset();

 private:
  struct HeldMask {
    nb::object array;
    /// Its memory, so that no other array gets the address.
    std::vector<nb::object> kept;
    Tensor tensor;
    /// PyTorch's count of the writes to it.
    nb::object version;
  };

  std::vector<HeldMask> masks_;
  std::optional<Step> step_;
  Tensor memory_;
  /// Outgrown memory stays too: queued work or a captured graph may still read it.
  std::vector<nb::object> arrays_;
};

void define_step(nb::module_& module);

}  // namespace foveal::python
