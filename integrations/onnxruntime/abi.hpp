// The parts of ONNX Runtime's C ABI that the library uses. Its Python packages bring no headers,
// and the ABI only ever grows at its end, so a function keeps its place in the table.
#pragma once

#include <cstddef>
#include <cstdint>

namespace foveal::ort {

/// ONNX Runtime 1.17, which first lent its threads to custom operators.
inline constexpr std::uint32_t kApiVersion = 17;

/// Null is success.
struct Status;
struct SessionOptions;
struct Domain;
struct KernelInfo;
struct KernelContext;
struct Value;
struct TypeAndShape;

enum class Code : int { fail = 1, invalid_argument = 2, not_implemented = 9 };
enum class Presence : int { required = 0, optional = 1 };
/// ONNX's `TensorProto.DataType`.
enum class Element : int { any = 0, f32 = 1, i32 = 6, i64 = 7, boolean = 9, f16 = 10, bf16 = 16 };

/// A table of function pointers.
struct Api;

struct ApiBase {
  const Api* (*get_api)(std::uint32_t version);
};

struct CustomOp {
  std::uint32_t version = kApiVersion;
  void* create_without_status = nullptr;
  const char* (*name)(const CustomOp*) = nullptr;
  const char* (*provider)(const CustomOp*) = nullptr;
  Element (*input_type)(const CustomOp*, std::size_t) = nullptr;
  std::size_t (*input_count)(const CustomOp*) = nullptr;
  Element (*output_type)(const CustomOp*, std::size_t) = nullptr;
  std::size_t (*output_count)(const CustomOp*) = nullptr;
  void* compute_without_status = nullptr;
  void (*destroy)(void* kernel) = nullptr;
  Presence (*input_presence)(const CustomOp*, std::size_t) = nullptr;
  Presence (*output_presence)(const CustomOp*, std::size_t) = nullptr;
  int (*input_memory)(const CustomOp*, std::size_t) = nullptr;
  void* for_variadic_operands[4] = {};
  Status* (*create)(const CustomOp*, const Api*, const KernelInfo*, void** kernel) = nullptr;
  Status* (*compute)(void* kernel, KernelContext*) = nullptr;
  void* infer_shapes = nullptr;
  int (*first_opset)(const CustomOp*) = nullptr;
  void* last_opset = nullptr;
};

/// The function at a place in the table.
template <int Place, class Result, class... Arguments>
struct Function {
  Result operator()(const Api* api, Arguments... arguments) const {
    return reinterpret_cast<Result (*const*)(Arguments...)>(api)[Place](arguments...);
  }
};

// These have the names that ONNX Runtime gives them.
// clang-format off
inline constexpr Function<0, Status*, Code, const char*> CreateStatus;
inline constexpr Function<2, const char*, const Status*> GetErrorMessage;
inline constexpr Function<26, Status*, const char*, Domain**> CreateCustomOpDomain;
inline constexpr Function<27, Status*, Domain*, const CustomOp*> CustomOpDomain_Add;
inline constexpr Function<28, Status*, SessionOptions*, Domain*> AddCustomOpDomain;
inline constexpr Function<51, Status*, const Value*, void**> GetTensorMutableData;
inline constexpr Function<60, Status*, const TypeAndShape*, Element*> GetTensorElementType;
inline constexpr Function<61, Status*, const TypeAndShape*, std::size_t*> GetDimensionsCount;
inline constexpr Function<62, Status*, const TypeAndShape*, std::int64_t*, std::size_t> GetDimensions;
inline constexpr Function<65, Status*, const Value*, TypeAndShape**> GetTensorTypeAndShape;
inline constexpr Function<85, Status*, const KernelInfo*, const char*, float*> KernelInfoGetAttribute_float;
inline constexpr Function<86, Status*, const KernelInfo*, const char*, std::int64_t*> KernelInfoGetAttribute_int64;
inline constexpr Function<90, Status*, const KernelContext*, std::size_t, const Value**> KernelContext_GetInput;
inline constexpr Function<91, Status*, KernelContext*, std::size_t, const std::int64_t*, std::size_t, Value**> KernelContext_GetOutput;
inline constexpr Function<93, void, Status*> ReleaseStatus;
inline constexpr Function<99, void, TypeAndShape*> ReleaseTensorTypeAndShapeInfo;
inline constexpr Function<231, Status*, const KernelInfo*, std::size_t*> KernelInfo_GetOutputCount;
inline constexpr Function<233, Status*, const KernelInfo*, std::size_t, char*, std::size_t*> KernelInfo_GetOutputName;
inline constexpr Function<274, Status*, const KernelContext*, void (*)(void*, std::size_t), std::size_t, std::size_t, void*> KernelContext_ParallelFor;
// clang-format on

}  // namespace foveal::ort
