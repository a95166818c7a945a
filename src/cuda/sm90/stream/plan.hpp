// Which streaming kernel a call gets, and how its work is shared out.
#pragma once

#include "core/route.hpp"
#include "cuda/sm90/stream/arguments.hpp"

namespace foveal::cuda::sm90::stream {

/// Why no shape takes a problem, if none does.
Refusal beyond_limits(const Problem& source);

/// Whether an even split in a `Step` looks for `SharedPrefixes`.
bool can_share_prefixes(const Problem& p);

/// An index into `kShapes`.
int shape_of(const Problem& p);

/// `Variant::tile` has a decimal digit each for the teams in a block, their key parts and their
/// stages. A fourth says that a cluster joins the splits. `Variant::splits` of zero is an
/// `EvenSplit`.
std::vector<Variant> variants(const Problem& p);

/// The first of `variants`, and its time.
Bid best_bid(const Problem& p);

/// Takes the partial results' memory from the arena.
Arguments lay_out(const Problem& p, Variant variant, Arena& arena);

int shared_bytes(const Problem& p, Variant variant);

}  // namespace foveal::cuda::sm90::stream
