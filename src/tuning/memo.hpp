// What this process knows of the cache folder. It takes no lock, which a `fork` could leave held.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <span>

#include "core/portable.hpp"

namespace foveal::tuning {

inline uint64_t hash_of(std::span<const int64_t> numbers) {
  uint64_t hash = 0;
  for (const int64_t number : numbers) {
    hash = std::rotl((hash ^ static_cast<uint64_t>(number)) * 0x9E3779B97F4A7C15U, 29) + 1;
  }
  return hash;
}
inline uint64_t hash_of(std::initializer_list<int64_t> numbers) {
  return hash_of(std::span(numbers.begin(), numbers.size()));
}

/// Raising it makes every memo forget.
inline std::atomic<int> generation = 0;
/// Rises with every `put`, so that what was concluded from a memo is known to be out of date.
inline std::atomic<int> revision = 0;

/// A table that only grows: a newer value hides an older one. Give it static storage.
template <class Value>
class Memo {
 public:
  /// The value under `id`. If there is none, it is `load()` from now on.
  template <class Load>
  const Value& find_or(uint64_t id, const Load& load) {
    std::atomic<const Node*>& chain = chain_of(id);
    for (const Node* head = chain;;) {
      for (const Node* node = head; node != nullptr; node = node->next) {
        if (node->id == id && node->generation == generation) return node->value;
      }
      // What was loaded must not hide what another thread has put meanwhile.
      const auto* node = new Node{id, generation, load(), head};
      if (chain.compare_exchange_strong(head, node)) return node->value;
      delete node;
    }
  }

  void put(uint64_t id, Value value) {
    auto* node = new Node{id, generation, std::move(value), chain_of(id)};
    while (!chain_of(id).compare_exchange_weak(node->next, node)) {
    }
    ++revision;
  }

 private:
  struct Node {
    uint64_t id;
    int generation;
    Value value;
    const Node* next;
  };

  std::atomic<const Node*>& chain_of(uint64_t id) { return chains_[id % chains_.size()]; }

  std::array<std::atomic<const Node*>, 251> chains_{};
};

}  // namespace foveal::tuning
