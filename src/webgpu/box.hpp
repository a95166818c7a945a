// Work that is too large for one dispatch, and how it is cut.
#pragma once

#include "webgpu/launch.hpp"

namespace foveal::webgpu {

/// A range of each axis along which work can be cut.
struct Box {
  Range sequences;
  /// Within each sequence.
  Range queries;
  /// Of a packed array, whatever their sequences.
  Range tokens;
  Range kv_heads;
  /// The query heads within each key head's group.
  Range members;
  /// Of the keys' array: its first two axes.
  Range pages;
  Range keys;
};

using Axis = Range Box::*;

/// Halves a box along the given axes until `excess` is 0 for every part, each time along the axis
/// that helps most. Throws if a single row still has an excess.
std::vector<Box> cut(const Box& whole, const std::vector<Axis>& axes,
                     const std::function<double(const Box&)>& excess);

}  // namespace foveal::webgpu
