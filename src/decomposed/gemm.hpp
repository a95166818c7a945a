// What the decomposed route needs of a vendor's GEMM library.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "core/portable.hpp"
#include "foveal/tensor.hpp"

namespace foveal::decomposed {

/// Every address, column and batch stride given to a library is a multiple of this many bytes.
inline constexpr int kGemmAlignment = 16;
inline constexpr int kMostCandidates = 60;
inline constexpr size_t kMostGemmWorkspace = size_t{32} << 20;

/// In elements.
struct Strides {
  int64_t column = 0;
  int64_t batch = 0;

  auto operator<=>(const Strides&) const = default;
};

/// `batch` column-major products D[m, n] = A[m, k] B[k, n], summed in f32.
struct GemmShape {
  DType input = DType::f32;
  DType output = DType::f32;
  /// Whether A is stored as [k, m].
  bool transposes_a = false;
  int m = 0;
  int n = 0;
  int k = 0;
  int batch = 1;
  Strides a;
  Strides b;
  Strides d;

  auto operator<=>(const GemmShape&) const = default;
};

/// D = alpha A B + beta D.
struct Gemm {
  GemmShape shape;
  const std::byte* a = nullptr;
  const std::byte* b = nullptr;
  std::byte* d = nullptr;
  float alpha = 1;
  float beta = 0;
};

struct Algorithm {
  /// The library's own description, which only that version of it understands.
  std::array<uint64_t, 8> words{};
  size_t workspace_bytes = 0;
};

/// Where work goes. Its device is the thread's current one.
struct Queue {
  Device device;
  void* stream = nullptr;
  bool is_capturing = false;
};

class GemmLibrary {
 public:
  virtual ~GemmLibrary() = default;

  [[nodiscard]] virtual std::string name_and_version(const Queue&) const = 0;
  /// Up to `kMostCandidates`, the library's own pick first. Empty if it lacks such a GEMM.
  [[nodiscard]] virtual std::vector<Algorithm> candidates(const GemmShape&, const Queue&) const = 0;
  /// Throws if the library refuses.
  virtual void multiply(const Gemm&, const Algorithm&, std::byte* workspace,
                        const Queue&) const = 0;
};

/// These load the library, and throw with the loader's reason if they cannot.
std::unique_ptr<GemmLibrary> open_cublaslt();
std::unique_ptr<GemmLibrary> open_hipblaslt(const char* file);

}  // namespace foveal::decomposed
