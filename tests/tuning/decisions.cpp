// The race on a clock of the test's own, and the settings.
#include <cstdlib>

#include "core/settings.hpp"
#include "core/support.hpp"
#include "tuning/race.hpp"

namespace foveal::verify {
namespace {

class TuningRace : public testing::Test {
 protected:
  /// A warm-up takes as long as a run.
  tuning::Outcome race(double time_limit = 1000) {
    runs.assign(seconds.size(), 0);
    const auto time = [&](size_t index) {
      const double taken = seconds[index] * disturb(index, runs[index]++);
      clock += taken;
      return taken;
    };
    const auto warm_up = [&](size_t index) {
      time(index);
      return index == wrong ? Refusal("wrong") : Refusal();
    };
    return tuning::race(
        {seconds.size(), warm_up, time, time_limit, progress, [&] { return clock; }});
  }

  std::vector<double> seconds{4, 3, 1, 2};
  /// Multiplies the time of a candidate's nth run, or throws.
  std::function<double(size_t, int)> disturb = [](size_t, int) { return 1; };
  std::function<void(int, int)> progress;
  size_t wrong = -1;
  double clock = 0;
  std::vector<int> runs;
};

TEST_F(TuningRace, TheFastestWins) {
  std::vector<int> reports;
  progress = [&](int done, int total) { reports.push_back(10 * done + total); };
  const tuning::Outcome outcome = race();
  EXPECT_EQ(outcome.winner, 2);
  EXPECT_EQ(outcome.laps[0].seconds, 4);
  EXPECT_EQ(outcome.laps[2].seconds, 1);
  EXPECT_EQ(outcome.seconds, clock);
  EXPECT_THAT(reports, testing::ElementsAre(4, 14, 24, 34, 44));
  EXPECT_EQ(runs[3], 2) << "a hopeless candidate gets one timed run";
}

TEST_F(TuningRace, TheIncumbentKeepsItsPlaceAgainstNoise) {
  seconds = {1, 0.98};
  EXPECT_EQ(race().winner, 0);
  seconds = {1, 1.1};
  disturb = [](size_t index, int run) { return index == 1 && run <= 5 ? 0.5 : 1; };
  EXPECT_EQ(race().winner, 0) << "a lucky start";
  disturb = [](size_t index, int run) { return index == 0 && run <= 5 ? 2 : 1; };
  EXPECT_EQ(race().winner, 0) << "a device that was still waking";
}

TEST_F(TuningRace, AWrongCandidateIsNeverTimed) {
  wrong = 2;
  const tuning::Outcome outcome = race();
  EXPECT_EQ(outcome.winner, 3);
  EXPECT_THAT(outcome.laps[2], testing::FieldsAre(std::nullopt, "wrong"));
  EXPECT_EQ(runs[2], 1);
}

TEST_F(TuningRace, ACandidateThatFailsAtAnyRunDoesNotWin) {
  race();
  const int all_runs = runs[2];
  for (int failing = 0; failing < all_runs; ++failing) {
    disturb = [failing](size_t index, int run) {
      return index == 2 && run == failing ? throw Error(ErrorKind::device, "broke") : 1;
    };
    const tuning::Outcome outcome = race();
    EXPECT_NE(outcome.winner, 2) << failing;
    EXPECT_EQ(outcome.laps[2].skipped, "broke");
  }
}

TEST_F(TuningRace, WithoutTheIncumbentNothingIsTried) {
  wrong = 0;
  EXPECT_EQ(race().winner, 0);
  EXPECT_THAT(runs, testing::ElementsAre(1, 0, 0, 0));
}

TEST_F(TuningRace, SlowShapesGetFewerRunsAndThenFewerCandidates) {
  seconds.assign(60, 1);
  race(1000);
  EXPECT_EQ(runs[59], 6);
  race(200);
  EXPECT_EQ(runs[59], 2);
  seconds[3] = 0.5;
  for (const double limit : {20.0, 60.0}) {
    const tuning::Outcome outcome = race(limit);
    EXPECT_LE(outcome.seconds, limit);
    EXPECT_EQ(outcome.winner, 3);
    EXPECT_EQ(outcome.laps[59].skipped, "the time limit was reached");
  }
  EXPECT_EQ(race(1).winner, 0);
  EXPECT_EQ(runs[0] + runs[1], 2) << "only the probe";
}

Settings with_variable(const char* name, const char* text) {
  setenv(name, text, 1);
  const std::shared_ptr<void> restore(nullptr, [=](void*) { unsetenv(name); });
  return settings_from_environment();
}

TEST(TuningSettings, ComeFromTheEnvironmentAsPeopleTypeThem) {
  EXPECT_EQ(with_variable("FOVEAL_TUNING", "0"), Settings{.tuning = false});
  EXPECT_EQ(with_variable("FOVEAL_TUNING", ""), Settings{});
  EXPECT_EQ(with_variable("FOVEAL_DECOMPOSED_TUNING", "Off"), Settings{.decomposed_tuning = false});
  EXPECT_EQ(with_variable("FOVEAL_DECOMPOSED_TUNING", "auto"), Settings{});
  EXPECT_EQ(with_variable("FOVEAL_F16_SCORES", " true\r"), Settings{.f16_scores = true});
  EXPECT_EQ(with_variable("FOVEAL_TUNING_LOG", "on"), Settings{.tuning_log = true});
  for (const auto& [text, bytes] : {std::pair{"4096", 4096},
                                    {"512MiB", 512 << 20},
                                    {"1 gib", 1 << 30},
                                    {"64k", 64 << 10},
                                    {"2MB", 2'000'000}}) {
    EXPECT_EQ(with_variable("FOVEAL_SCORE_BUDGET", text).score_budget, bytes) << text;
  }
}

TEST(TuningSettings, AMalformedOneIsNamedAndChangesNothing) {
  for (const char* name : {"FOVEAL_TUNING", "FOVEAL_DECOMPOSED_TUNING", "FOVEAL_SCORE_BUDGET",
                           "FOVEAL_F16_SCORES", "FOVEAL_TUNING_LOG"}) {
    EXPECT_THAT(error_from([&] { with_variable(name, "maybe"); }),
                testing::StartsWith(std::string(name) + " is 'maybe', expected"));
  }
  const Settings before = settings();
  for (const char* text : {"0", "-1", "1.5GiB", "2TiB", "1025GiB", "MiB", "99999999999999999999"}) {
    EXPECT_THAT(error_from([&] { set_setting("score_budget", text); }), HasSubstr("score_budget"));
  }
  EXPECT_THAT(error_from([] { set_settings({.score_budget = 0}); }), HasSubstr("score_budget"));
  EXPECT_THAT(error_from([] { set_setting("tunning", "on"); }), HasSubstr("one of tuning, "));
  EXPECT_EQ(settings(), before);
}

}  // namespace
}  // namespace foveal::verify
