#include "tuning/race.hpp"

#include <algorithm>
#include <chrono>

#include "core/fail.hpp"
#include "core/settings.hpp"

namespace foveal::tuning {
namespace {

constexpr int kMostRuns = 5;
/// A candidate whose first run takes this many times the best one's gets no second.
constexpr double kHopeless = 1.5;
/// A smaller gain may be noise.
constexpr double kWinningShare = 0.97;

double median(std::vector<double> times) {
  std::ranges::sort(times);
  return times[times.size() / 2];
}

class Referee {
 public:
  explicit Referee(const Race& race) : race_(race), start_(race.now()) {
    outcome_.laps.resize(race.candidates);
  }

  Outcome decide() {
    report(0);
    probe_incumbent();
    for (size_t index = 1; index < race_.candidates; ++index) {
      report(index);
      if (!outcome_.laps[0].seconds) {
        outcome_.laps[index].skipped = "the first candidate gave no result to compare with";
      } else if (elapsed() + (1 + runs_ + 2 * final_rounds()) * run_cost_ > race_.time_limit) {
        outcome_.laps[index].skipped = "the time limit was reached";
      } else {
        try_challenger(index);
      }
    }
    if (leader_ != 0) hold_final();
    report(race_.candidates);
    outcome_.seconds = elapsed();
    return outcome_;
  }

 private:
  [[nodiscard]] double elapsed() const { return race_.now() - start_; }
  [[nodiscard]] int final_rounds() const { return 2 * runs_ + 1; }
  [[nodiscard]] double seconds(size_t index) const { return *outcome_.laps[index].seconds; }

  void report(size_t done) const {
    if (race_.progress) race_.progress(static_cast<int>(done), static_cast<int>(race_.candidates));
  }

  /// Whether `action` got through. If not, the candidate is out.
  template <class Action>
  bool survives(size_t index, const Action& action) {
    Refusal fault;
    try {
      fault = action();
    } catch (const Error& error) {
      fault = error.what();
    }
    if (fault) outcome_.laps[index] = {.skipped = *fault};
    return !fault;
  }

  /// Its time sets how many runs each candidate can have.
  void probe_incumbent() {
    survives(0, [&]() -> Refusal {
      if (Refusal fault = race_.warm_up(0)) return fault;
      const double before = elapsed();
      std::vector times{race_.time(0)};
      run_cost_ = std::max(elapsed() - before, 1e-9);
      // Beside its runs a candidate has a warm-up and a check, and the final is like four more.
      const double each =
          (race_.time_limit - elapsed()) / static_cast<double>(race_.candidates + 4);
      runs_ = static_cast<int>(clamp<double>(each / run_cost_ - 2, 1, kMostRuns));
      while (std::ssize(times) < runs_) times.push_back(race_.time(0));
      outcome_.laps[0].seconds = median(times);
      return std::nullopt;
    });
  }

  void try_challenger(size_t index) {
    survives(index, [&]() -> Refusal {
      if (Refusal fault = race_.warm_up(index)) return fault;
      std::vector times{race_.time(index)};
      while (std::ssize(times) < runs_ && times[0] < kHopeless * seconds(leader_)) {
        times.push_back(race_.time(index));
      }
      outcome_.laps[index].seconds = median(times);
      if (seconds(index) < seconds(leader_)) leader_ = index;
      return std::nullopt;
    });
  }

  /// The best of many noisy times flatters its candidate, and clocks drift during a race.
  void hold_final() {
    survives(leader_, [&] {
      std::vector<double> incumbent;
      std::vector<double> challenger;
      for (int round = 0; round < final_rounds(); ++round) {
        incumbent.push_back(race_.time(0));
        challenger.push_back(race_.time(leader_));
      }
      outcome_.laps[0].seconds = median(incumbent);
      outcome_.laps[leader_].seconds = median(challenger);
      if (seconds(leader_) < kWinningShare * seconds(0)) outcome_.winner = leader_;
      return Refusal();
    });
  }

  const Race& race_;
  double start_;
  Outcome outcome_;
  size_t leader_ = 0;
  int runs_ = 1;
  /// What one timed run of the incumbent takes from the limit.
  double run_cost_ = 0;
};

}  // namespace

double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Outcome race(const Race& race) { return Referee(race).decide(); }

void log_outcome(std::string_view shape, const Outcome& outcome,
                 const std::function<std::string(size_t)>& name_of) {
  if (!settings_in_force().tuning_log) return;
  const auto timed =
      std::ranges::count_if(outcome.laps, [](const Lap& lap) { return !!lap.seconds; });
  const auto result = [&](size_t index) {
    return fmt::format("{} {:.1f} us", name_of(index), *outcome.laps[index].seconds * 1e6);
  };
  const std::string line = fmt::format(
      "foveal: tuned {}: timed {} of {} candidates in {:.0f} ms; winner {}, first pick {}\n", shape,
      timed, outcome.laps.size(), outcome.seconds * 1e3, result(outcome.winner), result(0));
  std::fputs(line.c_str(), stderr);
}

}  // namespace foveal::tuning
