#include <cmath>
#include <complex>
#include <set>

#include "cache/support.hpp"

namespace foveal::verify {
namespace {

using enum DType;

constexpr int kHeads = 2;
constexpr int kD = 64;
constexpr int kDv = 32;
constexpr int kCapacity = 12;
constexpr int kPage = 3;
constexpr int kPairs = 24;
constexpr std::array kLengths{7, 12, 0};
/// The second sequence is full and adds nothing. Two rows of padding follow the last.
constexpr std::array kOffsets{0, 5, 5, 9};
constexpr int kPackedTokens = 11;

/// Three sequences, with packed new tokens. The caches are poison.
Append packed_call(Memory& memory, DType format, bool paged) {
  const int64_t pages = 3 * kCapacity / kPage;
  const auto cache = [&](int64_t d) {
    Shape shape{paged ? pages : 3, paged ? kPage : kCapacity, kHeads, d};
    foveal::Cache made{memory.output(format, shape)};
    shape.back() = 2;
    if (format == fp8) made.scales = memory.output(f32, shape);
    return made;
  };
  Append call{.k_cache = cache(kD),
              .v_cache = cache(kDv),
              .k = memory.input(f16, {kPackedTokens, kHeads, kD}, Layout::odd),
              .v = memory.input(f32, {kPackedTokens, kHeads, kDv}),
              .kv_lengths = memory.integers(kLengths),
              .q_offsets = memory.integers(kOffsets)};
  Random random(2);
  for (const Tensor& t : {call.k, *call.v}) fill(t, [&](const Index&) { return random.normal(); });
  if (paged) {
    call.page_table = memory.input(i32, {3, kCapacity / kPage});
    fill(*call.page_table, [&](const Index& i) { return (i[0] * 4 + i[1]) * 5 % pages; });
  }
  return call;
}

Rotary random_rotary(Memory& memory, bool interleaved) {
  const Rotary rotary{memory.input(f32, {kCapacity, kPairs}),
                      memory.input(f32, {kCapacity, kPairs}), interleaved};
  fill(rotary.cos, [](const Index& i) { return std::cos(i[0] * (i[1] + 0.3)); });
  fill(rotary.sin, [](const Index& i) { return std::sin(i[0] * (i[1] + 0.3)); });
  return rotary;
}

/// Calls `visit(token, position, index in the cache)` for each head of each new token.
void for_each_new_row(const Append& call, const std::function<void(int, int, Index)>& visit) {
  for (int sequence = 0; sequence < 3; ++sequence) {
    for (int token = kOffsets[sequence]; token < kOffsets[sequence + 1]; ++token) {
      const int position = kLengths[sequence] + token - kOffsets[sequence];
      Index index{sequence, position};
      if (call.page_table) {
        index = {load<int32_t>(address_of(*call.page_table, {sequence, position / kPage})),
                 position % kPage};
      }
      for (index[2] = 0; index[2] < kHeads; ++index[2]) visit(token, position, index);
    }
  }
}

int written_rows(const Tensor& cache) {
  int rows = 0;
  for_each_index(slice(cache, 3, 0, 1), [&](const Index& i) {
    const auto is_written = [](uint8_t byte) { return std::byte{byte} != kPoison; };
    rows += std::ranges::any_of(row_at(cache, i), is_written) ? 1 : 0;
  });
  return rows;
}

TEST_P(Caches, AppendStoresWhatQuantizeGivesAndTouchesNothingElse) {
  for (const DType format : {fp8, q8_0, q4_0}) {
    for (const bool paged : {false, true}) {
      const Append call = packed_call(memory_, format, paged);
      append_there(Placement(memory_, device()), call);
      for (const auto& side : {std::pair(call.k, call.k_cache), {*call.v, *call.v_cache}}) {
        const foveal::Cache& cache = side.second;
        foveal::Cache expected{
            memory_.output(format, {kPackedTokens, kHeads, side.first.shape[2]})};
        if (format == fp8) expected.scales = memory_.output(f32, {kPackedTokens, kHeads, 2});
        quantize(side.first, expected);
        for_each_new_row(call, [&](int token, int, Index at) {
          ASSERT_EQ(row_at(cache.data, at), row_at(expected.data, {token, at[2]}));
          if (format != fp8) return;
          ASSERT_EQ(row_at(*cache.scales, at), row_at(*expected.scales, {token, at[2]}));
        });
        EXPECT_EQ(written_rows(cache.data), kOffsets.back() * kHeads);
      }
    }
  }
}

TEST_P(Caches, AppendTurnsKeysByTheirPositionInBothPairings) {
  for (const bool interleaved : {false, true}) {
    Append call = packed_call(memory_, f32, interleaved);
    call.rotary = random_rotary(memory_, interleaved);
    append_there(Placement(memory_, device()), call);
    for_each_new_row(call, [&](int token, int position, Index at) {
      const auto given = [&](const Tensor& t, int c) {
        return number_at({t}, {0, token, at[2], c});
      };
      const auto stored = [&](const foveal::Cache& t, int c) {
        return number_at(t, {at[0], at[1], at[2], c});
      };
      for (int pair = 0; pair < kPairs; ++pair) {
        const int first = interleaved ? 2 * pair : pair;
        const int second = interleaved ? first + 1 : first + kPairs;
        const auto turned = std::complex<double>(given(call.k, first), given(call.k, second)) *
                            std::polar(1.0, position * (pair + 0.3));
        ASSERT_NEAR(stored(call.k_cache, first), turned.real(), 1e-6);
        ASSERT_NEAR(stored(call.k_cache, second), turned.imag(), 1e-6);
      }
      for (int c = 2 * kPairs; c < kD; ++c) ASSERT_EQ(stored(call.k_cache, c), given(call.k, c));
      for (int c = 0; c < kDv; ++c) ASSERT_EQ(stored(*call.v_cache, c), given(*call.v, c));
    });
  }
}

TEST_P(Caches, AppendQuantizesAfterTurningAsTheHostDoes) {
  for (const DType format : {bf16, fp8, q8_0, q4_0}) {
    Append call = packed_call(memory_, format, true);
    Append host = packed_call(memory_, f32, true);
    call.rotary = host.rotary = random_rotary(memory_, format == q8_0);
    append_there(Placement(memory_, device()), call);
    append(host);
    Append second = packed_call(memory_, format, true);
    second.k = memory_.input(f32, {kPackedTokens, kHeads, kD});
    for_each_new_row(call, [&](int token, int, Index at) {
      memcpy(address_of(second.k, {token, at[2]}), address_of(host.k_cache.data, at),
             sizeof(float) * kD);
    });
    append(second);
    for_each_new_row(call, [&](int, int, Index at) {
      ASSERT_EQ(row_at(call.k_cache.data, at), row_at(second.k_cache.data, at)) << name(format);
    });
  }
}

TEST_P(Caches, AppendTakesDenseTokensKeysAloneAndKeepsSharedScales) {
  const std::array lengths{3, 0};
  const Append call{
      .k_cache = {memory_.output(fp8, {2, 5, kHeads, 20}), memory_.output(f32, {kHeads, 1})},
      .k = random_input(bf16, {2, 2, kHeads, 20}, Layout::transposed),
      .kv_lengths = memory_.integers(lengths)};
  fill(*call.k_cache.scales, 0.125);
  append_there(Placement(memory_, device()), call);
  for_each_index(call.k, [&](const Index& i) {
    ASSERT_EQ(number_at(call.k_cache, {i[0], lengths[i[0]] + i[1], i[2], i[3]}),
              from_fp8(to_fp8(8 * number_at({call.k}, i))) / 8);
  });
  EXPECT_EQ(written_rows(call.k_cache.data), 4 * kHeads);
}

TEST_P(Caches, AppendStaysInItsCacheWhateverTheIndexArraysHold) {
  if (!on_gpu()) GTEST_SKIP() << "index arrays in host memory are range-checked";
  for (int round = 0; round < scaled(40); ++round) {
    Memory memory;
    Append call = packed_call(memory, q8_0, true);
    call.rotary = random_rotary(memory, false);
    const Tensor spoiled =
        std::array{*call.kv_lengths, *call.q_offsets, *call.page_table}[round % 3];
    fill(spoiled, [&](const Index&) { return garbage_integer(random_); });
    const Placement placed(memory, device());
    append_there(placed, call);
    reported_fault();
    placed.refresh(call.k_cache.data);
    EXPECT_FALSE(has_stray_writes(placed.collect(call.k_cache.data), call.k_cache.data));
  }
}

TEST_P(Caches, AppendDropsTokensThatBadOffsetsOrLengthsWouldPutOnOthers) {
  if (!on_gpu()) GTEST_SKIP() << "index arrays in host memory are range-checked";
  for (const bool spoils_offsets : {true, false}) {
    Memory memory;
    Append call = packed_call(memory, q8_0, false);
    if (spoils_offsets) {
      call.q_offsets = memory.integers(std::array{2, 5, 5, 9});
    } else {
      call.kv_lengths = memory.integers(std::array{-2, 12, 0});
    }
    const Placement placed(memory, device());
    append_there(placed, call);
    EXPECT_NE(reported_fault(), "");
    placed.refresh(call.k_cache.data);
    EXPECT_EQ(written_rows(call.k_cache.data), (spoils_offsets ? 3 + 4 : 4) * kHeads);
  }
}

/// Whether a new token's slot is also another new or old token's, found slot by slot.
bool has_collision(const Append& call) {
  std::multiset<std::pair<int, int>> held;
  std::vector<std::pair<int, int>> written;
  for (int sequence = 0; sequence < 3; ++sequence) {
    const int length = load<int32_t>(address_of(*call.kv_lengths, {sequence}));
    for (int at = 0; at < length + kOffsets[sequence + 1] - kOffsets[sequence]; ++at) {
      const int page = load<int32_t>(address_of(*call.page_table, {sequence, at / kPage}));
      held.emplace(page, at % kPage);
      if (at >= length) written.emplace_back(page, at % kPage);
    }
  }
  return std::ranges::any_of(written, [&](const auto& slot) { return held.count(slot) > 1; });
}

TEST(Append, RefusesExactlyTheTablesThatWouldOverwriteTokens) {
  Random random(5);
  int refused = 0;
  for (int round = 0; round < 300; ++round) {
    Memory memory;
    const Append call = packed_call(memory, f16, true);
    fill(*call.kv_lengths, [&](const Index&) { return random.between(0, 7); });
    for (int change = 0; change < 3; ++change) {
      store<int32_t>(address_of(*call.page_table, {random.between(0, 2), random.between(0, 3)}),
                     random.between(0, 11));
    }
    const std::string message = error_from([&] { append(call); });
    ASSERT_EQ(message.starts_with("page_table["), has_collision(call)) << message;
    EXPECT_EQ(written_rows(call.k_cache.data), has_collision(call) ? 0 : kOffsets.back() * kHeads);
    refused += has_collision(call) ? 1 : 0;
  }
  EXPECT_THAT(refused, testing::AllOf(testing::Gt(50), testing::Lt(250)));
}

TEST(Append, RefusesBadInputBeforeWriting) {
  Memory memory;
  const auto error = [&](const std::function<void(Append&)>& spoil, ErrorKind kind = {}) {
    Append call = packed_call(memory, f16, true);
    const Tensor cache = call.k_cache.data;
    spoil(call);
    std::string message = error_from([&] { append(call); }, kind);
    EXPECT_EQ(written_rows(cache), 0) << message;
    return message;
  };
  const auto set = [](const Tensor& t, const Index& i, int32_t x) { store(address_of(t, i), x); };
  EXPECT_THAT(error([&](Append& c) { set(*c.kv_lengths, {2}, 9); }), HasSubstr("capacity of 12"));
  EXPECT_THAT(error([&](Append& c) { set(*c.kv_lengths, {1}, -1); }),
              HasSubstr("kv_lengths[1] is -1"));
  EXPECT_THAT(error([&](Append& c) {
                set(*c.page_table, {2, 1}, 12);
              }),
              HasSubstr("page_table[2, 1] is 12"));
  EXPECT_THAT(error([&](Append& c) { set(*c.q_offsets, {3}, 12); }),
              HasSubstr("q_offsets[3] is 12"));
  EXPECT_THAT(error([](Append& c) { c.v.reset(); }), HasSubstr("both or neither"));
  EXPECT_THAT(error([](Append& c) { c.q_offsets.reset(); }), HasSubstr("[b, s, hkv, d]"));
  EXPECT_THAT(error([](Append& c) { c.v_cache = {slice(c.k_cache.data, 3, 0, kDv)}; }),
              HasSubstr("k_cache overlaps v_cache"));
  EXPECT_THAT(error([](Append& c) { c.k.dtype = fp8; }, ErrorKind::invalid_type),
              HasSubstr("k has dtype fp8"));
  const auto table = [&](int positions, int pairs) {
    const Tensor t = memory.input(f32, {positions, pairs});
    return error([&](Append& c) { c.rotary = {t, t}; });
  };
  EXPECT_THAT(table(11, 4), HasSubstr("rotary has 11 positions"));
  EXPECT_THAT(table(12, 33), HasSubstr("at most 32 pairs"));
}

}  // namespace
}  // namespace foveal::verify
