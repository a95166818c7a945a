// The functions of foveal/foveal.h. No exception leaves them.
#include <algorithm>
#include <array>
#include <new>

#include "c/translate.hpp"
#include "core/settings.hpp"
#include "platform/per_thread.hpp"

using namespace foveal;
using namespace foveal::c;

namespace {

/// Of a fixed size, so that running out of memory can be reported too.
thread_local std::array<char, 2048> last_error{};

/// What a thread's returned texts point into.
struct Returned {
  std::string chosen_route;
  std::string other_routes;
  std::string setting;
  Candidate winner;
};

Returned& returned() { return platform::per_thread<Returned>(); }

foveal_status failed(foveal_status status, std::string_view message) {
  last_error[message.copy(last_error.data(), last_error.size() - 1)] = '\0';
  return status;
}

foveal_status status_of(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::invalid_value:
      return FOVEAL_INVALID_VALUE;
    case ErrorKind::invalid_type:
      return FOVEAL_INVALID_TYPE;
    case ErrorKind::unsupported:
      return FOVEAL_UNSUPPORTED;
    case ErrorKind::out_of_memory:
      return FOVEAL_OUT_OF_MEMORY;
    case ErrorKind::device:
      return FOVEAL_DEVICE_ERROR;
  }
  return FOVEAL_INTERNAL_ERROR;
}

template <class Action>
foveal_status guarded(const Action& action) noexcept {
  try {
    action();
    return FOVEAL_OK;
  } catch (const Error& error) {
    return failed(status_of(error.kind()), error.what());
  } catch (const std::bad_alloc&) {
    return failed(FOVEAL_OUT_OF_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return failed(FOVEAL_INTERNAL_ERROR, error.what());
  } catch (...) {
    return failed(FOVEAL_INTERNAL_ERROR, "a callback threw an exception");
  }
}

}  // namespace

const char* foveal_last_error() { return last_error.data(); }

const char* foveal_version() { return FOVEAL_VERSION; }

foveal_tensor foveal_contiguous(const void* data, foveal_dtype dtype, int32_t rank,
                                const int64_t* shape) {
  if (rank < 0 || rank > FOVEAL_MAX_RANK || (rank > 0 && shape == nullptr)) {
    return to_c({.rank = rank > FOVEAL_MAX_RANK ? rank : -1});
  }
  return to_c(Tensor::contiguous(data, static_cast<DType>(dtype), std::span(shape, rank)));
}

foveal_status foveal_scales_layout(const foveal_tensor* data, int32_t swizzled,
                                   foveal_tensor* layout) {
  return guarded([&] {
    const ScaleOrder order = swizzled != 0 ? ScaleOrder::swizzled : ScaleOrder::plain;
    required("layout", layout) = to_c(scales_layout(tensor_from("data", data), order));
  });
}

foveal_status foveal_step_bytes(int64_t batch, size_t* bytes) {
  return guarded([&] { required("bytes", bytes) = Step::bytes(batch); });
}

foveal_status foveal_step_mask_bytes(const foveal_tensor* mask, size_t* bytes) {
  return guarded([&] { required("bytes", bytes) = Step::mask_bytes(tensor_from("mask", mask)); });
}

foveal_status foveal_step_create(void* memory, size_t bytes, foveal_step** step) {
  return guarded([&] {
    foveal_step*& created = required("step", step);
    if (memory == nullptr && bytes > 0) bad_value("memory is null, expected {} bytes", bytes);
    created = new foveal_step{Step({static_cast<std::byte*>(memory), bytes})};
  });
}

foveal_status foveal_step_hold(foveal_step* step, const foveal_tensor* mask) {
  return guarded([&] { required("step", step).step.hold(tensor_from("mask", mask)); });
}

foveal_status foveal_step_reset(foveal_step* step) {
  return guarded([&] { required("step", step).step.reset(); });
}

void foveal_step_destroy(foveal_step* step) { delete step; }

foveal_status foveal_attention(const foveal_call* call, const foveal_context* context) {
  return guarded([&] { attention(call_from(call), CallersContext(context)); });
}

foveal_status foveal_reference(const foveal_call* call) {
  return guarded([&] { reference(call_from(call)); });
}

foveal_status foveal_result_layout(const foveal_call* call, foveal_tensor* layout) {
  return guarded([&] { required("layout", layout) = to_c(result_layout(call_from(call))); });
}

foveal_status foveal_workspace_bytes(const foveal_call* call, const foveal_context* context,
                                     size_t* bytes) {
  return guarded([&] {
    required("bytes", bytes) = workspace_bytes(call_from(call), CallersContext(context));
  });
}

foveal_status foveal_explain(const foveal_call* call, const foveal_context* context,
                             const char** route, const char** reasons) {
  return guarded([&] {
    const Explanation explanation = explain(call_from(call), CallersContext(context));
    const std::string& chosen_route = returned().chosen_route = explanation.route;
    std::string& other_routes = returned().other_routes;
    other_routes.clear();
    for (const Verdict& verdict : explanation.verdicts) {
      if (verdict.route == chosen_route) continue;
      other_routes += fmt::format("{} ({}) {}: {}\n", verdict.route, name(verdict.evidence),
                                  verdict.accepts ? "lost" : "declined", verdict.reason);
    }
    if (route != nullptr) *route = chosen_route.c_str();
    if (reasons != nullptr) *reasons = other_routes.c_str();
  });
}

foveal_status foveal_attention_backward(const foveal_call* call, const foveal_gradients* gradients,
                                        const foveal_context* context) {
  return guarded([&] {
    attention_backward(call_from(call), gradients_from(gradients), CallersContext(context));
  });
}

foveal_status foveal_reference_backward(const foveal_call* call,
                                        const foveal_gradients* gradients) {
  return guarded([&] { reference_backward(call_from(call), gradients_from(gradients)); });
}

foveal_status foveal_backward_workspace_bytes(const foveal_call* call,
                                              const foveal_gradients* gradients,
                                              const foveal_context* context, size_t* bytes) {
  return guarded([&] {
    required("bytes", bytes) = backward_workspace_bytes(call_from(call), gradients_from(gradients),
                                                        CallersContext(context));
  });
}

foveal_status foveal_merge(size_t count, const foveal_tensor* outs, const foveal_tensor* lses,
                           const foveal_tensor* out, const foveal_tensor* lse,
                           const foveal_context* context) {
  return guarded([&] {
    std::vector<Part> parts;
    for (size_t i = 0; i < count; ++i) {
      parts.push_back({tensor_from("", &required("outs", outs) + i),
                       tensor_from("", &required("lses", lses) + i)});
    }
    merge(parts, {tensor_from("out", out), tensor_from("lse", lse)}, CallersContext(context));
  });
}

foveal_status foveal_quantize(const foveal_tensor* x, const foveal_tensor* out,
                              const foveal_tensor* scales, const foveal_tensor* global_scale,
                              foveal_scaling scaling, const foveal_context* context) {
  return guarded([&] {
    if (scaling != FOVEAL_SCALING_FIT && scaling != FOVEAL_SCALING_KEEP) {
      bad_value("scaling is {}, expected FOVEAL_SCALING_FIT or FOVEAL_SCALING_KEEP", scaling);
    }
    quantize(tensor_from("x", x), cache_from("out", out, scales, global_scale),
             scaling == FOVEAL_SCALING_FIT ? Scaling::fit : Scaling::keep, CallersContext(context));
  });
}

foveal_status foveal_dequantize(const foveal_tensor* x, const foveal_tensor* scales,
                                const foveal_tensor* global_scale, const foveal_tensor* out,
                                const foveal_context* context) {
  return guarded([&] {
    dequantize(cache_from("x", x, scales, global_scale), tensor_from("out", out),
               CallersContext(context));
  });
}

foveal_status foveal_append(const foveal_append_call* call, const foveal_context* context) {
  return guarded([&] { append(append_from(call), CallersContext(context)); });
}

foveal_status foveal_copy_pages(const foveal_move_call* call, const foveal_context* context) {
  return guarded([&] { copy_pages(move_from(call), CallersContext(context)); });
}

foveal_status foveal_move_tokens(const foveal_move_call* call, const foveal_context* context) {
  return guarded([&] { move_tokens(move_from(call), CallersContext(context)); });
}

foveal_status foveal_list_blocks(const foveal_tensor* lists, const foveal_tensor* counts,
                                 const foveal_block_mask* to, const foveal_context* context) {
  return guarded([&] {
    list_blocks(tensor_from("lists", lists), optional_tensor_from(counts), block_mask_from(to),
                CallersContext(context));
  });
}

foveal_status foveal_sort_blocks(const foveal_tensor* mask, const foveal_block_mask* to,
                                 const foveal_context* context, int64_t* partial_blocks) {
  return guarded([&] {
    int64_t& count = required("partial_blocks", partial_blocks);
    count = sort_blocks(tensor_from("mask", mask), block_mask_from(to), CallersContext(context));
  });
}

foveal_status foveal_pack_blocks(const foveal_tensor* mask, const foveal_block_mask* to,
                                 const foveal_context* context) {
  return guarded([&] {
    pack_blocks(tensor_from("mask", mask), block_mask_from(to), CallersContext(context));
  });
}

foveal_status foveal_tune(const foveal_call* call, const foveal_context* context, double time_limit,
                          foveal_tuning* tuning) {
  return guarded([&] {
    if (tuning != nullptr && tuning->struct_size < sizeof *tuning) {
      bad_value("tuning's struct_size is {}, expected {}", tuning->struct_size, sizeof *tuning);
    }
    const TuneOptions options = time_limit == 0 ? TuneOptions{} : TuneOptions{time_limit};
    const Tuning found = tune(call_from(call), CallersContext(context), options);
    if (tuning == nullptr) return;
    const Candidate& winner = returned().winner = found.candidates[found.winner];
    const auto timed = std::ranges::count_if(
        found.candidates, [](const Candidate& c) { return c.seconds.has_value(); });
    *tuning = {tuning->struct_size,
               winner.route.c_str(),
               winner.tile,
               winner.splits,
               *found.candidates.front().seconds,
               *winner.seconds,
               static_cast<int32_t>(timed),
               found.saved ? 1 : 0};
  });
}

foveal_status foveal_clear_tuning() { return guarded(clear_tuning); }

foveal_status foveal_set_setting(const char* name, const char* text) {
  return guarded([&] { set_setting(&required("name", name), &required("text", text)); });
}

foveal_status foveal_get_setting(const char* name, const char** text) {
  return guarded([&] {
    required("text", text) = (returned().setting = setting_text(&required("name", name))).c_str();
  });
}

foveal_status foveal_set_num_threads(int32_t count) {
  return guarded([&] { set_num_threads(count); });
}

foveal_status foveal_num_threads(int32_t* count) {
  return guarded([&] { required("count", count) = num_threads(); });
}

foveal_status foveal_check() { return guarded(check); }

foveal_status foveal_device_count(foveal_device_kind kind, int32_t* count) {
  return guarded([&] {
    const auto is_of_kind = [&](const DeviceInfo& info) {
      return info.device.kind == static_cast<DeviceKind>(kind);
    };
    required("count", count) = static_cast<int32_t>(std::ranges::count_if(devices(), is_of_kind));
  });
}
