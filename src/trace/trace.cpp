#include "trace/trace.hpp"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>

#include "core/settings.hpp"
#include "platform/environment.hpp"
#include "platform/files.hpp"
#include "platform/fork.hpp"
#include "trace/tally.hpp"

namespace foveal {

/// All that is recording. It is never destroyed, since threads may still call at exit.
struct Tracers {
  std::mutex mutex;
  std::vector<Trace*> traces;
  /// What FOVEAL_TRACE prints. Unlike a trace, it does not grow with the number of calls.
  std::optional<Tally> whole_process;
  std::atomic<bool> is_any = false;

  static Tracers& all() {
    static Tracers& tracers = *new Tracers;
    return tracers;
  }

  void update() { is_any = !traces.empty() || whole_process; }

  /// Hints take a pass over a mask, so the process's summary gets them once for each kind of call.
  bool wants_hints(const TracedCall& call) {
    const std::lock_guard locked(mutex);
    return !traces.empty() || (whole_process && !whole_process->has(call));
  }

  void add(const TracedCall& call) {
    const std::lock_guard locked(mutex);
    for (Trace* trace : traces) trace->calls_.push_back(call);
    if (whole_process) whole_process->add(call);
  }
};

namespace {

/// Starts when the library is loaded, so that it can also tell of a process that makes no call.
class ProcessTrace {
 public:
  ProcessTrace() {
    platform::after_fork_in_child([] {
      Tracers& tracers = Tracers::all();
      // The thread that held the lock is gone.
      std::construct_at(&tracers.mutex);
      if (tracers.whole_process) tracers.whole_process.emplace();
    });
    const std::string given = platform::variable("FOVEAL_TRACE");
    if (given.empty() || switch_from(given) == false) return;
    if (given.ends_with(".toml")) {
      std::error_code without_working_folder;
      table_ = std::filesystem::absolute(platform::path_of(given), without_working_folder);
    }
    Tracers::all().whole_process.emplace();
    Tracers::all().update();
  }
  ProcessTrace(const ProcessTrace&) = delete;

  ~ProcessTrace() {
    Tracers& tracers = Tracers::all();
    const std::lock_guard locked(tracers.mutex);
    if (!tracers.whole_process) return;
    try {
      std::fprintf(stderr, "%s\n", tracers.whole_process->summary().c_str());
      // A helper process that made no call leaves the table of the one that did.
      const std::string rows = tracers.whole_process->workload_table();
      if (!table_.empty() && !rows.empty()) write_atomically(table_, rows);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "FOVEAL_TRACE: %s\n", error.what());
    }
  }

 private:
  std::filesystem::path table_;
} const process_trace;

Tally tally_of(const std::vector<TracedCall>& calls) {
  const std::lock_guard locked(Tracers::all().mutex);
  Tally tally;
  for (const TracedCall& call : calls) tally.add(call);
  return tally;
}

}  // namespace

Trace::Trace() {
  Tracers& tracers = Tracers::all();
  const std::lock_guard locked(tracers.mutex);
  tracers.traces.push_back(this);
  tracers.update();
}

Trace::~Trace() { stop(); }

void Trace::stop() {
  Tracers& tracers = Tracers::all();
  const std::lock_guard locked(tracers.mutex);
  std::erase(tracers.traces, this);
  tracers.update();
}

std::vector<TracedCall> Trace::calls(std::size_t first) const {
  const std::lock_guard locked(Tracers::all().mutex);
  return {calls_.begin() + static_cast<std::ptrdiff_t>(std::min(first, calls_.size())),
          calls_.end()};
}

std::string Trace::summary() const { return tally_of(calls_).summary(); }
std::string Trace::workload_table() const { return tally_of(calls_).workload_table(); }

bool is_tracing() { return Tracers::all().is_any.load(std::memory_order_relaxed); }

void trace_call(const TracedCall& call) { Tracers::all().add(call); }

void trace_call(const Problem& p, const Plan& plan) {
  if (!is_tracing()) return;
  TracedCall call = describe(p, *plan.route);
  if (!call.is_backward && Tracers::all().wants_hints(call)) call.hints = hints_for(p);
  trace_call(call);
}

}  // namespace foveal
