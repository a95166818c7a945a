#include "threads.hpp"

#include <foveal/error.hpp>

namespace foveal::ggml {
namespace {

/// The CPU back end may itself be loaded at run time, so its functions are looked up.
template <class Function>
Function* function_of(ggml_backend_t backend, const char* name) {
  ggml_backend_reg_t registry = ggml_backend_dev_backend_reg(ggml_backend_get_device(backend));
  return reinterpret_cast<Function*>(ggml_backend_reg_get_proc_address(registry, name));
}
#define FOVEAL_CPU_FUNCTION(name) function_of<decltype(name)>(cpu_.get(), #name)

}  // namespace

struct Threads::Job {
  int workers;
  const std::function<void(int)>& work;
};

Threads::Threads() : cpu_(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, nullptr)) {
  if (!cpu_) throw Error(ErrorKind::unsupported, "ggml's CPU back end is not loaded");
  constexpr size_t kTensors = 2;
  const size_t bytes = kTensors * (ggml_tensor_overhead() + GGML_MEM_ALIGN) +
                       ggml_graph_overhead_custom(kTensors, false);
  context_.reset(ggml_init({.mem_size = bytes, .mem_buffer = nullptr, .no_alloc = false}));
  ggml_tensor* input = ggml_new_tensor_1d(context_.get(), GGML_TYPE_F32, 1);
  graph_ = ggml_new_graph_custom(context_.get(), kTensors, false);
  ggml_build_forward_expand(
      graph_, ggml_map_custom1(context_.get(), input, take_turns, GGML_N_TASKS_MAX, this));
}

void Threads::take_turns(ggml_tensor* /*result*/, const ggml_tensor* /*input*/, int thread,
                         int threads, void* self) {
  const Job& job = *static_cast<Threads*>(self)->job_;
  for (int worker = thread; worker < job.workers; worker += threads) job.work(worker);
}

/// With OpenMP a pool only describes the runtime's threads, which run the rest of the model too.
/// Without it the pool has its own, which must not poll while the model's threads work.
void Threads::start_threads() {
  ggml_threadpool_params parameters = ggml_threadpool_params_default(size_);
  parameters.poll = 0;
  std::shared_ptr<ggml_threadpool> pool(FOVEAL_CPU_FUNCTION(ggml_threadpool_new)(&parameters),
                                        FOVEAL_CPU_FUNCTION(ggml_threadpool_free));
  FOVEAL_CPU_FUNCTION(ggml_backend_cpu_set_threadpool)(cpu_.get(), pool.get());
  function_of<void(ggml_backend_t, int)>(cpu_.get(), "ggml_backend_set_n_threads")(cpu_.get(),
                                                                                   size_);
  pool_ = std::move(pool);
  started_ = size_;
}

void Threads::run(int workers, const std::function<void(int)>& work) {
  // All threads take part: GNU's OpenMP ends those that a smaller region leaves out.
  if (started_ != size_) start_threads();
  const Job job{workers, work};
  job_ = &job;
  if (ggml_backend_graph_compute(cpu_.get(), graph_) != GGML_STATUS_SUCCESS) {
    throw Error(ErrorKind::device, "ggml's CPU back end failed to run Foveal's workers");
  }
}

}  // namespace foveal::ggml
