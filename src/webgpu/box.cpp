#include "webgpu/box.hpp"

#include "core/fail.hpp"

namespace foveal::webgpu {
namespace {

std::array<Box, 2> halves(const Box& box, Axis axis) {
  std::array both{box, box};
  (both[0].*axis).hi = (both[1].*axis).lo = (box.*axis).lo + ceil_div((box.*axis).size(), 2);
  return both;
}

}  // namespace

std::vector<Box> cut(const Box& whole, const std::vector<Axis>& axes,
                     const std::function<double(const Box&)>& excess) {
  if (excess(whole) == 0) return {whole};
  Axis best = nullptr;
  double least = 0;
  for (const Axis axis : axes) {
    if ((whole.*axis).size() < 2) continue;
    const double left = excess(halves(whole, axis)[0]);
    if (best != nullptr && left >= least) continue;
    best = axis;
    least = left;
  }
  if (best == nullptr) {
    fail(ErrorKind::unsupported,
         "what one row reads or writes does not fit this WebGPU device's storage bindings");
  }
  const auto [first, second] = halves(whole, best);
  std::vector<Box> boxes = cut(first, axes, excess);
  const std::vector<Box> rest = cut(second, axes, excess);
  boxes.insert(boxes.end(), rest.begin(), rest.end());
  return boxes;
}

}  // namespace foveal::webgpu
