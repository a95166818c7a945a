// The tile shapes that the Blackwell kernel is compiled for, and their maps of tensor memory.
#pragma once

#include <array>

#include "cuda/sm100/descriptors.hpp"

namespace foveal::cuda::sm100 {

inline constexpr int kTensorColumns = 512;

/// One block's softmax runs while the next one's scores are computed.
inline constexpr int kScoreBuffers = 2;
/// The shared memory that holds queries, keys and values.
inline constexpr int kPoolBytes = 224 * 1024;

struct Shape {
  /// The rows of a slab, and the keys of a block.
  int rows;
  int slabs;
  /// The largest head sizes. A smaller head takes fewer panels and fewer instructions.
  int d;
  int dv;

  /// A product of 64 rows fills only the first or the last 16 of each warp's 32 lanes.
  [[nodiscard]] FOVEAL_SHARED constexpr bool fills_half_the_lanes() const { return rows == 64; }

  [[nodiscard]] FOVEAL_SHARED constexpr int panel_bytes() const { return rows * kPanelRowBytes; }
  [[nodiscard]] FOVEAL_SHARED constexpr int panels() const { return kPoolBytes / panel_bytes(); }

  /// A scoring warp has 16 rows of every slab, within the lanes that its number lets it reach.
  [[nodiscard]] FOVEAL_SHARED constexpr int scorers() const { return rows / 16; }
  [[nodiscard]] FOVEAL_SHARED static constexpr int first_lane(int scorer) {
    return scorer % 4 * 32 + scorer / 4 * 16;
  }
  [[nodiscard]] FOVEAL_SHARED constexpr int first_row(int scorer) const {
    return fills_half_the_lanes() ? scorer * 16 : first_lane(scorer);
  }

  /// The output's channels in one set of lanes. With 64 rows the rest lies 16 lanes further on.
  [[nodiscard]] FOVEAL_SHARED constexpr int lane_channels() const {
    return fills_half_the_lanes() ? dv / 2 : dv;
  }
  [[nodiscard]] FOVEAL_SHARED constexpr int lane_of_channel(int channel) const {
    return fills_half_the_lanes() && channel >= lane_channels() ? 16 : 0;
  }

  [[nodiscard]] FOVEAL_SHARED constexpr uint32_t scores(int buffer) const {
    return tensor_address(0, buffer * rows);
  }
  /// Probabilities overwrite their scores, two to a column, in the lanes of the channels that they
  /// weigh.
  [[nodiscard]] FOVEAL_SHARED constexpr uint32_t probs(int buffer, int key, int channel) const {
    return scores(buffer) + tensor_address(lane_of_channel(channel), key / 2);
  }
  [[nodiscard]] FOVEAL_SHARED constexpr uint32_t output(int slab, int channel) const {
    const int column = kScoreBuffers * rows + slab * lane_channels() + channel % lane_channels();
    return tensor_address(lane_of_channel(channel), column);
  }
  [[nodiscard]] constexpr int columns() const {
    return kScoreBuffers * rows + slabs * lane_channels();
  }
};

inline constexpr int kTwoSlabs = 0;
inline constexpr int kOneSlab = 1;
inline constexpr int kWide = 2;

inline constexpr std::array kShapes{Shape{.rows = 128, .slabs = 2, .d = 192, .dv = 128},
                                    Shape{.rows = 128, .slabs = 1, .d = 256, .dv = 256},
                                    Shape{.rows = 64, .slabs = 1, .d = 576, .dv = 512}};

}  // namespace foveal::cuda::sm100
