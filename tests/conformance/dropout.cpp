// Every route that serves dropout drops the weights that the reference drops.
#include "conformance/dropout.hpp"

namespace foveal::verify {

using enum DType;

Cases dropout_cases() {
  Cases cases;
  const auto next = [&]() -> Case& {
    const size_t n = cases.size();
    return cases.emplace_back(Case{.seed = n,
                                   .batch = 2,
                                   .queries = 70,
                                   .keys = 150,
                                   .heads = 2,
                                   .kv_heads = 2,
                                   .d = n % 4 < 2 ? 64 : 128,
                                   .dtype = kFloats[n % kFloats.size()],
                                   .dropout = n % 5 == 0 ? 0.5 : 0.1});
  };
  for (int plain = 0; plain < 6; ++plain) next().causal = plain % 2 == 1;
  for (const int heads : {4, 6, 16}) next().heads = heads;
  next().window = Window{37, 5};
  next().ranges = Ranges::documents;
  next().mask = "b1qk";
  next().bias = "1hqk";
  next().bias = "b11k";
  next().alibi = true;
  next().softcap = 2;
  next().sinks = true;
  next().batch_invariant = true;
  next().rising = true;
  next().dropout = 1;
  next().dropout = 0.97;
  for (const DType dtype : kFloats) {
    const auto add = [&](Case c) {
      c.seed = cases.size();
      c.dtype = c.k_dtype = c.v_dtype = dtype;
      c.dropout = 0.25;
      cases.push_back(c);
    };
    add({.batch = 3,
         .queries = 90,
         .keys = 90,
         .heads = 2,
         .packed_q = true,
         .q_lengths = {21, 0, 90},
         .cache = Cache::packed,
         .k_lengths = {35, 3, 90},
         .causal = true});
    add({.queries = 3, .keys = 2500, .heads = 2, .d = 32});
    add({.queries = 140, .keys = 300, .d = 24, .dv = 40});
    add({.queries = 40, .keys = 70, .d = 256, .causal = true});
    add({.queries = 20, .keys = 40, .d = 512});
  }
  return cases;
}

namespace {

TEST_P(Routes, Dropout) { check(dropout_cases()); }

TEST_P(Routes, DropoutWithNanAtHiddenKeys) {
  const Case c{.queries = 40, .keys = 70, .heads = 2, .mask = "k", .dropout = 0.3};
  check_all(in_each_dtype(c), [](Sample& s) {
    fill(slice(*s.call.mask, 0, 21, 3), 0);
    fill(slice(s.call.v, 1, 21, 3), NAN);
  });
}

}  // namespace
}  // namespace foveal::verify
