#pragma once

#include <cstdint>
#include <optional>

#include "foveal/context.hpp"
#include "foveal/tensor.hpp"

namespace foveal {

/// A boolean mask of `queries` by `keys`, stored by blocks in the caller's arrays.
/// docs/guide/masks.md describes it.
struct BlockMask {
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  /// The size of a block. The last ones may be cut short.
  std::int64_t block_queries = 128;
  std::int64_t block_keys = 128;
  /// Bool or int32 [b, h, query blocks, key blocks], where b may be 1 and h any divisor of q's
  /// heads. 1 shows the whole block, n + 2 what `bits[n]` shows, and any other number nothing.
  Tensor blocks{};
  /// int32 [partial blocks, block_queries, ceil(block_keys / 32)]: a bit for each key, lowest
  /// first.
  std::optional<Tensor> bits{};
};

/// Writes `to.blocks`, so that each block of queries sees the blocks of keys that it lists. `lists`
/// is int32 [b, h, query blocks, n], and -1 is skipped. Of each list only the first `counts`
/// [b, h, query blocks] entries are read, if that is given. On a GPU the work is queued.
FOVEAL_API void list_blocks(const Tensor& lists, const std::optional<Tensor>& counts,
                            const BlockMask& to, const Context& context = {});

/// The first step from a dense boolean `mask`, [b, h, queries, keys]. Writes `to.blocks`, which is
/// row-major int32, and returns the number of partial blocks. It waits for the device.
FOVEAL_API std::int64_t sort_blocks(const Tensor& mask, const BlockMask& to,
                                    const Context& context = {});

/// The second step, once `to.bits` has room for that many: writes them.
FOVEAL_API void pack_blocks(const Tensor& mask, const BlockMask& to, const Context& context = {});

}  // namespace foveal
