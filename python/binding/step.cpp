#include "step.hpp"

#include "errors.hpp"

namespace foveal::python {

Step* OwnedStep::prepare(Request& request) {
  // The schedules to leave room for: those of windowed and full layers, with a few shapes each.
  constexpr std::int64_t kKinds = 8;
  const Call& call = request.call;
  if (call.q.device.kind == DeviceKind::cpu) return nullptr;
  if (step_ && memory_.device != call.q.device) {
    refuse(PyExc_ValueError, "step has served {}, expected a step of its own for {}",
           name(memory_.device), name(call.q.device));
  }
  const std::int64_t batch = call.q_offsets ? call.q_offsets->shape[0] - 1 : call.q.shape[0];
  const auto words = static_cast<std::int64_t>(kKinds * Step::bytes(batch) / sizeof(std::int32_t));
  if (!step_ || words > memory_.shape[0]) {
    const Result memory = request.arrays.allocate(DType::i32, std::array{2 * words});
    arrays_.push_back(memory.array);
    memory_ = memory.tensor;
    step_.emplace(
        std::span(static_cast<std::byte*>(memory_.data), 2 * words * sizeof(std::int32_t)));
  }
  return &*step_;
}

void OwnedStep::reset() {
  if (step_) step_->reset();
}

void define_step(nb::module_& module) {
  nb::class_<OwnedStep>(module, "Step",
                        "Lets the layers of one model step share their schedule, as `step=`.")
      .def(nb::init<>())
      .def("reset", &OwnedStep::reset,
           "A hint that the lengths have changed. Without it calls are right, but may be slower.");
}

}  // namespace foveal::python
