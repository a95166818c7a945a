#include "core/validate_block_mask.hpp"

#include "core/argument.hpp"
#include "core/fail.hpp"

namespace foveal {

MaskBlocks read_block_mask(const BlockMask& mask, Device device, std::string_view anchor) {
  constexpr int64_t kAny = Argument::kAny;
  const auto size = [](std::string_view name, int64_t given, int least) {
    if (given < least || given > kMaxCount) {
      bad_value("block_mask has {} = {}, expected {} to {}", name, given, least, kMaxCount);
    }
    return static_cast<int>(given);
  };
  const int queries = size("queries", mask.queries, 0);
  const int keys = size("keys", mask.keys, 0);
  const int height = size("block_queries", mask.block_queries, 1);
  const int width = size("block_keys", mask.block_keys, 1);

  const Argument blocks("block_mask's blocks", mask.blocks, device, anchor);
  blocks.expect_dtype({DType::i32, DType::boolean})
      .expect_shape(
          {kAny, kAny, ceil_div<int64_t>(queries, height), ceil_div<int64_t>(keys, width)},
          "[b, h, query blocks, key blocks]");
  MaskBlocks read{.blocks = blocks.view<4>(),
                  .bits = {},
                  .block_heads = {},
                  .block_queries = Divisor(height),
                  .block_keys = Divisor(width),
                  .keys = keys};
  if (!mask.bits) return read;
  const Argument bits("block_mask's bits", *mask.bits, device, anchor);
  bits.expect_dtype({DType::i32})
      .expect_shape({kAny, height, ceil_div(width, kWordKeys)},
                    "[partial blocks, block_queries, ceil(block_keys / 32)]");
  read.bits = bits.view<3>();
  read.partial_blocks = bits.size(0);
  return read;
}

}  // namespace foveal
