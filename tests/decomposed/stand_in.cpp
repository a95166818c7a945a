// hipBLASLt's C interface on host memory. It shares no declaration with the library under test,
// and complains of all that the real one would refuse or silently get wrong.
#include "decomposed/stand_in.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <memory>
#include <mutex>
#include <variant>

#include "core/numbers.hpp"

using namespace foveal;
using Fault = verify::StandIn::Fault;

namespace {

enum Status : uint32_t { kSuccess = 0, kInvalidValue = 3, kExecutionFailed = 5 };
constexpr int32_t kNoTranspose = 111;
constexpr int32_t kTranspose = 112;
const std::map<uint32_t, DType> kDataTypes{{0, DType::f32}, {2, DType::f16}, {14, DType::bf16}};

struct Handle {
  std::vector<void*> streams;
};
struct Product {
  int32_t operation_on_a = kNoTranspose;
};
struct Layout {
  DType dtype;
  int64_t rows;
  int64_t columns;
  int64_t column_stride;
  int32_t batch = 1;
  int64_t batch_stride = 0;

  std::byte* at(const void* data, int64_t matrix, int64_t row, int64_t column) const {
    const int64_t element = matrix * batch_stride + column * column_stride + row;
    return static_cast<std::byte*>(const_cast<void*>(data)) + element * stride_bytes(dtype);
  }
};
struct Preference {
  uint64_t workspace_bytes = 0;
};
struct Algo {
  uint8_t data[16];
  size_t max_workspace_bytes;
};
struct Result {
  Algo algo;
  size_t workspace_bytes;
  Status state;
  float waves;
  int reserved[4];
};

std::mutex one_at_a_time;
verify::StandIn state;
using Object = std::variant<Handle, Product, Layout, Preference>;
std::map<const void*, std::unique_ptr<Object>> objects;

struct Misuse {
  const char* what;
};
void expect(bool holds, const char* what) {
  if (!holds) throw Misuse{what};
}

template <class Body>
Status strictly(const Body& body) {
  const std::scoped_lock lock(one_at_a_time);
  try {
    return body();
  } catch (const Misuse& misuse) {
    state.complaints += std::string("expected ") + misuse.what + "\n";
    return kInvalidValue;
  }
}

template <class Kind>
Kind& live(const void* pointer) {
  const auto found = objects.find(pointer);
  expect(found != objects.end() && std::holds_alternative<Kind>(*found->second),
         "a live object of the right kind");
  return std::get<Kind>(*found->second);
}

Status create(void** pointer, const Object& object) {
  auto owned = std::make_unique<Object>(object);
  *pointer = owned.get();
  objects[*pointer] = std::move(owned);
  state.live_objects += std::holds_alternative<Handle>(object) ? 0 : 1;
  return kSuccess;
}

template <class Kind>
Status destroy(const void* pointer) {
  return strictly([&] {
    live<Kind>(pointer);
    objects.erase(pointer);
    --state.live_objects;
    return kSuccess;
  });
}

template <class Value>
Status assign(Value& field, const void* value, size_t bytes) {
  expect(bytes == sizeof field, "an attribute of its documented size");
  std::memcpy(&field, value, bytes);
  return kSuccess;
}

struct Gemm {
  bool transposes_a;
  Layout a;
  Layout b;
  Layout d;

  Gemm(void* product, void* a_layout, void* b_layout, void* c_layout, void* d_layout)
      : transposes_a(live<Product>(product).operation_on_a == kTranspose),
        a(live<Layout>(a_layout)),
        b(live<Layout>(b_layout)),
        d(live<Layout>(d_layout)) {
    expect(transposes_a || live<Product>(product).operation_on_a == kNoTranspose, "an operation");
    expect(c_layout == d_layout, "C laid out as D");
    expect((transposes_a ? a.columns : a.rows) == d.rows && b.columns == d.columns &&
               (transposes_a ? a.rows : a.columns) == b.rows,
           "sizes that fit a product");
    expect(a.batch == d.batch && b.batch == d.batch && d.batch > 0, "one batch count");
    expect(d.batch == 1 || d.batch_stride >= d.columns * d.column_stride, "separate outputs");
    expect(a.batch_stride >= 0 && b.batch_stride >= 0, "batch strides of at least 0");
    expect(a.dtype == b.dtype && (d.dtype == a.dtype || d.dtype == DType::f32), "listed types");
  }

  void multiply(float alpha, const void* a_data, const void* b_data, float beta, void* out) const {
    std::vector<float> left(d.rows * b.rows);
    std::vector<float> sums(d.rows);
    for (int matrix = 0; matrix < d.batch; ++matrix) {
      for (int64_t i = 0; i < std::ssize(left); ++i) {
        const int64_t row = i % d.rows;
        const int64_t k = i / d.rows;
        left[i] = load_number(a.at(a_data, matrix, transposes_a ? k : row, transposes_a ? row : k),
                              a.dtype);
      }
      for (int64_t column = 0; column < d.columns; ++column) {
        std::ranges::fill(sums, 0.0F);
        for (int64_t k = 0; k < b.rows; ++k) {
          const float right = load_number(b.at(b_data, matrix, k, column), b.dtype);
          for (int64_t row = 0; row < d.rows; ++row) sums[row] += left[k * d.rows + row] * right;
        }
        for (int64_t row = 0; row < d.rows; ++row) {
          std::byte* to = d.at(out, matrix, row, column);
          const float kept = beta == 0 ? 0 : beta * load_number(to, d.dtype);
          store_number(to, d.dtype, alpha * sums[row] + kept);
        }
      }
    }
  }
};

bool is_aligned(const void* data, const Layout& layout) {
  const int64_t strides = (layout.column_stride | layout.batch_stride) * stride_bytes(layout.dtype);
  return data != nullptr && (reinterpret_cast<std::uintptr_t>(data) | strides) % 16 == 0;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

verify::StandIn* foveal_stand_in() { return &state; }

Status hipblasLtCreate(void** handle) {
  return strictly([&] { return create(handle, Handle{}); });
}

Status hipblasLtGetVersion(void* handle, int* version) {
  return strictly([&] { return live<Handle>(handle), *version = state.version, kSuccess; });
}

Status hipblasLtMatmulDescCreate(void** product, uint32_t compute_type, uint32_t scale_type) {
  return strictly([&] {
    expect(compute_type == 2 && scale_type == 0, "HIPBLAS_COMPUTE_32F and HIP_R_32F");
    return create(product, Product{});
  });
}

Status hipblasLtMatmulDescSetAttribute(void* product, uint32_t name, const void* value,
                                       size_t bytes) {
  return strictly([&] {
    expect(name == 0, "HIPBLASLT_MATMUL_DESC_TRANSA");
    return assign(live<Product>(product).operation_on_a, value, bytes);
  });
}

Status hipblasLtMatrixLayoutCreate(void** layout, uint32_t type, uint64_t rows, uint64_t columns,
                                   int64_t stride) {
  return strictly([&] {
    const Layout made{kDataTypes.contains(type) ? kDataTypes.at(type) : DType::i32,
                      static_cast<int64_t>(rows), static_cast<int64_t>(columns), stride};
    expect(is_float(made.dtype), "a hipDataType of 16 or 32 bits");
    expect(made.rows > 0 && made.columns > 0 && stride >= made.rows, "columns that lie apart");
    return create(layout, made);
  });
}

Status hipblasLtMatrixLayoutSetAttribute(void* layout, uint32_t name, const void* value,
                                         size_t bytes) {
  return strictly([&] {
    expect(name <= 1, "the batch's count or stride");
    auto& changed = live<Layout>(layout);
    return name == 0 ? assign(changed.batch, value, bytes)
                     : assign(changed.batch_stride, value, bytes);
  });
}

Status hipblasLtMatmulPreferenceCreate(void** preference) {
  return strictly([&] { return create(preference, Preference{}); });
}

Status hipblasLtMatmulPreferenceSetAttribute(void* preference, uint32_t name, const void* value,
                                             size_t bytes) {
  return strictly([&] {
    expect(name == 1, "HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES");
    return assign(live<Preference>(preference).workspace_bytes, value, bytes);
  });
}

Status hipblasLtMatmulDescDestroy(void* product) { return destroy<Product>(product); }
Status hipblasLtMatrixLayoutDestroy(void* layout) { return destroy<Layout>(layout); }
Status hipblasLtMatmulPreferenceDestroy(void* preference) {
  return destroy<Preference>(preference);
}

Status hipblasLtMatmulAlgoGetHeuristic(void* handle, void* product, void* a, void* b, void* c,
                                       void* d, void* preference, int wanted, Result* results,
                                       int* count) {
  return strictly([&] {
    live<Handle>(handle);
    const Gemm gemm(product, a, b, c, d);
    const uint64_t room = live<Preference>(preference).workspace_bytes;
    state.candidates_wanted = wanted;
    *count = 0;
    if (gemm.a.dtype == DType::bf16 && !state.multiplies_bf16) return kSuccess;
    for (size_t i = 0; i < state.candidates.size() && *count < wanted; ++i) {
      const auto [seconds, bytes, fault] = state.candidates[i];
      if (bytes > room) continue;
      const Status status = fault == Fault::unusable ? kInvalidValue : kSuccess;
      results[(*count)++] = {{{static_cast<uint8_t>(i), 0xA5}, room}, bytes, status, 1, {}};
    }
    return kSuccess;
  });
}

Status hipblasLtMatmul(void* handle, void* product, const float* alpha, const void* a,
                       void* a_layout, const void* b, void* b_layout, const float* beta,
                       const void* c, void* c_layout, void* d, void* d_layout, const Algo* algo,
                       void* workspace, size_t workspace_bytes, void* stream) {
  return strictly([&] {
    std::vector<void*>& streams = live<Handle>(handle).streams;
    if (streams.empty()) streams.push_back(stream);
    expect(streams[0] == stream, "a handle for each stream");
    const Gemm gemm(product, a_layout, b_layout, c_layout, d_layout);
    expect(is_aligned(a, gemm.a) && is_aligned(b, gemm.b) && is_aligned(d, gemm.d) && c == d,
           "matrices aligned to 16 bytes");
    expect(algo != nullptr && algo->data[1] == 0xA5 && algo->data[0] < state.candidates.size(),
           "an algorithm from the heuristic");
    const auto [seconds, bytes, fault] = state.candidates[algo->data[0]];
    expect(fault != Fault::unusable, "an algorithm whose state was success");
    expect(workspace_bytes >= bytes && reinterpret_cast<std::uintptr_t>(workspace) % 16 == 0,
           "the workspace that the algorithm asked for");
    state.runs.push_back(algo->data[0]);
    if (fault == Fault::fails) return kExecutionFailed;

    std::fill_n(static_cast<uint8_t*>(workspace), workspace_bytes, 0x5A);
    state.clock += seconds;
    state.multiplications +=
        static_cast<double>(gemm.d.batch * gemm.d.rows * gemm.d.columns * gemm.b.rows);
    if (fault != Fault::writes_nothing) gemm.multiply(*alpha, a, b, *beta, d);
    if (fault == Fault::one_wrong_element) {
      std::byte* last = gemm.d.at(d, gemm.d.batch - 1, gemm.d.rows - 1, gemm.d.columns - 1);
      float size = 0;
      for (int64_t row = 0; row < gemm.d.rows; ++row) {
        size = std::max(size, std::abs(load_number(gemm.d.at(d, 0, row, 0), gemm.d.dtype)));
      }
      store_number(last, gemm.d.dtype, load_number(last, gemm.d.dtype) + size);
    }
    return kSuccess;
  });
}
}
#pragma GCC visibility pop
