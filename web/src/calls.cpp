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
  for (const DType dtype : {f32, f16, bf16, i32, boolean, fp8, q8_0, q4_0, nvfp4, fp8_bf16, e8m0}) {
    if (name(dtype) == given) return dtype;
  }
  fail(ErrorKind::invalid_type,
       "{} is '{}', expected f32, f16, bf16, int32, bool, fp8, q8_0, q4_0, nvfp4, fp8_bf16 or e8m0",
       label, given);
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
    bool is_known = false;
    const auto read_if_named = [&](const Option& option, auto& field) {
      if (option.name != name) return;
      is_known = true;
      read(name, value, field);
    };
    for_each_option(read_if_named, call);
    read_if_named({"out"}, call.out);
    read_if_named({"out_scales"}, call.out_scales);
    read_if_named({"lse"}, call.lse);
    read_if_named({"return_lse"}, return_lse);
    if (!is_known) fail(ErrorKind::invalid_type, "'{}' is not an option of attention", name);
  }

  // Each of these reads one kind of option.
  using Name = std::string_view;
  void read(Name name, const val& value, bool& flag) { flag = to_flag(name, value); }
  void read(Name name, const val& value, double& real) { real = to_real(name, value); }
  void read(Name name, const val& value, int64_t& integer) { integer = to_integer(name, value); }
  void read(Name name, const val& value, std::string& text) { text = to_text(name, value); }
  void read(Name name, const val& value, DType& dtype) { dtype = to_dtype(name, value); }
  void read(Name name, const val& value, Tensor& array) { array = view(name, value); }
  template <class T>
  void read(Name name, const val& value, std::optional<T>& field) {
    if (!is_absent(value)) read(name, value, field.emplace());
  }
  void read(Name name, const val& value, decltype(Call::q_start)& q_start) {
    if (value.isNumber()) return read(name, value, q_start.emplace<int64_t>());
    read(name, value, q_start.emplace<Tensor>());
  }
  void read(Name name, const val& value, Window& window) {
    if (value.isArray())
      return read_items(name, value, "an integer or two", window.before, window.after);
    window = Window::of(to_integer(name, value));
  }
  void read(Name name, const val& value, Cache& cache) {
    read(name, value, cache.data);
    read(name, value["scales"], cache.scales);
    read(name, value["global_scale"], cache.global_scale);
  }
  void read(Name name, const val& value, Segment& extra) {
    read_items(name, value, "[k, v, indices]", extra.k, extra.v, extra.indices);
  }
  void read(Name name, const val& value, QkvBias& bias) {
    read_items(name, value, "[bq, bk, bv]", bias.q, bias.k, bias.v);
  }
  void read(Name /*name*/, const val& /*value*/, BlockMask& /*mask*/) {
    fail(ErrorKind::unsupported, "the browser's module takes no block_mask: pass a dense mask");
  }
  void read(Name name, const val& value, OutRotary& rotary) {
    read_items(name, value, "[cos, sin]", rotary.cos, rotary.sin);
  }

  template <class... Fields>
  void read_items(Name name, const val& items, std::string_view expected, Fields&... fields) {
    expect_type(items.isArray() && items["length"].as<size_t>() == sizeof...(fields), name,
                expected);
    int index = 0;
    (read(name, items[index++], fields), ...);
  }

  std::vector<Borrowed> borrowed_;
};

val new_array(DType dtype, std::span<const int64_t> shape) {
  const int64_t bytes = extent_of(Tensor::contiguous(nullptr, dtype, shape)).end;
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
    CheckedCall checked(call);
    const Tensor layout = checked.result_layout();
    val out = call.out ? options["out"] : new_array(layout.dtype, layout.sizes());
    call.out = request.view("out", out);
    if (call.out_format && !call.out_scales && is_absent(options["out"])) {
      const Tensor scales = scales_layout(layout);
      out.set("scales", new_array(scales.dtype, scales.sizes()));
      call.out_scales = request.view("out_scales", out["scales"]);
    }
    val lse = options["lse"];
    if (request.return_lse && !call.lse) {
      lse = new_array(f32, layout.sizes().first(layout.rank - 1));
      call.lse = request.view("lse", lse);
    }
    std::move(checked).attention();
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

val list_matrices() {
  const webgpu::Facts& facts = webgpu::facts_of(kDevice);
  std::vector<std::string> names;
  for (const auto& [shape, type] :
       {std::pair{facts.f16_matrices, "f16"}, {facts.f32_matrices, "f32"}}) {
    if (shape) names.push_back(fmt::format("{}x{}x{} {}", shape.m, shape.n, shape.k, type));
  }
  return val::array(names);
}

}  // namespace

EMSCRIPTEN_BINDINGS(calls) {
  emscripten::function("attention", call_attention);
  emscripten::function("check", call_check);
  emscripten::function("explain", call_explain);
  emscripten::function("matrices", list_matrices);
  emscripten::function("routes", list_routes);
}

}  // namespace foveal::web
