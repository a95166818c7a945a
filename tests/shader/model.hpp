// A software model of a GPU's threadgroups. Each thread is a fibre, and runs until it needs others.
//
// It is stricter than hardware, so that luck hides no mistake. Threadgroup memory starts as NaN.
// Every access is checked for bounds and alignment. All lanes of a wave must meet at the same
// collective, and all threads at the same barrier. Between barriers the waves run one after
// another, in an order that the seed shuffles.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace foveal::model {

/// Device memory that a launch may touch.
struct Region {
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  bool is_writable = false;
};

struct Launch {
  int groups = 1;
  int threads = 1;  ///< Whole waves.
  int lanes = 32;
  int shared_bytes = 0;
  std::uint64_t seed = 0;
  std::vector<Region> regions{};
};

struct Counts {
  std::int64_t device_bytes = 0;
  /// One for each that a whole threadgroup passes.
  std::int64_t barriers = 0;
};

/// Runs `kernel` on every thread. Throws `std::runtime_error` at the first fault. One at a time.
Counts run(const Launch& launch, const std::function<void()>& kernel);

// The rest is for kernels.

inline constexpr int kMostLanes = 64;
using Matrix8x8 = std::array<float, 64>;

/// The running thread, and what it needs at hand.
struct Current {
  int group = 0;
  int thread = 0;
  int lane = 0;
  int threads = 0;
  char* shared = nullptr;
  std::size_t shared_bytes = 0;
  Region last_region;
  Counts counts;
  /// Since the wave last met: what `agree` got, and the results of matrix operations.
  std::uint64_t agreed = 0;
  std::size_t replayed = 0;
  std::vector<Matrix8x8> tape;
  std::array<void*, kMostLanes> operands{};
};
extern Current current;

/// A place in the source.
struct Site {
  const char* what;
  int line;
};

[[noreturn]] void fault(const char* what);
void barrier(int line);
/// Waits for the wave, and has the last lane to come call `operation`.
void meet(Site site, void (*operation)());

/// Calls `Operands::apply(each lane's operands)` once for the wave.
template <class Operands>
void collective(Site site, Operands& own) {
  current.operands[current.lane] = &own;
  meet(site, [] {
    Operands::apply(
        [](int lane) -> Operands& { return *static_cast<Operands*>(current.operands[lane]); });
  });
}

std::uint32_t shuffle(std::uint32_t value, int from_lane, int line);
std::uint64_t ballot(bool condition, int line);

// Lane 0 runs first. So an operation whose operands are whole in memory or in lane 0 needs no
// meeting, which is most of the model's cost.

/// Faults at the next meeting unless all lanes gave the same values since the last.
inline void agree(std::uint64_t value) { current.agreed = current.agreed * 3 + value; }

/// The next of the results that lane 0 put on the tape.
inline const Matrix8x8& replay() {
  if (current.replayed == current.tape.size()) {
    fault("the lanes of a wave differ in a matrix operation");
  }
  return current.tape[current.replayed++];
}

void find_region(std::uintptr_t address, std::size_t bytes, bool writes);

/// Checks an access to device memory.
inline void access(const unsigned char* at, std::size_t bytes, bool writes) {
  const auto address = reinterpret_cast<std::uintptr_t>(at);
  const Region& last = current.last_region;
  if (address < last.begin || address + bytes > last.end || (writes && !last.is_writable)) {
    find_region(address, bytes, writes);
  }
  if (address % bytes != 0) fault("a misaligned access to device memory");
  current.counts.device_bytes += static_cast<std::int64_t>(bytes);
}

/// Checks an access to threadgroup memory.
inline void access(const char* at, std::size_t bytes, bool /*writes*/) {
  const auto offset = static_cast<std::size_t>(at - current.shared);
  if (offset > current.shared_bytes || offset + bytes > current.shared_bytes) {
    fault("an access outside threadgroup memory");
  }
  if (offset % bytes != 0) fault("a misaligned access to threadgroup memory");
}

}  // namespace foveal::model

#define FOVEAL_ACCESS(at, bytes, writes) foveal::model::access(at, bytes, writes)
#define FOVEAL_INLINE inline
#define FOVEAL_UNROLL
#define FOVEAL_ROLLED
#define FOVEAL_IN_ORDER() (void)0
#define FOVEAL_PIN(x)
#define FOVEAL_PIN_UNIFORM(x)
