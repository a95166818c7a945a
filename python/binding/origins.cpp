#include "origins.hpp"

#include <map>
#include <tuple>

#include "errors.hpp"

namespace foveal::python {
namespace {

using Address = std::tuple<DeviceKind, int, std::uintptr_t>;

Address address_of(const Tensor& t, std::int64_t offset = 0) {
  return {t.device.kind, t.device.index, reinterpret_cast<std::uintptr_t>(t.data) + offset};
}

std::int64_t bytes_of(const Tensor& t) {
  const std::int64_t channels = t.rank == 0 ? 1 : t.sizes().back();
  return t.elements() == 0 ? 0 : t.elements() / channels * row_bytes(t.dtype, channels);
}

/// Whether `view` starts within the row-major `whole`.
bool is_within(const Tensor& view, const Tensor& whole) {
  return address_of(whole) <= address_of(view) &&
         address_of(view) < address_of(whole, bytes_of(whole));
}

/// A value for each of some row-major arrays, until the array is gone.
template <class Value>
class ArrayMap {
 public:
  void put(nb::handle array, const Tensor& tensor, Value value) {
    if (bytes_of(tensor) == 0) return;
    const Address start = address_of(tensor);
    const auto forget = [this, start](nb::handle) { entries_.extract(start); };
    nb::object watch = nb::steal(PyWeakref_NewRef(array.ptr(), nb::cpp_function(forget).ptr()));
    // Not every type has weak references.
    if (!watch) return PyErr_Clear();
    // Dropping an entry can run `forget` for others, so none is dropped in the midst of a change.
    const auto replaced = entries_.extract(start);
    entries_.emplace(start, Entry{tensor, std::move(value), std::move(watch)});
  }

  /// The value of the array that `view` is part of, or null.
  Value* find(const Tensor& view) {
    const auto after = entries_.upper_bound(address_of(view));
    if (after == entries_.begin()) return nullptr;
    Entry& entry = std::prev(after)->second;
    return is_within(view, entry.tensor) ? &entry.value : nullptr;
  }

 private:
  struct Entry {
    Tensor tensor;
    Value value;
    nb::object watch;
  };

  std::map<Address, Entry> entries_;
};

struct Origin {
  Cache cache;
  bool is_fitted = false;
  /// A weak reference to the `Quantized`.
  nb::object owner;
  /// The fitted scales once they are replaced. They are kept, or others could get their address.
  nb::object replaced_scales{};
  bool is_captured = false;
};

// Never destroyed: they outlive the interpreter.
ArrayMap<Origin>& origins = *new ArrayMap<Origin>;
/// Has the scales that Foveal fitted and that tokens share.
ArrayMap<bool>& fitted_scales = *new ArrayMap<bool>;
/// Has the data that each array of swizzled scales was made for.
ArrayMap<Tensor>& swizzled_data = *new ArrayMap<Tensor>;

Origin* origin_of(const Cache& cache) {
  Origin* origin = origins.find(cache.data);
  return origin != nullptr && origin->cache.data.dtype == cache.data.dtype ? origin : nullptr;
}

/// The scales that Foveal fits unless the caller gives them.
const std::optional<Tensor>& fittable(const Cache& cache) {
  return cache.data.dtype == DType::fp8 ? cache.scales : cache.global_scale;
}

const char* fittable_name(const Cache& cache) {
  return cache.data.dtype == DType::fp8 ? "scales" : "global_scale";
}

/// Whether `view` is the first rows of the row-major `whole`, with a row for each token.
bool has_first_rows(const Tensor& view, const Tensor& whole) {
  if (view.data != whole.data || view.rank < 3) return false;
  const Tensor dense = Tensor::contiguous(view.data, view.dtype, view.sizes());
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] != dense.strides[axis]) return false;
  }
  return dense.strides[view.rank - 3] == whole.strides[whole.rank - 3];
}

bool is_swizzled(const Cache& cache) {
  return cache.data.dtype == DType::nvfp4 && cache.data.rank > 2 && cache.scales &&
         cache.scales->rank == 1;
}

/// A copy does not show which rows it was made of, so it has to have them all.
bool lacks_swizzled_rows(const Cache& cache) {
  const Tensor* made = is_swizzled(cache) ? swizzled_data.find(*cache.scales) : nullptr;
  if (made == nullptr) return false;
  return is_within(cache.data, *made) ? !has_first_rows(cache.data, *made)
                                      : cache.data.elements() < made->elements();
}

}  // namespace

void note_origin(nb::handle quantized, const Cache& cache, bool is_fitted) {
  if (cache.data.dtype != DType::fp8 && cache.data.dtype != DType::nvfp4) return;
  origins.put(quantized.attr("data"), cache.data, {cache, is_fitted, nb::weakref(quantized)});
  if (is_swizzled(cache)) swizzled_data.put(quantized.attr("scales"), *cache.scales, cache.data);
  // Scales with an entry for each token have all the data's axes.
  if (is_fitted && fittable(cache)->rank < cache.data.rank) {
    fitted_scales.put(quantized.attr(fittable_name(cache)), *fittable(cache), true);
  }
}

void check_wrapping(std::string_view name, const Cache& cache) {
  if (lacks_swizzled_rows(cache)) {
    refuse(PyExc_ValueError,
           "{} is a slice, expected all the rows that its swizzled scales were made for: pass it "
           "whole with kv_lengths, or use plain scales",
           name);
  }
  const Origin* origin = origin_of(cache);
  if (origin == nullptr) return;
  const Cache& made = origin->cache;
  if (origin->is_fitted && !fittable(cache)) {
    refuse(PyExc_ValueError, "{} has no {}, expected the {} that its data was quantized with", name,
           fittable_name(cache), fittable_name(cache));
  }
  if (!cache.scales || !made.scales || !is_within(*cache.scales, *made.scales)) return;
  if (origin->replaced_scales) {
    refuse(PyExc_ValueError,
           "{} has the scales that its cache had before append gave it one for each token, "
           "expected a slice of the new ones: wrap it again",
           name);
  }
}

bool has_fitted_scales(const Cache& cache) {
  if (!fittable(cache) || fitted_scales.find(*fittable(cache)) == nullptr) return false;
  // What was fitted to a sample becomes the caller's own by being passed to `quantize`.
  const Origin* origin = origin_of(cache);
  return origin == nullptr || origin->is_fitted;
}

void note_capture(const Cache& cache) {
  if (Origin* origin = origin_of(cache)) origin->is_captured = true;
}

bool can_replace_scales(nb::handle quantized, const Cache& cache) {
  const Origin* origin = origin_of(cache);
  return cache.data.dtype == DType::fp8 && has_fitted_scales(cache) && origin != nullptr &&
         origin->owner().is(quantized) && !origin->is_captured;
}

void replace_scales(nb::handle quantized, const Cache& cache, nb::handle scales) {
  Origin& origin = *origin_of(cache);
  // Another thread may have been quicker.
  if (origin.replaced_scales) return;
  origin.replaced_scales = quantized.attr("scales");
  // As `object.__setattr__` does, since the class is frozen.
  if (PyObject_GenericSetAttr(quantized.ptr(), nb::str("scales").ptr(), scales.ptr()) != 0) {
    throw nb::python_error();
  }
}

}  // namespace foveal::python
