#include "step.hpp"

#include "errors.hpp"

namespace foveal::python {
namespace {

nb::object version_of(nb::handle array) { return nb::getattr(array, "_version", nb::none()); }

}  // namespace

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
  std::size_t bytes = kKinds * Step::bytes(batch);
  for (const HeldMask& mask : masks_) bytes += Step::mask_bytes(mask.tensor);
  const auto least_words = static_cast<std::int64_t>(bytes / sizeof(std::int32_t));
  const bool is_new = !step_ || least_words > memory_.shape[0];
  if (is_new) {
    const std::int64_t words = std::max(least_words, 2 * memory_.shape[0]);
    const Result memory = request.arrays.allocate(DType::i32, std::array{words});
    arrays_.push_back(memory.array);
    memory_ = memory.tensor;
    step_.emplace(std::span(static_cast<std::byte*>(memory_.data), words * sizeof(std::int32_t)));
  }
  for (HeldMask& mask : masks_) {
    nb::object version = version_of(mask.array);
    if (is_new || !version.equal(mask.version)) step_->hold(mask.tensor);
    mask.version = std::move(version);
  }
  return &*step_;
}

void OwnedStep::hold(nb::handle mask) {
  Arrays arrays;
  const Tensor tensor = arrays.view({"mask", "bool, f32, f16 or bf16"}, mask);
  // This also checks the array, on every device.
  Step::mask_bytes(tensor);
  // A write that nothing counts would leave the layers with the old mask.
  if (tensor.device.kind == DeviceKind::cpu || version_of(mask).is_none()) return;
  std::erase_if(masks_, [&](const HeldMask& held) { return held.tensor.data == tensor.data; });
  masks_.push_back({nb::borrow(mask), arrays.kept(), tensor, version_of(mask)});
  if (step_) step_->hold(tensor);
}

void OwnedStep::reset() {
  masks_.clear();
  if (step_) step_->reset();
}

void define_step(nb::module_& module) {
  nb::class_<OwnedStep>(module, "Step",
                        "Lets the layers of one model step share their schedule, as `step=`.")
      .def(nb::init<>())
      .def("hold", &OwnedStep::hold)
      .def("reset", &OwnedStep::reset,
           "A hint that the lengths have changed. Without it calls are right, but may be slower.");
}

}  // namespace foveal::python
