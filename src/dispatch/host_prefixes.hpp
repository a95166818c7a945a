// Shared prefixes on the CPU (cascade attention). The host can read the page table, so each call
// finds its own groups. It then is two ordinary calls and a merge: one in which each group is a
// sequence, with its members' tokens for queries, and one over the keys that remain.
#pragma once

#include <vector>

#include "core/backend.hpp"

namespace foveal {

struct HostPrefix {
  int keys = 0;
  std::vector<int> members;
};

/// The groups of single tokens whose page tables begin alike. None, unless they save enough.
std::vector<HostPrefix> find_host_prefixes(const Problem& p);

void attend_by_prefixes(const Problem& p, const std::vector<HostPrefix>& prefixes,
                        const Context& context);

}  // namespace foveal
