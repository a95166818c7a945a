// Traced calls counted by kind, and the two texts that are made of them.
#pragma once

#include <array>
#include <map>

#include "foveal/trace.hpp"

namespace foveal {

class Tally {
 public:
  void add(const TracedCall& call);
  /// Whether a call like it has been added.
  [[nodiscard]] bool has(const TracedCall& call) const;

  [[nodiscard]] std::string summary() const;
  /// Empty if Foveal has computed no call.
  [[nodiscard]] std::string workload_table() const;

  /// A call's b, sq, sk and topk.
  using Lengths = std::array<std::int64_t, 4>;

  /// Calls that differ only in their lengths.
  struct Group {
    /// The first of them, with the hints of all.
    TracedCall call;
    std::int64_t count = 0;
    Lengths least{};
    Lengths most{};

    void join(const Group& other);
  };

 private:
  /// In the order of their first calls. A group's lengths share their next powers of two, as those
  /// of a tuned winner do.
  std::vector<Group> groups_;
  std::map<std::pair<std::string, Lengths>, std::size_t> index_;
};

}  // namespace foveal
