// The part of hipBLASLt's binary interface that Foveal calls, so that building needs no headers.
#pragma once

#include "decomposed/lt_library.hpp"

namespace foveal::decomposed {

struct HipblasLt {
  using Status = uint32_t;
  using Enumerator = uint32_t;
  using Handle = void*;
  using Product = struct HipProduct*;
  using Layout = struct HipLayout*;
  using Preference = struct HipPreference*;
  using Stream = void*;

  struct Algo {
    uint8_t data[16];
    size_t max_workspace_bytes;
  };
  struct Result {
    Algo algo;
    size_t workspaceSize;
    Status state;
    float wavesCount;
    int reserved[4];
  };

  static constexpr std::string_view kName = "hipBLASLt";
  /// 0.10, of ROCm 6.3. Early versions had other structs and constants.
  static constexpr int kOldestVersion = 1000;
  /// Its split sums meet in a buffer of the handle's, and it exits if it cannot allocate that.
  static constexpr bool kHandleHoldsMemory = true;
  static constexpr Status kSuccess = 0;
  static constexpr Status kOutOfMemory = 2;
  static constexpr Enumerator kF32 = 0;
  static constexpr Enumerator kF16 = 2;
  static constexpr Enumerator kBf16 = 14;
  static constexpr Enumerator kSumInF32 = 2;
  static constexpr Enumerator kTranspose = 112;
  static constexpr Enumerator kOperationOnA = 0;
  static constexpr Enumerator kBatchCount = 0;
  static constexpr Enumerator kBatchStride = 1;
  static constexpr Enumerator kMostWorkspace = 1;
  static constexpr std::array<std::pair<Enumerator, uint32_t>, 0> kPreferences{};

  template <class Object>
  using Setter = Status (*)(Object, Enumerator attribute, const void* value, size_t bytes);

  platform::SharedLibrary library;
  Status (*get_version)(Handle, int*) = library["hipblasLtGetVersion"];
  Status (*create)(Handle*) = library["hipblasLtCreate"];
  Status (*create_product)(Product*, Enumerator compute,
                           Enumerator scale) = library["hipblasLtMatmulDescCreate"];
  Setter<Product> set_product = library["hipblasLtMatmulDescSetAttribute"];
  Status (*destroy_product)(Product) = library["hipblasLtMatmulDescDestroy"];
  Status (*create_layout)(Layout*, Enumerator type, uint64_t rows, uint64_t columns,
                          int64_t column_stride) = library["hipblasLtMatrixLayoutCreate"];
  Setter<Layout> set_layout = library["hipblasLtMatrixLayoutSetAttribute"];
  Status (*destroy_layout)(Layout) = library["hipblasLtMatrixLayoutDestroy"];
  Status (*create_preference)(Preference*) = library["hipblasLtMatmulPreferenceCreate"];
  Setter<Preference> set_preference = library["hipblasLtMatmulPreferenceSetAttribute"];
  Status (*destroy_preference)(Preference) = library["hipblasLtMatmulPreferenceDestroy"];
  Status (*heuristic)(Handle, Product, Layout a, Layout b, Layout c, Layout d, Preference,
                      int wanted, Result*, int* count) = library["hipblasLtMatmulAlgoGetHeuristic"];
  Status (*multiply)(Handle, Product, const void* alpha, const void* a, Layout, const void* b,
                     Layout, const void* beta, const void* c, Layout, void* d, Layout, const Algo*,
                     void* workspace, size_t bytes, Stream) = library["hipblasLtMatmul"];

  [[nodiscard]] int version(Handle handle) const {
    int number = 0;
    get_version(handle, &number);
    return number;
  }
};

}  // namespace foveal::decomposed
