// Changes samples: NaN and infinities, pages that sequences share, and quantized results.
#pragma once

#include "core/problem.hpp"
#include "foveal/cache.hpp"
#include "verify/sample.hpp"

namespace foveal::verify {

/// Makes one row of q, k or v non-finite, in its elements or its scales. A score of -inf would only
/// drop the key, so where a query sees the row, the poison is one that makes a dot product NaN.
void spoil(const Rows& rows, Slot slot, int head, int width, bool is_seen, Random& random);

/// Spoils the keys, values and biases that no row sees, and a few keys that only some rows see.
void spoil_hidden(Sample& sample);

/// Gives `follower` the pages that hold the first `keys` keys of `leader`, as far as both fill
/// them.
void share_pages(const Sample& sample, int leader, int follower, int keys);

void ask_for_quantized_output(Sample& sample, DType format, ScaleOrder order);

}  // namespace foveal::verify
