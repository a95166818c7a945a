// The back end's driver, which hands each request to driver.js.
#include "browser.hpp"
#include "core/fail.hpp"

namespace foveal::web {
namespace {

using namespace webgpu;

const val& object_of(const Handle& handle) { return *static_cast<const val*>(handle.get()); }

template <class Items, class Convert>
val array_of(const Items& items, Convert convert) {
  val array = val::array();
  for (const auto& item : items) array.call<void>("push", convert(item));
  return array;
}

val copy_to_javascript(const Copy& copy) {
  return array_of(std::array{copy.from, copy.to}, to_javascript);
}

val dispatch_to_javascript(const Dispatch& dispatch) {
  val object = val::object();
  object.set("pipeline", object_of(dispatch.pipeline));
  object.set("parameters",
             emscripten::typed_memory_view(dispatch.parameters.size(), dispatch.parameters.data()));
  object.set("bindings", array_of(dispatch.bindings, to_javascript));
  object.set("grid", array_of(dispatch.grid, std::identity()));
  object.set("before", array_of(dispatch.before, copy_to_javascript));
  object.set("after", array_of(dispatch.after, copy_to_javascript));
  if (dispatch.report.buffer) object.set("report", to_javascript(dispatch.report));
  return object;
}

class BrowserDriver final : public Driver {
 public:
  BrowserDriver() {
    driver_.call<void>("layOut", int{kBindings}, int{kOut}, kMostDispatches, kMostParameterBytes);
  }

  Handle create_buffer(uint64_t bytes) override {
    return {new val(driver_.call<val>("createBuffer", static_cast<double>(bytes))),
            [](val* buffer) {
              buffer->call<void>("destroy");
              delete buffer;
            }};
  }

  void write(const Stretch& to, const void* from) override {
    const auto bytes = emscripten::typed_memory_view(to.bytes, static_cast<const uint8_t*>(from));
    driver_.call<void>("write", to_javascript(to), bytes);
  }

  void read(void* /*to*/, const Stretch& /*from*/) override { refuse_to_wait(); }
  double time(const std::function<void()>& /*work*/) override { refuse_to_wait(); }

  Handle compile(std::string_view label, const std::string& source, bool uses_subgroups) override {
    const std::string code = (uses_subgroups ? "enable subgroups;\n" : "") + source;
    return std::make_shared<val>(driver_.call<val>("compile", std::string(label), code));
  }

  void submit(const std::vector<Dispatch>& dispatches) override {
    driver_.call<void>("submit", array_of(dispatches, dispatch_to_javascript));
  }

  Reports take_reports() override {
    const val taken = driver_.call<val>("takeReports");
    return {taken["first"].as<uint32_t>(), taken["moreToCome"].as<bool>()};
  }

  /// JavaScript has waited for them before it calls `check`.
  void await_reports() override {}

 private:
  [[noreturn]] static void refuse_to_wait() {
    fail(ErrorKind::unsupported, "in a browser only JavaScript can wait for the device");
  }

  val driver_ = driver();
};

bool has_feature(const char* name) {
  return driver()["device"]["features"].call<bool>("has", std::string(name));
}

Facts with_matrices(Facts facts) {
  if (!facts.has_subgroups || !driver()["hasMatrices"].as<bool>()) return facts;
  const val info = driver()["device"]["adapterInfo"];
  for (const val& config : info["subgroupMatrixConfigs"]) {
    if (config["resultComponentType"].as<std::string>() != "f32") continue;
    const auto factors = config["componentType"].as<std::string>();
    const MatrixShape shape{config["M"].as<int>(), config["N"].as<int>(), config["K"].as<int>()};
    if (factors == "f16" && has_feature("shader-f16")) facts.f16_matrices.consider(shape);
    if (factors == "f32") facts.f32_matrices.consider(shape);
  }
  facts.subgroup_size = info["subgroupMaxSize"].as<int>();
  return facts;
}

Facts read_facts() {
  const val device = driver()["device"];
  const auto limit = [&](const char* name) {
    return static_cast<uint64_t>(device["limits"][name].as<double>());
  };
  // A browser does not say what kind of GPU it has. The smaller kind is safe with any watchdog.
  Power power = driver()["isSoftware"].as<bool>() ? Power::software : Power::integrated;
  if (device["adapterInfo"]["vendor"].as<std::string>() == "nvidia") power = Power::discrete;
  // The addresses that buffers are given have 32 bits here.
  constexpr uint64_t kLargestBuffer = uint64_t{1} << 30;
  return {
      .name = driver()["name"].as<std::string>(),
      .power = power,
      .has_subgroups = has_feature("subgroups"),
      // SwiftShader compiles some unrolled kernels for minutes, until the browser ends its process.
      .unrolls = power != Power::software,
      .workgroup_bytes = static_cast<int>(limit("maxComputeWorkgroupStorageSize")),
      .workgroup_threads = static_cast<int>(
          std::min(limit("maxComputeInvocationsPerWorkgroup"), limit("maxComputeWorkgroupSizeX"))),
      .workgroups_per_dimension = static_cast<uint32_t>(limit("maxComputeWorkgroupsPerDimension")),
      .binding_alignment = static_cast<uint32_t>(limit("minStorageBufferOffsetAlignment")),
      .binding_bytes = std::min(limit("maxStorageBufferBindingSize"), kLargestBuffer),
      .buffer_bytes = std::min(limit("maxBufferSize"), kLargestBuffer)};
}

}  // namespace

val driver() { return val::module_property("driver"); }

Handle borrowed(const val& buffer) { return std::make_shared<val>(buffer); }

val to_javascript(const Stretch& stretch) {
  val object = val::object();
  object.set("buffer", object_of(stretch.buffer));
  object.set("offset", static_cast<double>(stretch.offset));
  object.set("size", static_cast<double>(stretch.bytes));
  return object;
}

void throw_to_javascript(const Error& error) {
  const char* type = "Error";
  if (error.kind() == ErrorKind::invalid_type) type = "TypeError";
  if (error.kind() == ErrorKind::invalid_value) type = "RangeError";
  val::global(type).new_(std::string(error.what())).throw_();
}

}  // namespace foveal::web

foveal::webgpu::Adapters foveal::webgpu::find_adapters() {
  return {{{web::with_matrices(web::read_facts()),
            [] { return std::make_unique<web::BrowserDriver>(); }}},
          {}};
}
