// An accelerator on ggml's host buffers, as its BLAS back end is: the scheduler hands it
// FLASH_ATTN_EXT, and copies nothing.
#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <exception>
#include <string_view>

#include "flash_attention.hpp"
#include "threads.hpp"

namespace foveal::ggml {
namespace {

constexpr const char* kName = "Foveal";
constexpr const char* kDescription = "Foveal's attention on the CPU";

std::atomic<int64_t> nodes_computed = 0;

struct Backend {
  Threads threads;
  MaskReader masks;
};

Backend& state_of(ggml_backend_t backend) { return *static_cast<Backend*>(backend->context); }

// Operations are told by their names, since their numbers change between versions of ggml.
bool is_attention(const ggml_tensor& node) {
  return std::string_view(ggml_op_name(node.op)) == "FLASH_ATTN_EXT";
}

bool computes_nothing(const ggml_tensor& node) {
  constexpr std::string_view kNames[] = {"NONE", "RESHAPE", "VIEW", "PERMUTE", "TRANSPOSE"};
  return std::ranges::count(kNames, ggml_op_name(node.op)) > 0;
}

ggml_status compute_graph(ggml_backend_t backend, ggml_cgraph* graph) {
  Backend& state = state_of(backend);
  for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
    const ggml_tensor& node = *ggml_graph_node(graph, i);
    if (computes_nothing(node) || ggml_is_empty(&node)) continue;
    if ((node.flags & GGML_TENSOR_FLAG_COMPUTE) == 0) continue;
    if (!is_attention(node) || !is_served(node)) {
      GGML_LOG_ERROR("%s: it does not serve this %s\n", kName, ggml_op_name(node.op));
      return GGML_STATUS_FAILED;
    }
    try {
      compute(node, state.masks, state.threads);
    } catch (const std::exception& error) {
      GGML_LOG_ERROR("%s: %s\n", kName, error.what());
      return GGML_STATUS_FAILED;
    }
    ++nodes_computed;
  }
  return GGML_STATUS_SUCCESS;
}

ggml_backend_t new_backend(ggml_backend_dev_t device, const char* /*parameters*/) {
  static ggml_guid guid = {0x9d, 0x41, 0x6e, 0x07, 0xb2, 0x5c, 0x4f, 0x38,
                           0x8a, 0xe3, 0x17, 0xc4, 0x60, 0xfb, 0x29, 0x75};
  ggml_backend_i functions{};
  functions.get_name = [](ggml_backend_t) { return kName; };
  functions.free = [](ggml_backend_t backend) {
    delete &state_of(backend);
    delete backend;
  };
  functions.graph_compute = compute_graph;
  try {
    return new ggml_backend{&guid, functions, device, new Backend};
  } catch (const std::exception& error) {
    GGML_LOG_ERROR("%s: %s\n", kName, error.what());
    return nullptr;
  }
}

ggml_backend_device_i device_functions() {
  ggml_backend_device_i functions{};
  functions.get_name = [](ggml_backend_dev_t) { return kName; };
  functions.get_description = [](ggml_backend_dev_t) { return kDescription; };
  functions.get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) {
    *free = *total = 0;
  };
  functions.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_ACCEL; };
  // ggml has cleared the rest, whose size differs between its versions.
  functions.get_props = [](ggml_backend_dev_t, ggml_backend_dev_props* properties) {
    properties->name = kName;
    properties->description = kDescription;
    properties->type = GGML_BACKEND_DEVICE_TYPE_ACCEL;
  };
  functions.init_backend = new_backend;
  functions.get_buffer_type = [](ggml_backend_dev_t) { return ggml_backend_cpu_buffer_type(); };
  functions.supports_op = [](ggml_backend_dev_t, const ggml_tensor* node) {
    return is_attention(*node) ? is_served(*node) : computes_nothing(*node);
  };
  functions.supports_buft = [](ggml_backend_dev_t, ggml_backend_buffer_type_t type) {
    return ggml_backend_buft_is_host(type);
  };
  return functions;
}

void set_threads(ggml_backend_t backend, int count) {
  state_of(backend).threads.resize(std::clamp(count, 1, GGML_MAX_N_THREADS));
}

/// llama.cpp prints them in its `system_info` line.
ggml_backend_feature* features(ggml_backend_reg_t /*registry*/) {
  static ggml_backend_feature list[] = {{"FLASH_ATTN_EXT", "1"}, {nullptr, nullptr}};
  return list;
}

ggml_backend_reg_i registry_functions() {
  ggml_backend_reg_i functions{};
  functions.get_name = [](ggml_backend_reg_t) { return kName; };
  functions.get_device_count = [](ggml_backend_reg_t) { return size_t{1}; };
  functions.get_device = [](ggml_backend_reg_t registry, size_t /*index*/) {
    static ggml_backend_device device{device_functions(), registry, nullptr};
    return &device;
  };
  functions.get_proc_address = [](ggml_backend_reg_t, const char* name) {
    const std::string_view wanted = name;
    if (wanted == "ggml_backend_set_n_threads") return reinterpret_cast<void*>(set_threads);
    return wanted == "ggml_backend_get_features" ? reinterpret_cast<void*>(features) : nullptr;
  };
  return functions;
}

/// ggml changes the tables above without raising its API's version. These versions share them.
bool has_known_tables(const char* version) {
  int major = -1;
  int minor = -1;
  std::sscanf(version, "%d.%d", &major, &minor);
  return major == 0 && minor >= 12 && minor <= 25;
}

}  // namespace

extern "C" FOVEAL_API ggml_backend_reg_t ggml_backend_init() {
  const char* running = ggml_version();
  const std::string_view release(running, std::strcspn(running, "-+"));
  if (release != FOVEAL_GGML_VERSION &&
      !(has_known_tables(running) && has_known_tables(FOVEAL_GGML_VERSION))) {
    GGML_LOG_ERROR(
        "%s: it was built for ggml %s, and this program has %s: build it again with "
        "FOVEAL_GGML_SOURCE set to this program's source\n",
        kName, FOVEAL_GGML_VERSION, running);
    return nullptr;
  }
  static ggml_backend_reg registry{GGML_BACKEND_API_VERSION, registry_functions(), nullptr};
  return &registry;
}

/// How many FLASH_ATTN_EXT nodes Foveal has computed in this process.
extern "C" FOVEAL_API int64_t ggml_backend_foveal_calls() { return nodes_computed; }

}  // namespace foveal::ggml
