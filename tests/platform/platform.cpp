// What differs between operating systems. It needs src/platform alone, so it is quick to
// cross-build.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <memory>
#include <thread>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#include "foveal/doctor.hpp"
#include "foveal/error.hpp"
#include "platform/cpus.hpp"
#include "platform/environment.hpp"
#include "platform/files.hpp"
#include "platform/fork.hpp"
#include "platform/per_thread.hpp"
#include "platform/posix.hpp"
#include "platform/shared_library.hpp"
#include "platform/x86.hpp"

namespace foveal::platform {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;
using testing::Optional;
using testing::ThrowsMessage;

/// A folder whose name fits no single code page of Windows.
class Platform : public testing::Test {
 protected:
  Platform() { fs::create_directories(folder); }
  ~Platform() override {
    // Windows keeps the file of a loaded library.
    std::error_code ignored;
    fs::remove_all(folder, ignored);
  }

  [[nodiscard]] fs::path copy_of_module(std::string_view name) const {
    const fs::path copy = folder / SharedLibrary::file_name(name);
    fs::copy_file(FOVEAL_TEST_MODULE, copy, fs::copy_options::overwrite_existing);
    return copy;
  }

  const fs::path folder =
      fs::temp_directory_path() / path_of(fmt::format("foveal é 中 {}", process_id()));
};

TEST_F(Platform, AThreadsOwnObjectIsIntactUntilItIsDestroyed) {
  using Owner = std::shared_ptr<int>;
  const Owner shared = std::make_shared<int>();
  for (int count = 0; count < 20; ++count) {
    std::thread([&] {
      EXPECT_EQ(per_thread<Owner>(), nullptr);
      per_thread<Owner>() = shared;
      EXPECT_EQ(shared.use_count(), 2);
    }).join();
    ASSERT_EQ(shared.use_count(), 1);
  }
}

#ifndef __MINGW32__
TEST_F(Platform, ADestructorThatRunsLaterGetsANewObject) {
  struct Late {
    ~Late() { *seen = per_thread<int>(); }
    int* seen = nullptr;
  };
  int seen = -1;
  std::thread([&] {
    thread_local Late late;
    late.seen = &seen;
    per_thread<int>() = 7;
  }).join();
  EXPECT_EQ(seen, 0);
}
#endif

TEST_F(Platform, AVariableIsReadAsItIsNow) {
  for (const std::string& value : {std::string("a"), std::string("é 中"), std::string(5000, 'x')}) {
    setenv("FOVEAL_TEST_VARIABLE", value.c_str(), 1);
    EXPECT_EQ(variable("FOVEAL_TEST_VARIABLE"), value);
  }
  unsetenv("FOVEAL_TEST_VARIABLE");
  EXPECT_EQ(variable("FOVEAL_TEST_VARIABLE"), "");
}

TEST_F(Platform, AFileOfTheCacheIsReplacedWhole) {
  const std::string before = variable("FOVEAL_CACHE_DIR");
  setenv("FOVEAL_CACHE_DIR", text_of(folder).c_str(), 1);
  const fs::path file = cache_dir() / "below" / "entry";
  setenv("FOVEAL_CACHE_DIR", before.c_str(), 1);
  write_atomically(file, "a longer text\n");
  write_atomically(file, "two\nlines\n");
  EXPECT_THAT(read_start(folder / "below" / "entry", 100), Optional(std::string("two\nlines\n")));
  EXPECT_EQ(std::distance(fs::directory_iterator(file.parent_path()), {}), 1);
}

TEST_F(Platform, ALibraryGivesItsFunctionsAndNamesThoseThatItLacks) {
  const std::string file = text_of(copy_of_module("loaded"));
  EXPECT_FALSE(SharedLibrary::is_loaded(file));
  const SharedLibrary library(file);
  EXPECT_TRUE(SharedLibrary::is_loaded(file));
  int (*const count_calls)() = library["foveal_count_calls"];
  EXPECT_EQ(count_calls(), 1);
  EXPECT_EQ(library.find("absent"), nullptr);
  EXPECT_THAT([&] { library["absent"]; }, ThrowsMessage<Error>(HasSubstr("it has no absent")));
}

TEST_F(Platform, ALibraryThatCannotBeLoadedSaysWhich) {
  const SharedLibrary library("foveal_absent");
  EXPECT_THAT(library.failure(), Optional(HasSubstr("foveal_absent")));
  EXPECT_EQ(library.find("malloc"), nullptr);
  EXPECT_THAT([&] { library["f"]; }, ThrowsMessage<Error>(HasSubstr("cannot load")));
}

TEST_F(Platform, TheProcessHasTheFunctionsOfItsLibraries) {
  EXPECT_NE(SharedLibrary::of_process().find("malloc"), nullptr);
  EXPECT_EQ(SharedLibrary::of_process().find("foveal_absent"), nullptr);
}

TEST_F(Platform, ALibraryOutlivesItsLastHandle) {
  const fs::path file = copy_of_module("pinned");
  const auto load_call_and_close = [&] {
#ifdef _WIN32
    HMODULE handle = LoadLibraryW(file.c_str());
    auto* symbol = reinterpret_cast<void*>(GetProcAddress(handle, "foveal_count_calls"));
    const int calls = reinterpret_cast<int (*)()>(symbol)();
    FreeLibrary(handle);
#else
    void* handle = dlopen(file.c_str(), RTLD_NOW);
    const int calls = reinterpret_cast<int (*)()>(dlsym(handle, "foveal_count_calls"))();
    dlclose(handle);
#endif
    return calls;
  };
  EXPECT_EQ(load_call_and_close(), 1);
  EXPECT_EQ(load_call_and_close(), 2);
}

#ifdef _WIN32
TEST_F(Platform, TheUsableCpusFollowTheAffinityMask) {
  DWORD_PTR allowed = 0;
  DWORD_PTR all = 0;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
  ASSERT_TRUE(SetProcessAffinityMask(GetCurrentProcess(), allowed & ~(allowed - 1)));
  EXPECT_EQ(usable_cpus(), 1);
  SetProcessAffinityMask(GetCurrentProcess(), allowed);
}
#endif

#if defined(__x86_64__) && !defined(_MSC_VER)
TEST_F(Platform, TheInstructionSetsAreThoseThatTheCompilersRuntimeFinds) {
  EXPECT_EQ(has_ssse3(), __builtin_cpu_supports("ssse3") != 0);
  EXPECT_EQ(has_avx2(), __builtin_cpu_supports("avx2") != 0);
  EXPECT_EQ(has_avx512(), __builtin_cpu_supports("avx512bw") != 0);
  EXPECT_EQ(has_avx512vnni(), __builtin_cpu_supports("avx512vnni") != 0);
  EXPECT_EQ(has_avx512bf16(), __builtin_cpu_supports("avx512bf16") != 0);
  EXPECT_EQ(is_amd(), __builtin_cpu_is("amd") != 0);
}
#endif

}  // namespace
}  // namespace foveal::platform
