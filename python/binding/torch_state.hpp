// What an eager call has to know of PyTorch, which is reached only through its Python module.
#pragma once

#include <algorithm>
#include <bit>

#include "arrays.hpp"
#include "openmp.hpp"

namespace foveal::python {

inline nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }
inline bool is_true(nb::handle value) { return PyObject_IsTrue(value.ptr()) == 1; }

/// False if `read` refuses its arguments. The Python adapter then serves them or words the error.
template <class Read>
bool accepts(const Read& read) {
  try {
    return read();
  } catch (const Error&) {
    return false;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError) && !error.matches(PyExc_ValueError)) throw;
    return false;
  }
}

class TorchState {
 public:
  using Tensors = std::initializer_list<nb::handle>;

  /// `parallel` is the address of PyTorch's `GOMP_parallel`, or 0.
  TorchState(nb::handle torch, std::uintptr_t parallel)
      : tensor_type_(torch.attr("Tensor")),
        parameter_type_(torch.attr("nn").attr("Parameter")),
        is_grad_enabled_(torch.attr("is_grad_enabled")),
        is_autocast_enabled_(torch.attr("_C").attr("_is_any_autocast_enabled")),
        get_autocast_dtype_(torch.attr("get_autocast_dtype")),
        get_num_threads_(torch.attr("get_num_threads")),
        forward_ad_(torch.attr("autograd").attr("forward_ad")),
        parallel_(std::bit_cast<OpenMpPool::Parallel>(parallel)) {
    for (const char* name :
         {"_is_tracing", "_len_torch_dispatch_stack", "_are_functorch_transforms_active"}) {
      interceptors_.emplace_back(torch.attr("_C").attr(name));
    }
  }

  /// Whether it is no subclass, and its memory holds its values.
  [[nodiscard]] bool is_plain(nb::handle x) const {
    return (x.type().is(tensor_type_) || x.type().is(parameter_type_)) &&
           x.attr(is_neg_)().is(Py_False);
  }

  /// Whether the dispatcher would only pass these on, apart from autograd and autocast. Any of them
  /// may be None.
  [[nodiscard]] bool passes(Tensors tensors) const {
    return std::ranges::all_of(tensors, [&](nb::handle x) { return x.is_none() || is_plain(x); }) &&
           nb::cast<int>(nb::getattr(forward_ad_, current_level_)) < 0 &&
           std::ranges::none_of(interceptors_, [](nb::handle is_on) { return is_true(is_on()); });
  }

  [[nodiscard]] bool is_grad_enabled() const { return is_true(is_grad_enabled_()); }

  /// Whether a call on these is recorded for a backward pass.
  [[nodiscard]] bool trains(Tensors tensors) const {
    const auto requires_grad = [&](nb::handle x) {
      return !x.is_none() && nb::getattr(x, requires_grad_).is(Py_True);
    };
    return std::ranges::any_of(tensors, requires_grad) && is_grad_enabled();
  }

  [[nodiscard]] bool is_autocast_enabled() const { return is_true(is_autocast_enabled_()); }

  /// Whether autocast may give a tensor another dtype.
  [[nodiscard]] bool casts(nb::handle x, Device device) const {
    return is_autocast_enabled() && !x.attr("dtype").is(get_autocast_dtype_(
                                        device.kind == DeviceKind::cpu ? "cpu" : "cuda"));
  }

  /// PyTorch's threads, for a call on that device.
  class Threads {
   public:
    Threads(const TorchState& torch, Device device) {
      if (device.kind != DeviceKind::cpu || torch.parallel_ == nullptr) return;
      pool_.emplace(torch.parallel_, nb::cast<int>(torch.get_num_threads_()));
    }

    ThreadPool* pool() { return pool_ ? pool_->if_usable() : nullptr; }

   private:
    std::optional<OpenMpPool> pool_;
  };

  /// `arrays.run(work)` on those.
  template <class Work>
  void run(Arrays& arrays, Device device, const Work& work) const {
    Threads threads(*this, device);
    arrays.run([&](Context& context) {
      context.threads = threads.pool();
      work(context);
    });
  }

 private:
  nb::object tensor_type_;
  nb::object parameter_type_;
  nb::object is_grad_enabled_;
  nb::object is_autocast_enabled_;
  nb::object get_autocast_dtype_;
  nb::object get_num_threads_;
  nb::object forward_ad_;
  /// Each tells whether something wants to see PyTorch's operators.
  std::vector<nb::object> interceptors_;
  OpenMpPool::Parallel parallel_;
  nb::object is_neg_ = interned("is_neg");
  nb::object requires_grad_ = interned("requires_grad");
  nb::object current_level_ = interned("_current_level");
};

}  // namespace foveal::python
