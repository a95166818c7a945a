// The C++ type of a dtype's elements.
#pragma once

#include "cuda/ptx/ptx.cuh"
#include "foveal/tensor.hpp"

namespace foveal::cuda::backward {

template <DType Type>
using ElementOf = std::conditional_t<Type == DType::f32, float,
                                     std::conditional_t<Type == DType::f16, Half, BFloat>>;

/// Returns `choose(element)`.
template <class Choose>
auto with_element(DType dtype, Choose choose) {
  if (dtype == DType::f32) return choose(float{});
  return dtype == DType::f16 ? choose(Half{}) : choose(BFloat{});
}

}  // namespace foveal::cuda::backward
