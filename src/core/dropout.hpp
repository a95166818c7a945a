// Which weights dropout keeps: a function of the seed and the weight's place alone, so that every
// route and both passes agree.
#pragma once

#include "core/rows.hpp"

namespace foveal {

/// One call of the generator decides four weights: two queries this far apart, by two such keys.
/// A lane of an mma fragment holds whole patches, whether its rows are queries or keys.
inline constexpr int kPatchStep = 8;

struct WordPair {
  uint32_t first = 0;
  uint32_t second = 0;
};

inline constexpr uint32_t kPhiloxRounds = 7;
inline constexpr uint32_t kPhiloxMultiplier = 0xD256D193;
inline constexpr uint32_t kPhiloxKeyStep = 0x9E3779B9;

/// The intrinsic saves CUDA's compiler an addition in each round.
FOVEAL_SHARED uint32_t high_product(uint32_t a, uint32_t b) {
#ifdef __CUDA_ARCH__
  return __umulhi(a, b);
#else
  return static_cast<uint32_t>(uint64_t{a} * b >> 32);
#endif
}

/// Philox2x32-7 (Salmon et al., 2011) with a key of zero, which makes the round keys constants. The
/// seed chooses where its counter starts.
FOVEAL_SHARED WordPair philox(WordPair x) {
  for (uint32_t round = 0; round < kPhiloxRounds; ++round) {
    x = {high_product(x.first, kPhiloxMultiplier) ^ round * kPhiloxKeyStep ^ x.second,
         x.first * kPhiloxMultiplier};
  }
  return x;
}

/// The random bits of one sequence and head. Queries and keys count from the sequence's first.
struct DropoutStream {
  WordPair origin;

  /// The patch that starts at `query` and `key`, both without the bit `kPatchStep`. It has a word
  /// for each query, whose low half is the first key's.
  [[nodiscard]] FOVEAL_SHARED WordPair patch(int query, int key) const {
    return philox({origin.first + query, origin.second + key});
  }
  /// Any query's word for the keys `key`, which is without the bit `kPatchStep`, and the one that
  /// has it.
  [[nodiscard]] FOVEAL_SHARED uint32_t word(int query, int key) const {
    const WordPair words = patch(query & ~kPatchStep, key);
    return (query & kPatchStep) == 0 ? words.first : words.second;
  }
};

/// After the softmax a weight becomes 0, or is multiplied by `factor`.
struct Dropout {
  /// A weight is dropped if its 16 bits are at most this word's high half. Its low half is all
  /// ones, and zero is no dropout.
  uint32_t limit = 0;
  /// One over the share that is kept, or 0 if none is.
  float factor = 1;
  WordPair seed;
  /// Two words that take the place of `seed`, in memory that only the call's device may read.
  View<1> seed_words;

  FOVEAL_SHARED explicit operator bool() const { return limit != 0; }

  [[nodiscard]] FOVEAL_SHARED DropoutStream stream(int sequence, int head) const {
    const auto word = [&](int n) { return static_cast<uint32_t>(seed_words.integer(n)); };
    const WordPair mixed = philox(seed_words ? WordPair{word(0), word(1)} : seed);
    return {philox({mixed.first + sequence, mixed.second + head})};
  }

  /// Of the two keys of a patch's word.
  [[nodiscard]] FOVEAL_SHARED bool keeps_first(uint32_t word) const { return word << 16 > limit; }
  [[nodiscard]] FOVEAL_SHARED bool keeps_second(uint32_t word) const { return word > limit; }

  /// Any one weight. Kernels go by whole patches.
  [[nodiscard]] FOVEAL_SHARED bool keeps(DropoutStream stream, int query, int key) const {
    const uint32_t word = stream.word(query, key & ~kPatchStep);
    return (key & kPatchStep) == 0 ? keeps_first(word) : keeps_second(word);
  }
};

}  // namespace foveal
