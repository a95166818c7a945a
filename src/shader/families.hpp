// The kinds of GPU that the shared kernels are built for. Each agrees with its back end's matrices
// and list of kernels, or the conformance suite fails on its model.
#pragma once

namespace foveal::shader {

/// Of one processor. None is measured or fitted: they are round guesses that only rank routes.
struct Rates {
  double flops_16;
  double flops_f32;
  double bytes_per_second;
};

struct Family {
  /// The threads of a simdgroup or wave.
  int lanes;
  /// A matrix instruction multiplies `side` by `side` elements.
  int side;
  /// Whether values are staged with a row for each channel.
  bool transposes_values;
  int shared_bytes;
  /// The widest heads whose queries stay in registers, with 16-bit and with f32 operands.
  int widest;
  int widest_f32;
  /// Whether f32 queries multiply f16 keys as they are.
  bool mixes_types;
  Rates rates;
};

inline constexpr Family kApple{
    .lanes = 32,
    .side = 8,
    .transposes_values = false,
    .shared_bytes = 32 << 10,
    .widest = 256,
    .widest_f32 = 256,
    .mixes_types = true,
    .rates = {.flops_16 = 2e11, .flops_f32 = 2e11, .bytes_per_second = 1e10}};

inline constexpr Family kRdna3{
    .lanes = 32,
    .side = 16,
    .transposes_values = true,
    .shared_bytes = 64 << 10,
    .widest = 128,
    .widest_f32 = 0,
    .mixes_types = false,
    .rates = {.flops_16 = 8e11, .flops_f32 = 8e10, .bytes_per_second = 1e10}};

inline constexpr Family kRdna4{
    .lanes = 32,
    .side = 16,
    .transposes_values = true,
    .shared_bytes = 64 << 10,
    .widest = 128,
    .widest_f32 = 0,
    .mixes_types = false,
    .rates = {.flops_16 = 2e12, .flops_f32 = 8e10, .bytes_per_second = 2e10}};

inline constexpr Family kCdna3{
    .lanes = 64,
    .side = 16,
    .transposes_values = true,
    .shared_bytes = 64 << 10,
    .widest = 256,
    .widest_f32 = 128,
    .mixes_types = false,
    .rates = {.flops_16 = 1e12, .flops_f32 = 2e11, .bytes_per_second = 1e10}};

}  // namespace foveal::shader
