#include "shader/model.hpp"

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>

namespace foveal::model {

Current current;

namespace {

namespace context = boost::context;

constexpr int kMostThreads = 1024;
constexpr int kScheduler = kMostThreads;
constexpr std::size_t kStackBytes = 128 << 10;
constexpr Site kEnd{"the kernel's end", 0};

bool operator==(Site a, Site b) { return a.what == b.what && a.line == b.line; }

std::string name(Site site) {
  return site.line == 0 ? site.what : site.what + (" in line " + std::to_string(site.line));
}

/// The fibres outlive a launch: each runs one kernel after another.
struct Machine {
  std::array<context::fiber, kMostThreads + 1> fibres;
  int running = kScheduler;
  int previous = kScheduler;

  const Launch* launch = nullptr;
  const std::function<void()>* kernel = nullptr;
  std::string failure;

  int first_thread = 0;  ///< Of the running wave.
  int lane_step = 1;     ///< Odd, so that it leads through all lanes and back to 0.
  Site site = kEnd;      ///< Where lane 0 waits.
  std::uint64_t agreed = 0;

  void switch_to(int fibre) {
    previous = std::exchange(running, fibre);
    context::fiber suspended = std::move(fibres[fibre]).resume();
    fibres[previous] = std::move(suspended);
  }

  void switch_to_lane(int lane) {
    current.lane = lane;
    current.thread = first_thread + lane;
    current.agreed = current.replayed = 0;
    if (lane == 0) current.tape.clear();
    switch_to(current.thread);
  }

  /// Without an operation the whole wave stops, for the scheduler.
  void arrive(Site at, void (*operation)()) {
    if (current.lane == 0) site = at, agreed = current.agreed;
    if (!(at == site)) diverge("lanes of a wave", site, at);
    if (current.agreed != agreed || current.replayed != current.tape.size())
      fault("the lanes of a wave differ in a matrix operation");
    const int next = (current.lane + lane_step) & (launch->lanes - 1);
    if (next == 0 && operation == nullptr) return switch_to(kScheduler);
    if (next == 0) operation();
    switch_to_lane(next);
  }

  [[noreturn]] static void diverge(const std::string& who, Site one, Site other) {
    throw std::runtime_error(who + " diverge, to " + name(one) + " and " + name(other));
  }

  void start(int thread) {
    // Stacks of one size would share the same few sets of the cache.
    context::fixedsize_stack stack(kStackBytes + std::size_t{320} * (thread % kMostLanes));
    fibres[thread] = {std::allocator_arg, stack, [this](context::fiber&& from) {
                        fibres[previous] = std::move(from);
                        serve();
                        return context::fiber{};
                      }};
  }

  void serve() {
    try {
      for (;;) {
        (*kernel)();
        arrive(kEnd, nullptr);
      }
    } catch (const std::runtime_error& error) {
      failure = error.what() + (", in thread " + std::to_string(current.thread));
    }
    switch_to(kScheduler);
  }

  /// Runs each wave up to its next barrier. Returns false at the kernel's end.
  bool run_phase(std::span<int> waves, std::mt19937_64& random) {
    std::ranges::shuffle(waves, random);
    Site reached = kEnd;
    for (const int wave : waves) {
      first_thread = wave * launch->lanes;
      lane_step = static_cast<int>(random() % kMostLanes) | 1;
      switch_to_lane(0);
      if (!failure.empty()) throw std::runtime_error(std::exchange(failure, ""));
      if (wave == waves.front()) reached = site;
      if (!(site == reached)) diverge("the waves of a threadgroup", reached, site);
    }
    return !(reached == kEnd);
  }
};

Machine& machine = *new Machine;

struct Shuffle {
  std::uint32_t value;
  int from_lane;
  std::uint32_t result = 0;

  static void apply(const auto& lane) {
    const int lanes = machine.launch->lanes;
    for (int i = 0; i < lanes; ++i) {
      if (lane(i).from_lane < 0 || lane(i).from_lane >= lanes) fault("a shuffle from no lane");
      lane(i).result = lane(lane(i).from_lane).value;
    }
  }
};

struct Ballot {
  std::uint64_t votes;

  static void apply(const auto& lane) {
    std::uint64_t all = 0;
    for (int i = 0; i < machine.launch->lanes; ++i) all |= lane(i).votes << i;
    for (int i = 0; i < machine.launch->lanes; ++i) lane(i).votes = all;
  }
};

}  // namespace

void fault(const char* what) { throw std::runtime_error(what); }

void barrier(int line) { machine.arrive({"the barrier", line}, nullptr); }

void meet(Site site, void (*operation)()) { machine.arrive(site, operation); }

std::uint32_t shuffle(std::uint32_t value, int from_lane, int line) {
  Shuffle own{value, from_lane};
  collective({"the shuffle", line}, own);
  return own.result;
}

std::uint64_t ballot(bool condition, int line) {
  Ballot own{condition ? 1U : 0U};
  collective({"the vote", line}, own);
  return own.votes;
}

void find_region(std::uintptr_t address, std::size_t bytes, bool writes) {
  for (const Region& region : machine.launch->regions) {
    if (region.begin <= address && address + bytes <= region.end &&
        (region.is_writable || !writes)) {
      current.last_region = region;
      return;
    }
  }
  fault(writes ? "a write outside the launch's outputs" : "a read outside the launch's arrays");
}

Counts run(const Launch& launch, const std::function<void()>& kernel) {
  if (launch.threads > kMostThreads || launch.threads % launch.lanes != 0) {
    fault("a threadgroup is not whole waves of at most 1024 threads");
  }
  std::vector<char> shared(launch.shared_bytes);
  current = {};
  current.threads = launch.threads;
  current.shared = shared.data();
  current.shared_bytes = shared.size();
  machine.launch = &launch;
  machine.kernel = &kernel;
  for (int thread = 0; thread < launch.threads; ++thread) {
    if (!machine.fibres[thread]) machine.start(thread);
  }
  std::vector<int> waves(launch.threads / launch.lanes);
  std::iota(waves.begin(), waves.end(), 0);
  std::mt19937_64 random(launch.seed);
  try {
    for (; current.group < launch.groups; ++current.group) {
      std::ranges::fill(shared, static_cast<char>(0xFF));
      while (machine.run_phase(waves, random)) ++current.counts.barriers;
    }
  } catch (const std::runtime_error& error) {
    // The fibres are stuck in the middle of the kernel.
    for (context::fiber& fibre : machine.fibres) fibre = {};
    throw std::runtime_error(error.what() + (" of threadgroup " + std::to_string(current.group)));
  }
  return current.counts;
}

}  // namespace foveal::model
