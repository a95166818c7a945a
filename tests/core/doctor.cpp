#include "verify/doctor.hpp"

#include <cstdlib>
#include <fstream>

#include "core/support.hpp"

namespace foveal::verify {
namespace {

namespace fs = std::filesystem;

class Doctor : public WithCacheDir {
 protected:
  [[nodiscard]] std::vector<fs::path> records() const {
    return {fs::directory_iterator(folder_ / "passes"), {}};
  }
  static const Route& prefill() { return *find_route("cpu.prefill").second; }
};

TEST_F(Doctor, PassesARightRoute) {
  if (FOVEAL_SANITIZE) GTEST_SKIP() << "the conformance suite runs the same cases";
  const Checkup checkup = check_route("cpu.prefill");
  EXPECT_TRUE(checkup.passed()) << testing::PrintToString(checkup.failures);
  EXPECT_GE(checkup.cases, 100);
  EXPECT_FALSE(has_passed("cpu.prefill"));
}

TEST_F(Doctor, FailsARouteThatIgnoresOneOption) {
  if (FOVEAL_SANITIZE) GTEST_SKIP() << "the conformance suite runs the same cases";
  Route route = prefill();
  route.launch = [](const Problem& p, Variant variant, std::byte* memory, const Context& context) {
    Problem without_sinks = p;
    without_sinks.sinks = {};
    prefill().launch(without_sinks, variant, memory, context);
  };
  const Checkup checkup = examine(route, {});
  EXPECT_FALSE(checkup.passed());
  EXPECT_THAT(checkup.failures, testing::Each(HasSubstr(" sinks")));
}

TEST_F(Doctor, TriesWhatNoDrawHas) {
  Route route = prefill();
  route.bid = [](const Problem& p, const Context&) {
    return p.extra ? Bid{} : Bid{"it wants a second segment"};
  };
  route.launch = [](const Problem&, Variant, std::byte*, const Context&) {
    throw Error(ErrorKind::device, "the device is lost");
  };
  EXPECT_THAT(examine(route, {}).failures, testing::ElementsAre(HasSubstr("extra")));
}

TEST_F(Doctor, StopsAtADeviceFault) {
  Route route = prefill();
  route.launch = [](const Problem&, Variant, std::byte*, const Context&) {
    throw Error(ErrorKind::device, "the device is lost");
  };
  EXPECT_THAT(examine(route, {}).failures, testing::ElementsAre(HasSubstr("the device is lost")));
}

TEST_F(Doctor, NoCaseIsNoPass) { EXPECT_FALSE(Checkup{}.passed()); }

TEST_F(Doctor, RefusesUnknownRoutesAndDevices) {
  EXPECT_THAT(error_from([] { check_route("../cpu"); }), HasSubstr("route is '../cpu'"));
  for (const int index : {-1, 1}) {
    EXPECT_THAT(
        error_from([&] { record_check("cpu.decode", index, true); }, ErrorKind::unsupported),
        HasSubstr("no device"));
  }
}

TEST_F(Doctor, RecordsAndWithdrawsEachRouteAlone) {
  record_check("cpu.decode", 0, false);
  record_check("cpu.decode", 0, true);
  record_check("cpu.prefill", 0, true);
  record_check("cpu.decode", 0, false);
  EXPECT_FALSE(has_passed("cpu.decode"));
  EXPECT_TRUE(has_passed("cpu.prefill"));
}

TEST_F(Doctor, OtherVersionsDevicesAndDamageAreNoPass) {
  record_check("cpu.decode", 0, true);
  const fs::path path = records().at(0);
  std::string text;
  std::getline(std::ifstream(path), text, '\0');
  const auto with = [&](const std::string& label) {
    return std::string(text).insert(text.find(label) + label.size(), "9");
  };
  for (const std::string& other : {with("pass "), with("version "), with("device "), text + "x",
                                   text.substr(0, text.size() - 1), std::string()}) {
    std::ofstream(path) << other;
    EXPECT_FALSE(has_passed("cpu.decode")) << other;
  }
  record_check("cpu.decode", 0, true);
  EXPECT_TRUE(has_passed("cpu.decode"));
}

TEST_F(Doctor, ProcessesRecordAtOnce) {
  std::vector<Child> children;
  for (const char* route : {"cpu.decode", "cpu.prefill", "cpu.decode", "cpu.prefill"}) {
    children.emplace_back([&] {
      for (int round = 0; round < 100; ++round) {
        record_check(route, 0, true);
        if (!has_passed(route)) return false;
      }
      return true;
    });
  }
  for (const Child& child : children) EXPECT_TRUE(child.succeeds());
  EXPECT_EQ(records().size(), 2U);
}

TEST_F(Doctor, AnUnusableFolderIsNamedAndLeftAlone) {
  std::ofstream(folder_) << "a file";
  EXPECT_THAT([] { record_check("cpu.decode", 0, true); },
              testing::ThrowsMessage<fs::filesystem_error>(HasSubstr(folder_.string())));
  EXPECT_FALSE(has_passed("cpu.decode"));
  EXPECT_EQ(fs::file_size(folder_), 6U);
}

TEST_F(Doctor, FindsTheUsersCacheFolder) {
  const Child child([] {
    setenv("FOVEAL_CACHE_DIR", "", 1);
    for (const char* variable : {"XDG_CACHE_HOME", "LOCALAPPDATA", "HOME"}) unsetenv(variable);
    if (!cache_dir().empty() || has_passed("cpu.decode")) return false;
    setenv("HOME", "/home/user", 1);
    if (cache_dir() != "/home/user/.cache/foveal") return false;
    setenv("XDG_CACHE_HOME", "/fast", 1);
    return cache_dir() == "/fast/foveal";
  });
  EXPECT_TRUE(child.succeeds());
}

}  // namespace
}  // namespace foveal::verify
