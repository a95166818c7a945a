#include "core/features.hpp"

namespace foveal {

Features Features::used_by(const Problem& p) {
  Features used;
  for_each_feature(p, [&](const FeatureUse& use) {
    if (use.amount != 0) used = used | Features{use.feature};
  });
  return used;
}

std::vector<std::string> Features::names() const {
  std::vector<std::string> all;
  for_each_feature({}, [&](const FeatureUse& use) {
    if (has(use.feature)) all.emplace_back(use.name);
  });
  return all;
}

}  // namespace foveal
