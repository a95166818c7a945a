#include "c/translate.hpp"

#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>

namespace foveal::c {
namespace {

/// Anything larger is an uninitialized `struct_size`.
constexpr size_t kLargestStruct = 4096;

/// The struct as this version knows it. Fields that an older caller lacks are zero, and those of a
/// newer caller have to be, since ignoring one would compute something else than was asked for.
template <class Struct>
Struct upgraded(std::string_view name, const Struct* given) {
  // A new field must never take the place of padding, which callers leave undefined.
  static_assert(std::has_unique_object_representations_v<Struct>);
  size_t size = 0;
  std::memcpy(&size, &required(name, reinterpret_cast<const std::byte*>(given)), sizeof(size));
  if (size == 0 || size > kLargestStruct || size % sizeof(void*) != 0) {
    bad_value("{0}'s struct_size is {1}, expected sizeof({0})", name, size);
  }
  const std::span bytes(reinterpret_cast<const unsigned char*>(given), size);
  const size_t known = std::min(size, sizeof(Struct));
  if (std::ranges::any_of(bytes.subspan(known), std::identity())) {
    fail(ErrorKind::unsupported, "{} sets a field that is newer than this library, Foveal {}", name,
         version());
  }
  Struct current{};
  std::memcpy(&current, given, known);
  return current;
}

/// A `foveal_call` with the two options that C spreads over several fields.
struct GivenCall : foveal_call {
  QkvBias qkv_bias;
  std::optional<OutRotary> out_rotary;
};

// Each of these reads one kind of option. Null leaves the default.
template <class T>
void read(const T& given, T& field) {
  field = given;
}
template <class Given, class T>
void read(const Given* given, std::optional<T>& field) {
  if (given != nullptr) field = static_cast<T>(*given);
}
void read(int32_t given, bool& flag) { flag = given != 0; }
void read(const char* given, std::string& text) {
  if (given != nullptr) text = given;
}
void read(const foveal_tensor* given, std::optional<Tensor>& array) {
  array = optional_tensor_from(given);
}
void read(const int64_t* given, decltype(Call::q_start)& q_start) {
  if (given != nullptr) q_start = *given;
}
void read(const foveal_window* given, std::optional<Window>& window) {
  if (given != nullptr) window = Window{given->before, given->after};
}
void read(const foveal_block_mask* given, std::optional<BlockMask>& mask) {
  if (given != nullptr) mask = block_mask_from(given);
}
void read(const foveal_segment* given, std::optional<Segment>& segment) {
  if (given == nullptr) return;
  const foveal_segment extra = upgraded("foveal_segment", given);
  segment = {cache_from("extra's k", extra.k, extra.k_scales, extra.k_global_scale),
             cache_from("extra's v", extra.v, extra.v_scales, extra.v_global_scale),
             tensor_from("extra's indices", extra.indices)};
}

/// For an option that is an integer or an array, after the integer has been read.
void read_array_form(std::string_view name, const foveal_tensor* given,
                     decltype(Call::q_start)& field) {
  if (given == nullptr) return;
  if (field.index() != 0) bad_value("{0} and {0}_array are both given, expected only one", name);
  field = tensor_from(name, given);
}

}  // namespace

Tensor tensor_from(std::string_view name, const foveal_tensor* tensor) {
  const foveal_tensor& t = required(name, tensor);
  return {.data = t.data,
          .dtype = static_cast<DType>(t.dtype),
          .device = {static_cast<DeviceKind>(t.device_kind), t.device_index},
          .rank = t.rank,
          .shape = std::to_array(t.shape),
          .strides = std::to_array(t.strides)};
}

std::optional<Tensor> optional_tensor_from(const foveal_tensor* tensor) {
  if (tensor == nullptr) return std::nullopt;
  return tensor_from("", tensor);
}

Cache cache_from(std::string_view name, const foveal_tensor* data, const foveal_tensor* scales,
                 const foveal_tensor* global_scale) {
  return {tensor_from(name, data), optional_tensor_from(scales),
          optional_tensor_from(global_scale)};
}

foveal_tensor to_c(const Tensor& tensor) {
  foveal_tensor t{};
  t.data = tensor.data;
  t.dtype = static_cast<foveal_dtype>(tensor.dtype);
  t.device_kind = static_cast<foveal_device_kind>(tensor.device.kind);
  t.device_index = tensor.device.index;
  t.rank = tensor.rank;
  std::ranges::copy(tensor.shape, t.shape);
  std::ranges::copy(tensor.strides, t.strides);
  return t;
}

Call call_from(const foveal_call* call) {
  GivenCall given{upgraded("foveal_call", call), {}, {}};
  Call result{.q = tensor_from("q", given.q),
              .k = tensor_from("k", given.k),
              .v = tensor_from("v", given.v),
              .out = optional_tensor_from(given.out),
              .lse = optional_tensor_from(given.lse),
              .out_scales = optional_tensor_from(given.out_scales)};
  given.qkv_bias = {optional_tensor_from(given.q_bias), optional_tensor_from(given.k_bias),
                    optional_tensor_from(given.v_bias)};
  if (given.out_rotary_cos != nullptr || given.out_rotary_sin != nullptr) {
    given.out_rotary = {tensor_from("out_rotary_cos", given.out_rotary_cos),
                        tensor_from("out_rotary_sin", given.out_rotary_sin)};
  }
  for_each_option([](const Option&, const auto& from, auto& to) { read(from, to); }, given, result);
  read_array_form("q_start", given.q_start_array, result.q_start);
  read_array_form("dropout_seed", given.dropout_seed_array, result.dropout_seed);
  return result;
}

BlockMask block_mask_from(const foveal_block_mask* mask) {
  const foveal_block_mask given = upgraded("foveal_block_mask", mask);
  return {.queries = given.queries,
          .keys = given.keys,
          .block_queries = given.block_queries,
          .block_keys = given.block_keys,
          .blocks = tensor_from("block_mask's blocks", given.blocks),
          .bits = optional_tensor_from(given.bits)};
}

Gradients gradients_from(const foveal_gradients* gradients) {
  const foveal_gradients given = upgraded("foveal_gradients", gradients);
  return {.out = tensor_from("out's gradient", given.out),
          .lse = optional_tensor_from(given.lse),
          .q = tensor_from("q's gradient", given.q),
          .k = tensor_from("k's gradient", given.k),
          .v = tensor_from("v's gradient", given.v),
          .bias = optional_tensor_from(given.bias),
          .sinks = optional_tensor_from(given.sinks)};
}

Append append_from(const foveal_append_call* call) {
  const foveal_append_call given = upgraded("foveal_append_call", call);
  Append result{
      .k_cache = cache_from("k_cache", given.k_cache, given.k_scales, given.k_global_scale),
      .k = tensor_from("k", given.k),
      .v = optional_tensor_from(given.v),
      .kv_lengths = optional_tensor_from(given.kv_lengths),
      .page_table = optional_tensor_from(given.page_table),
      .q_offsets = optional_tensor_from(given.q_offsets),
      .slots = optional_tensor_from(given.slots),
      .positions = optional_tensor_from(given.positions),
      .q = optional_tensor_from(given.q),
      .q_out = optional_tensor_from(given.q_out),
      .q_positions = optional_tensor_from(given.q_positions),
      .new_lengths = optional_tensor_from(given.new_lengths)};
  if (given.v_cache != nullptr || given.v_scales != nullptr || given.v_global_scale != nullptr) {
    result.v_cache = cache_from("v_cache", given.v_cache, given.v_scales, given.v_global_scale);
  }
  result.k_cache.may_saturate = given.may_saturate != 0;
  if (result.v_cache) result.v_cache->may_saturate = result.k_cache.may_saturate;
  if (given.rotary_cos != nullptr || given.rotary_sin != nullptr) {
    result.rotary = {tensor_from("rotary_cos", given.rotary_cos),
                     tensor_from("rotary_sin", given.rotary_sin), given.rotary_interleaved != 0};
  }
  return result;
}

Move move_from(const foveal_move_call* call) {
  const foveal_move_call given = upgraded("foveal_move_call", call);
  Move result{.k_cache = cache_from("k_cache", given.k_cache, given.k_scales, nullptr),
              .sources = tensor_from("sources", given.sources),
              .destinations = tensor_from("destinations", given.destinations)};
  if (given.v_cache != nullptr || given.v_scales != nullptr) {
    result.v_cache = cache_from("v_cache", given.v_cache, given.v_scales, nullptr);
  }
  return result;
}

CallersContext::CallersContext(const foveal_context* context) {
  if (context == nullptr) return;
  given_ = upgraded("foveal_context", context);
  stream = given_.stream;
  if (given_.step != nullptr) step = &given_.step->step;
  if (given_.workspace != nullptr) {
    workspace = {static_cast<std::byte*>(given_.workspace), given_.workspace_bytes};
  }
  if (given_.allocate != nullptr) {
    allocate = [this](size_t bytes) { return given_.allocate(given_.user, bytes); };
  }
  if ((given_.run_workers != nullptr) != (given_.threads != 0)) {
    bad_value("only one of run_workers and threads is given, expected both or neither");
  }
  if (given_.run_workers != nullptr) threads = this;
}

int CallersContext::size() const {
  return static_cast<int>(std::min<size_t>(given_.threads, std::numeric_limits<int>::max()));
}

void CallersContext::run(int workers, const std::function<void(int)>& work) {
  using Work = std::function<void(int)>;
  given_.run_workers(
      given_.user, workers, [](void* job, int32_t worker) { (*static_cast<Work*>(job))(worker); },
      const_cast<Work*>(&work));
}

}  // namespace foveal::c
