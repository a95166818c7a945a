// ggml's threads as a pool. They spin between its operations, so threads of Foveal's own, or of
// another OpenMP runtime than ggml's, would have to share their CPUs.
#pragma once

#include <ggml-cpp.h>
#include <ggml-cpu.h>

#include <foveal/context.hpp>
#include <memory>

namespace foveal::ggml {

/// Runs the workers as the one operation of a graph on ggml's CPU back end.
class Threads final : public ThreadPool {
 public:
  Threads();

  void resize(int size) { size_ = size; }
  [[nodiscard]] int size() const override { return size_; }
  void run(int workers, const std::function<void(int)>& work) override;

 private:
  struct Job;
  static void take_turns(ggml_tensor* result, const ggml_tensor* input, int thread, int threads,
                         void* self);
  void start_threads();

  int size_ = GGML_DEFAULT_N_THREADS;
  int started_ = 0;
  const Job* job_ = nullptr;
  std::shared_ptr<ggml_threadpool> pool_;
  ggml_backend_ptr cpu_;
  ggml_context_ptr context_;
  ggml_cgraph* graph_ = nullptr;
};

}  // namespace foveal::ggml
