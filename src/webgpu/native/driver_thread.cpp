#include "webgpu/native/driver_thread.hpp"

#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <utility>

#include "webgpu/native/imports.hpp"

namespace foveal::webgpu {

struct DriverThread::Mailbox {
  enum State { idle, busy, aborted, closed };

  void post(State next) {
    {
      const std::scoped_lock lock(mutex);
      state = next;
    }
    changed.notify_one();
  }

  State wait_while(State present) {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return state != present; });
    return state;
  }

  std::mutex mutex;
  std::condition_variable changed;
  State state = idle;
  const std::function<void()>* work = nullptr;
  std::exception_ptr error;
};

namespace {

using Mailbox = DriverThread::Mailbox;

thread_local Mailbox* served = nullptr;

void serve(const std::shared_ptr<Mailbox>& mailbox) {
  served = mailbox.get();
  while (served->wait_while(Mailbox::idle) == Mailbox::busy) {
    try {
      (*served->work)();
    } catch (...) {
      served->error = std::current_exception();
    }
    served->post(Mailbox::idle);
  }
}

[[noreturn]] void instead_of_abort() {
  if (served == nullptr) original_abort();
  served->post(Mailbox::aborted);
  for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
}

}  // namespace

DriverThread::DriverThread() : mailbox_(std::make_shared<Mailbox>()) {
  static const bool can_survive =
      redirect_import("abort", reinterpret_cast<void*>(instead_of_abort));
  if (can_survive) thread_ = std::thread(serve, mailbox_);
}

DriverThread::~DriverThread() {
  if (!thread_.joinable()) return;
  if (mailbox_->state == Mailbox::aborted) {
    thread_.detach();
  } else {
    mailbox_->post(Mailbox::closed);
    thread_.join();
  }
}

bool DriverThread::run(const std::function<void()>& work) {
  if (!thread_.joinable()) {
    work();
    return true;
  }
  if (mailbox_->state == Mailbox::aborted) return false;
  mailbox_->work = &work;
  mailbox_->post(Mailbox::busy);
  if (mailbox_->wait_while(Mailbox::busy) == Mailbox::aborted) return false;
  if (mailbox_->error) std::rethrow_exception(std::exchange(mailbox_->error, nullptr));
  return true;
}

}  // namespace foveal::webgpu
