// JavaScript's arrays and options as a `Call`.
#include <emscripten/bind.h>

#include <algorithm>
#include <utility>

#include "browser.hpp"
#include "core/argument.hpp"
#include "core/fail.hpp"
#include "core/footprint.hpp"
#include "foveal/attention.hpp"
#include "webgpu/gpu.hpp"

namespace foveal::web {
namespace {

using enum DType;

constexpr std::pair<std::string_view, std::optional<Tensor> Call::*> kArrayOptions[]{
    {"key_ranges", &Call::key_ranges},
    {"mask", &Call::mask},
    {"bias", &Call::bias},
    {"alibi", &Call::alibi},
    {"sinks", &Call::sinks},
    {"kv_lengths", &Call::kv_lengths},
    {"q_offsets", &Call::q_offsets},
    {"kv_offsets", &Call::kv_offsets},
    {"page_table", &Call::page_table},
    {"indices", &Call::indices},
    {"k_scales", &Call::k_scales},
    {"v_scales", &Call::v_scales},
    {"out", &Call::out},
    {"lse", &Call::lse}};

bool is_absent(const val& value) { return value.isUndefined() || value.isNull(); }

void expect_type(bool is_right, std::string_view name, std::string_view expected) {
  if (!is_right)
    fail(ErrorKind::invalid_type, "{} has the wrong type, expected {}", name, expected);
}

double to_real(std::string_view name, const val& value) {
  expect_type(value.isNumber(), name, "a number");
  return value.as<double>();
}

int64_t to_integer(std::string_view name, const val& value) {
  expect_type(val::global("Number").call<bool>("isSafeInteger", value), name, "an integer");
  return static_cast<int64_t>(value.as<double>());
}

bool to_flag(std::string_view name, const val& value) {
  expect_type(value.isTrue() || value.isFalse(), name, "a boolean");
  return value.isTrue();
}

std::string to_text(std::string_view name, const val& value) {
  expect_type(value.isString(), name, "a string");
  return value.as<std::string>();
}

std::vector<int64_t> to_integers(std::string_view name, const val& values) {
  expect_type(values.isArray(), name, "an array of integers");
  std::vector<int64_t> integers;
  for (const val& value : values) integers.push_back(to_integer(name, value));
  return integers;
}

DType to_dtype(std::string_view label, const val& value) {
  const std::string given = is_absent(value) ? "f32" : to_text(label, value);
  for (const DType dtype : {f32, f16, bf16, i32, boolean, fp8, q8_0, q4_0}) {
    if (name(dtype) == given) return dtype;
  }
  fail(ErrorKind::invalid_type,
       "{} is '{}', expected f32, f16, bf16, int32, bool, fp8, q8_0 or q4_0", label, given);
}

class Request {
 public:
  Call call;
  bool return_lse = false;

  Request(const val& q, const val& k, const val& v, const val& options) {
    call = {.q = view("q", q), .k = view("k", k), .v = view("v", v)};
    for (const val& entry : val::global("Object").call<val>("entries", options)) {
      if (!is_absent(entry[1])) read_option(entry[0].as<std::string>(), entry[1]);
    }
  }

  /// `array` is `{buffer, shape, dtype, strides, offset}`.
  Tensor view(std::string_view name, const val& array) {
    expect_type(!is_absent(array) && array["buffer"].instanceof (val::global("GPUBuffer")), name,
                                                                "{buffer: GPUBuffer, shape}");
    const auto its = [&](std::string_view field) { return fmt::format("{}'s {}", name, field); };
    Tensor t = Tensor::contiguous(address_of(name, array["buffer"]),
                                  to_dtype(its("dtype"), array["dtype"]),
                                  to_integers(its("shape"), array["shape"]), kDevice);
    if (!is_absent(array["strides"])) {
      const std::vector strides = to_integers(its("strides"), array["strides"]);
      if (std::ssize(strides) != t.rank)
        bad_value("{} has {} strides, expected {}", name, strides.size(), t.rank);
      std::ranges::copy(strides, t.strides.begin());
    }
    const Argument well_formed(name, t, kDevice);
    const int64_t offset =
        is_absent(array["offset"]) ? 0 : to_integer(its("offset"), array["offset"]);
    const auto [begin, end] = extent_of(t);
    const int64_t size = to_integer(name, array["buffer"]["size"]);
    if (offset + begin < 0 || offset + end > size) {
      bad_value("{} spans the bytes {} to {}, expected them within its buffer's {}", name,
                offset + begin, offset + end, size);
    }
    t.data = static_cast<std::byte*>(t.data) + offset;
    return t;
  }

 private:
  struct Borrowed {
    val buffer;
    std::shared_ptr<std::byte> address;
  };

  /// Views of one buffer get one address, so that their overlaps are seen.
  std::byte* address_of(std::string_view name, const val& buffer) {
    for (const Borrowed& known : borrowed_) {
      if (known.buffer.strictlyEquals(buffer)) return known.address.get();
    }
    const int usage = driver()["usage"].as<int>();
    const int64_t size = to_integer(name, buffer["size"]);
    if ((buffer["usage"].as<int>() & usage) != usage || size % 4 != 0) {
      bad_value(
          "{}'s buffer does not fit, expected a size that is a multiple of 4 and the usages "
          "STORAGE, COPY_SRC and COPY_DST",
          name);
    }
    std::byte* address = webgpu::Session(kDevice)->memory.borrow(borrowed(buffer), size);
    borrowed_.push_back(
        {buffer, {address, [](std::byte* at) { webgpu::Session(kDevice)->memory.release(at); }}});
    return address;
  }

  void read_option(const std::string& name, const val& value) {
    if (name == "causal") {
      call.causal = to_flag(name, value);
    } else if (name == "return_lse") {
      return_lse = to_flag(name, value);
    } else if (name == "batch_invariant") {
      call.batch_invariant = to_flag(name, value);
    } else if (name == "scale" || name == "softcap") {
      (name == "scale" ? call.scale : call.softcap) = to_real(name, value);
    } else if (name == "route") {
      call.route = to_text(name, value);
    } else if (name == "max_q") {
      call.max_q = to_integer(name, value);
    } else if (name == "q_start" && value.isNumber()) {
      call.q_start = to_integer(name, value);
    } else if (name == "q_start") {
      call.q_start = view(name, value);
    } else if (name == "window" && value.isArray()) {
      expect_type(value["length"].as<int>() == 2, name, "an integer or two");
      call.window = {to_integer(name, value[0]), to_integer(name, value[1])};
    } else if (name == "window") {
      call.window = Window::of(to_integer(name, value));
    } else if (name == "qkv_bias") {
      expect_type(value.isArray() && value["length"].as<int>() == 3, name, "[bq, bk, bv]");
      const auto part = [&](int n) {
        return is_absent(value[n]) ? std::nullopt : std::optional(view(name, value[n]));
      };
      call.qkv_bias = {part(0), part(1), part(2)};
    } else {
      const auto* option =
          std::ranges::find(kArrayOptions, name, [](const auto& each) { return each.first; });
      if (option == std::end(kArrayOptions)) {
        fail(ErrorKind::invalid_type, "'{}' is not an option of attention", name);
      }
      call.*option->second = view(name, value);
    }
  }

  std::vector<Borrowed> borrowed_;
};

val new_array(DType dtype, std::span<const int64_t> shape) {
  const int64_t bytes = Tensor::contiguous(nullptr, dtype, shape).elements() * stride_bytes(dtype);
  if (const uint64_t most = webgpu::facts_of(kDevice).buffer_bytes; std::cmp_greater(bytes, most)) {
    fail(ErrorKind::out_of_memory, "the result needs {} bytes, and this device's buffers hold {}",
         bytes, most);
  }
  val array = val::object();
  array.set("buffer", driver().call<val>("createBuffer", static_cast<double>(bytes)));
  array.set("shape", val::array(std::vector<double>(shape.begin(), shape.end())));
  array.set("dtype", std::string(name(dtype)));
  return array;
}

val call_attention(const val& q, const val& k, const val& v, const val& options) {
  return guarded([&] {
    Request request(q, k, v, options);
    Call& call = request.call;
    const Tensor layout = result_layout(call);
    const val out = call.out ? options["out"] : new_array(layout.dtype, layout.sizes());
    call.out = request.view("out", out);
    val lse = options["lse"];
    if (request.return_lse && !call.lse) {
      lse = new_array(f32, layout.sizes().first(layout.rank - 1));
      call.lse = request.view("lse", lse);
    }
    attention(call);
    return request.return_lse ? val::array(std::vector{out, lse}) : out;
  });
}

val call_explain(const val& q, const val& k, const val& v, const val& options) {
  return guarded([&] {
    const Explanation explanation = explain(Request(q, k, v, options).call);
    val reasons = val::object();
    for (const Verdict& verdict : explanation.verdicts) reasons.set(verdict.route, verdict.reason);
    val result = val::object();
    result.set("route", explanation.route);
    result.set("reasons", reasons);
    return result;
  });
}

void call_check() { guarded(check); }

val list_routes() { return val::array(devices().front().routes); }

}  // namespace

EMSCRIPTEN_BINDINGS(calls) {
  emscripten::function("attention", call_attention);
  emscripten::function("check", call_check);
  emscripten::function("explain", call_explain);
  emscripten::function("routes", list_routes);
}

}  // namespace foveal::web
