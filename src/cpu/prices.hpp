// The constants of the cost model in cost.hpp. They rank the routes and choose threads and splits,
// and never change what is computed.
//
// No fitting procedure or measurement is on record for them: take them as estimates. To fit them,
// time each route alone on one thread, and solve for the terms of `seconds_for` in cost.cpp.
#pragma once

namespace foveal::cpu {

/// A vector's multiplication and addition in a well-blocked product.
inline constexpr double kSecondsPerVectorProduct = 0.18e-9;
/// The least that one lane of it takes: cores with the widest vectors run them at a lower clock.
inline constexpr double kLeastSecondsPerProduct = 0.016e-9;

/// Reading one channel of a key or value. Prefill also converts it and lays it out.
inline constexpr double kPrefillSecondsPerFetch = 0.3e-9;
inline constexpr double kDecodeSecondsPerFetch = 0.05e-9;

/// The softmax of one score, in well-blocked products.
inline constexpr double kPrefillProductsPerScore = 12;
inline constexpr double kDecodeProductsPerScore = 36;

/// Reading a row's query and writing its output. The short route does both in place.
inline constexpr double kSecondsPerRow = 50e-9;
inline constexpr double kShortSecondsPerRow = 15e-9;

/// Writing one channel of a query as integers, for keys in q8_0 or q4_0.
inline constexpr double kSecondsPerQueryChannel = 1e-9;

/// Starting on a key head of a sequence.
inline constexpr double kPrefillSecondsPerHead = 200e-9;
inline constexpr double kDecodeSecondsPerHead = 50e-9;
inline constexpr double kShortSecondsPerHead = 100e-9;

/// Starting a task, and combining one of its rows with another split's.
inline constexpr double kSecondsPerTask = 0.5e-6;
inline constexpr double kSecondsPerCombine = 60e-9;

/// A product in decode, which has few rows to reuse a key for, over a well-blocked one.
inline constexpr double kDecodeProductRatio = 1.6;
/// A bf16 dot product over one in f32. AMD's cores multiply bf16 at twice their rate in f32, as
/// Arm's Neoverse cores do on paper, and Intel's at half of it.
inline constexpr double kBf16ProductRatio = 0.55;
inline constexpr double kIntelBf16ProductRatio = 1.9;

/// AMX over f32 prefill, with 1, 2 or 3 bf16 terms for a number: in the products, and in the work
/// that splits keys, queries and probabilities into terms.
inline constexpr double kAmxProductRatios[] = {0.15, 0.3, 0.6};
inline constexpr double kAmxPackingRatios[] = {1, 1.4, 1.8};
inline constexpr double kAmxHeadRatio = 2;

}  // namespace foveal::cpu
