// Seeded damage to the texts that Foveal parses. Each is refused, ignored or read as what it says.
#include "core/fail.hpp"
#include "core/settings.hpp"
#include "core/support.hpp"
#include "core/validate.hpp"
#include "dispatch/doctor_records.hpp"
#include "platform/files.hpp"
#include "tuning/memo.hpp"
#include "tuning/store.hpp"
#include "tuning/winners.hpp"

namespace foveal::verify {
namespace {

namespace fs = std::filesystem;

class Fuzz : public WithCacheDir {
 protected:
  void TearDown() override {
    clear_tuning();
    WithCacheDir::TearDown();
  }

  /// Up to three edits: a byte changed, a run removed or repeated, the end cut, or a word put in.
  std::string damaged(std::string text) {
    for (int edits = random_.between(0, 3); edits > 0; --edits) {
      const int at = random_.between(0, static_cast<int>(text.size()));
      const int kind = random_.between(0, 4);
      if (kind == 0) text.replace(at, 1, 1, static_cast<char>(random_.between(0, 255)));
      if (kind == 1) text.erase(at, random_.between(1, 9));
      if (kind == 2) text.insert(at, text.substr(at, random_.between(1, 200)));
      if (kind == 3) text.resize(at);
      if (kind == 4) {
        text.insert(at, random_.pick<const char*>({"-", " ", "\n", "{}", "%n", "\ncheck ", "GiB",
                                                   "2147483647", "9223372036854775808"}));
      }
    }
    return text;
  }

  /// The one file below the cache folder.
  fs::path stored_file() {
    for (const auto& entry : fs::recursive_directory_iterator(folder_)) {
      if (entry.is_regular_file()) return entry;
    }
    return {};
  }

  Random random_{11};
};

TEST_F(Fuzz, ASettingIsRefusedOrReadsBackAsItself) {
  const Settings before = settings();
  int taken = 0;
  for (int round = 0; round < 3000; ++round) {
    const auto texts = setting_texts();
    const auto& [name, old] = texts[round % texts.size()];
    const std::string text = damaged(old);
    if (error_from([&, &name = name] { set_setting(name, text); }) != "no error") {
      ASSERT_EQ(setting_texts(), texts) << text;
      continue;
    }
    ++taken;
    const Settings now = settings();
    ASSERT_GT(now.score_budget, 0) << text;
    set_setting(name, setting_text(name));
    ASSERT_EQ(settings(), now) << text;
  }
  set_settings(before);
  EXPECT_GT(taken, 500);
}

TEST_F(Fuzz, ADamagedTuningEntryIsIgnored) {
  tuning::save_entry(tuning::Section::routes, "a key", "cpu.decode 0 3");
  const fs::path path = stored_file();
  const std::string whole = *read_start(path, 4096);
  testing::internal::CaptureStderr();
  for (int round = 0; round < 400; ++round) {
    const std::string text = damaged(whole);
    write_atomically(path, text);
    EXPECT_EQ(tuning::load_entry(tuning::Section::routes, "a key").has_value(), text == whole)
        << text;
  }
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("is damaged"));
}

TEST_F(Fuzz, AnyWinnerUnderARightChecksumGivesTheRightResult) {
  const Sample sample({.queries = 3, .keys = 40, .heads = 2});
  const Problem p = validate(sample.call);
  const std::string key =
      fmt::format("{}; any route; {}", tuning::device_key(backend_for(DeviceKind::cpu), {}),
                  tuning::describe_bucket(p, {}));
  int followed = 0;
  testing::internal::CaptureStderr();
  for (int round = 0; round < 300; ++round) {
    const std::string winner = damaged("cpu.decode 1 2");
    tuning::save_entry(tuning::Section::routes, key, winner);
    ++tuning::generation;
    EXPECT_EQ(faults_of(sample), "") << winner;
    followed +=
        tuning::stored_winner(backend_for(DeviceKind::cpu).routes(), p, "", {}).route != nullptr
            ? 1
            : 0;
  }
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("names a route"));
  EXPECT_GT(followed, 50);
}

TEST_F(Fuzz, ADamagedRecordOfDoctorsIsNoPass) {
  const Route& route = backend_for(DeviceKind::cpu).routes().front();
  store_record(route, {}, true);
  const fs::path path = stored_file();
  const std::string whole = *read_start(path, 4096);
  for (int round = 0; round < 400; ++round) {
    const std::string text = damaged(whole);
    write_atomically(path, text);
    ASSERT_EQ(load_record(route, {}), text == whole) << text;
  }
}

}  // namespace
}  // namespace foveal::verify
