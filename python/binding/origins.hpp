// What Foveal knows of the quantized arrays that it has made. A `Quantized` only wraps arrays, and
// callers slice them and wrap them again, so this knowledge goes by address and lasts as long as
// the arrays do. All of it is guarded by the GIL.
#pragma once

#include "arrays.hpp"

namespace foveal::python {

/// Notes a new `Quantized`, whose arrays are `cache`. `is_fitted` says that Foveal chose its fp8
/// scales or its global scale.
void note_origin(nb::handle quantized, const Cache& cache, bool is_fitted);

/// Refuses a wrapping of Foveal's own data that would read other numbers than were stored.
void check_wrapping(std::string_view name, const Cache& cache);

/// Whether its tokens share scales that Foveal fitted to the data that it was made from.
bool has_fitted_scales(const Cache& cache);

/// Notes that a graph holds the address of its scales, which then cannot be replaced.
void note_capture(const Cache& cache);

/// Whether it is the very object that got those scales, in fp8, so that they can be replaced.
bool can_replace_scales(nb::handle quantized, const Cache& cache);

/// Gives it `scales` in place of the fitted ones, which no wrapping of its data may use afterwards.
void replace_scales(nb::handle quantized, const Cache& cache, nb::handle scales);

}  // namespace foveal::python
