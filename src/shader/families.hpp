// The kinds of GPU that the shared kernels are built for. Each agrees with its back end's matrices
// and list of kernels, or the conformance suite fails on its model.
#pragma once

namespace foveal::shader {

struct Family {
  int lanes;
  int side;  ///< Of a matrix.
  bool transposes_values;
  int shared_bytes;
  /// The widest heads whose queries stay in registers, with 16-bit and with f32 operands.
  int widest;
  int widest_f32;
  /// Whether f32 queries multiply f16 keys as they are.
  bool mixes_types;
  /// Guesses for one processor, which only rank routes: FLOP/s in 16 bits and in f32, and bytes/s.
  double rate;
  double f32_rate;
  double memory_rate;
};

inline constexpr Family kApple{32, 8, false, 32 << 10, 256, 256, true, 2e11, 2e11, 1e10};
inline constexpr Family kRdna3{32, 16, true, 64 << 10, 128, 0, false, 8e11, 8e10, 1e10};
inline constexpr Family kRdna4{32, 16, true, 64 << 10, 128, 0, false, 2e12, 8e10, 2e10};
inline constexpr Family kCdna3{64, 16, true, 64 << 10, 256, 128, false, 1e12, 2e11, 1e10};

}  // namespace foveal::shader
