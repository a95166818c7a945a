#include <cublasLt.h>

#include "decomposed/lt_library.hpp"

namespace foveal::decomposed {
namespace {

#define FOVEAL_LOAD(member, function) decltype(&(function)) member = library[#function]

struct CublasLt {
  using Status = cublasStatus_t;
  using Handle = cublasLtHandle_t;
  using Product = cublasLtMatmulDesc_t;
  using Layout = cublasLtMatrixLayout_t;
  using Preference = cublasLtMatmulPreference_t;
  using Result = cublasLtMatmulHeuristicResult_t;
  using Stream = cudaStream_t;

  static constexpr std::string_view kName = "cuBLASLt";
  static constexpr size_t kOldestVersion = 120000;
  static constexpr bool kHandleHoldsMemory = false;
  static constexpr auto kSuccess = CUBLAS_STATUS_SUCCESS;
  static constexpr auto kOutOfMemory = CUBLAS_STATUS_ALLOC_FAILED;
  static constexpr auto kF32 = CUDA_R_32F;
  static constexpr auto kF16 = CUDA_R_16F;
  static constexpr auto kBf16 = CUDA_R_16BF;
  static constexpr auto kSumInF32 = CUBLAS_COMPUTE_32F;
  static constexpr auto kTranspose = CUBLAS_OP_T;
  static constexpr auto kOperationOnA = CUBLASLT_MATMUL_DESC_TRANSA;
  static constexpr auto kBatchCount = CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT;
  static constexpr auto kBatchStride = CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET;
  static constexpr auto kMostWorkspace = CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
  /// Left alone, it assumes 256-byte alignment and may add split sums in the output's type.
  static constexpr std::pair<cublasLtMatmulPreferenceAttributes_t, uint32_t> kPreferences[] = {
      {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE},
      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, kGemmAlignment},
      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, kGemmAlignment},
      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, kGemmAlignment},
      {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, kGemmAlignment}};

  platform::SharedLibrary library;
  FOVEAL_LOAD(get_version, cublasLtGetVersion);
  FOVEAL_LOAD(create, cublasLtCreate);
  FOVEAL_LOAD(create_product, cublasLtMatmulDescCreate);
  FOVEAL_LOAD(set_product, cublasLtMatmulDescSetAttribute);
  FOVEAL_LOAD(destroy_product, cublasLtMatmulDescDestroy);
  FOVEAL_LOAD(create_layout, cublasLtMatrixLayoutCreate);
  FOVEAL_LOAD(set_layout, cublasLtMatrixLayoutSetAttribute);
  FOVEAL_LOAD(destroy_layout, cublasLtMatrixLayoutDestroy);
  FOVEAL_LOAD(create_preference, cublasLtMatmulPreferenceCreate);
  FOVEAL_LOAD(set_preference, cublasLtMatmulPreferenceSetAttribute);
  FOVEAL_LOAD(destroy_preference, cublasLtMatmulPreferenceDestroy);
  FOVEAL_LOAD(heuristic, cublasLtMatmulAlgoGetHeuristic);
  FOVEAL_LOAD(multiply, cublasLtMatmul);

  [[nodiscard]] size_t version(Handle /*handle*/) const { return get_version(); }
};

}  // namespace

std::unique_ptr<GemmLibrary> open_cublaslt() {
  // The process's PyTorch may be for another CUDA than this build, and these functions are the
  // same.
  std::string file = fmt::format("libcublasLt.so.{}", CUBLAS_VER_MAJOR);
  if (platform::SharedLibrary(file).failure()) {
    for (const char* other : {"libcublasLt.so.13", "libcublasLt.so.12"}) {
      if (!platform::SharedLibrary(other).failure()) file = other;
    }
  }
  return std::make_unique<LtLibrary<CublasLt>>(file.c_str());
}

}  // namespace foveal::decomposed
