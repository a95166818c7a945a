#include <gtest/gtest.h>

#include "cuda/runtime/versions.hpp"

namespace foveal::cuda {
namespace {

TEST(NvidiaVersions, OnlyTheB300JoinsAnotherGpusFamily) {
  EXPECT_EQ(family_of(103), 100);
  for (const int own : {80, 89, 90, 100, 101, 110, 120, 121}) EXPECT_EQ(family_of(own), own);
}

TEST(NvidiaVersions, TooOldADriverIsToldWhichIsNeeded) {
  EXPECT_EQ(driver_shortfall(12020, 13000),
            "the driver is for CUDA 12.2, and this build's CUDA 13.0 needs driver 580 or newer");
  EXPECT_EQ(driver_shortfall(0, 12090),
            "there is no NVIDIA driver, and this build's CUDA 12.9 needs driver 525 or newer");
}

}  // namespace
}  // namespace foveal::cuda
