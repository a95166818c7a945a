// What tells the routes apart. routes.cpp gives them all the same costs, splits and launch.
#pragma once

#include "core/route.hpp"
#include "webgpu/attention.hpp"

namespace foveal::webgpu {

/// One tile of a family, on one problem.
struct Tiling {
  int tile = 0;
  int threads = kThreads;
  /// How many separate sums a row's keys go into.
  int sums = 1;
  /// The output channels that are computed, padding included.
  int channels = 0;
  /// With one split.
  Scheme scheme;
  /// What is added to the number of splits that fill the device, before it is rounded down.
  double spare_splits = 0;
};

struct Family {
  std::string_view name;
  std::string_view summary;
  Evidence evidence;
  Features serves;
  /// What a device lacks for it.
  Refusal (*lacks)(const Facts&);
  Refusal (*declines)(const Problem&);
  /// The tiles that suit the problem and fit the device. The first is the default.
  std::vector<Tiling> (*tilings)(const Problem&, const Facts&);
};

extern const Family kDecode;
extern const Family kShort;
extern const Family kNarrow;
extern const Family kFlash;
extern const Family kBroadcast;
extern const Family kMaterialized;
extern const Family kFolded;
extern const Family kMatrix;
extern const Family kMaterializedMatrix;
extern const Family kScalar;

}  // namespace foveal::webgpu
