// `append` as a decoding step uses it: by slots, with given positions, and with queries.
#include "cache/support.hpp"
#include "core/argument.hpp"
#include "core/cache_problem.hpp"

namespace foveal::verify {
namespace {

using enum DType;

constexpr int kBatch = 3;
constexpr int kPage = 4;
constexpr int kPagesEach = 3;
constexpr int kTableRows = 16;

/// WebGPU refuses these options.
class Steps : public Caches {
 protected:
  void SetUp() override {
    Caches::SetUp();
    if (device().kind == DeviceKind::webgpu) GTEST_SKIP() << "it appends by kv_lengths only";
  }
};

INSTANTIATE_TEST_SUITE_P(Conformance, Steps, testing::ValuesIn(every_backend()), target_name);

/// A seeded call. It notes where each token belongs as it lays out the index arrays.
class StepSample {
 public:
  explicit StepSample(int seed) : random_(seed) {
    // Half of the calls keep one 16-bit dtype in aligned rows, which CUDA has its own kernel for.
    is_plain_ = seed % 2 == 0;
    dtype_ = is_plain_ ? random_.pick({f16, bf16}) : random_.pick(kFloats);
    const DType format = is_plain_ ? dtype_ : random_.pick(kCacheFormats);
    const int64_t d = format == fp8_bf16 ? 128 : random_.pick({32, 96, 128});
    const int64_t heads = random_.between(1, 3);
    lay_out(random_.between(0, 3));
    call.k_cache = empty_cache(memory, format, {cache_[0], cache_[1], heads, d}, layout());
    call.k = numbers(with(tokens_, {heads, d}));
    if (random_.chance(0.8F)) {
      call.v_cache = empty_cache(memory, format, {cache_[0], cache_[1], heads, 128}, layout());
      call.v = numbers(with(tokens_, {heads, 128}));
    }
    if (random_.chance(0.85F)) add_rotary(d);
  }

  /// Writes what the call has to, a channel at a time.
  void write_expected() {
    for (const Token& token : keys_) {
      write(call.k, call.k_cache, token, true);
      if (call.v) write(*call.v, *call.v_cache, token, false);
    }
    for (const Token& token : queries_) write(*call.q, {*call.q_out}, token, true);
    if (call.new_lengths) fill(*call.new_lengths, [&](const Index& at) { return ends_[at[0]]; });
  }

  /// Padding rows of `q_out` are turned by any row of the table.
  void clear_padding_queries() const {
    if (!call.q_out) return;
    for (const Slot slot : padding_) {
      const Tensor rows =
          call.q_out->rank == 4 ? slice(*call.q_out, 0, slot.outer, 1) : *call.q_out;
      fill(slice(rows, rows.rank - 3, slot.token, 1), 0);
    }
  }

  Memory memory;
  Append call;

 private:
  struct Token {
    Slot from;
    Slot to;
    int position;
  };

  static Shape with(Shape shape, const Shape& more) {
    shape.insert(shape.end(), more.begin(), more.end());
    return shape;
  }
  Layout layout() {
    return is_plain_ ? random_.pick({Layout{}, Layout::transposed})
                     : static_cast<Layout>(random_.between(0, 5));
  }
  Tensor numbers(const Shape& shape) {
    const Tensor t = memory.output(dtype_, shape, layout());
    fill(t, [&](const Index&) { return random_.normal(); });
    return t;
  }
  /// Padding gets `padding`.
  Tensor per_token(const Shape& shape, const std::vector<Token>& tokens, int padding,
                   const std::function<int(const Token&)>& value) {
    const Tensor t = memory.input(i32, shape, layout());
    fill(t, padding);
    for (const Token& token : tokens) {
      const Index at =
          t.rank == 2 ? Index{token.from.outer, token.from.token} : Index{token.from.token};
      store(address_of(t, at), value(token));
    }
    return t;
  }

  /// Bit 0 of `form` packs the tokens, and bit 1 gives slots.
  void lay_out(int form) {
    const bool is_packed = (form & 1) != 0;
    const bool is_paged = random_.chance(0.6F);
    const int most = random_.between(1, 5);
    const auto page_of = [](int sequence, int entry) {
      return (entry * kBatch + sequence) * 2 % 9;
    };
    cache_ = is_paged ? Shape{kBatch * kPagesEach, kPage} : Shape{kBatch, kPagesEach * kPage};
    std::vector<int> offsets{0};
    for (int sequence = 0; sequence < kBatch; ++sequence) {
      const int length = lengths_.emplace_back(random_.between(0, kPagesEach * kPage - most));
      const int added = form == 0 ? most : random_.between(0, most);
      for (int i = 0, at = length; i < added; ++i, ++at) {
        keys_.push_back(
            {is_packed ? Slot{0, offsets.back() + i} : Slot{sequence, i},
             is_paged ? Slot{page_of(sequence, at / kPage), at % kPage} : Slot{sequence, at}, at});
      }
      for (int i = added; !is_packed && i < most; ++i) padding_.push_back({sequence, i});
      offsets.push_back(offsets.back() + added);
      ends_.push_back(length + added);
    }
    if (is_packed) padding_.push_back({0, offsets.back()});
    tokens_ = is_packed ? Shape{offsets.back() + 1} : Shape{kBatch, most};
    if ((form & 2) != 0) {
      call.slots = per_token(tokens_, keys_, -1, [&](const Token& token) {
        return static_cast<int>(token.to.outer * cache_[1] + token.to.token);
      });
      return;
    }
    call.kv_lengths = memory.integers(lengths_);
    call.new_lengths = memory.output(i32, {kBatch}, layout());
    if (is_packed) call.q_offsets = memory.integers(offsets);
    if (!is_paged) return;
    call.page_table = memory.input(i32, {kBatch, kPagesEach});
    fill(*call.page_table, [&](const Index& at) {
      return page_of(static_cast<int>(at[0]), static_cast<int>(at[1]));
    });
  }

  Tensor given_positions(const Shape& shape, std::vector<Token>& tokens) {
    for (Token& token : tokens) token.position = random_.between(0, kTableRows - 1);
    return per_token(shape, tokens, 1 << 30, [](const Token& token) { return token.position; });
  }

  void add_rotary(int64_t d) {
    const Shape table{kTableRows, is_plain_ ? random_.pick({d / 2, int64_t{8}}) : d / 2 - 3};
    const DType table_dtype = random_.pick({f32, dtype_});
    call.rotary = {memory.input(table_dtype, table), memory.input(table_dtype, table),
                   random_.chance(0.5F)};
    for (const Tensor& t : {call.rotary->cos, call.rotary->sin}) {
      fill(t, [&](const Index&) { return random_.uniform(-1, 1); });
    }
    if (call.slots || random_.chance(0.3F)) call.positions = given_positions(tokens_, keys_);
    if (random_.chance(0.2F)) return;
    Shape tokens = tokens_;
    queries_ = keys_;
    if (tokens.size() == 2 && !call.positions) {
      tokens[1] = random_.between(1, 4);
      queries_.clear();
      for (int sequence = 0; sequence < kBatch; ++sequence) {
        for (int i = 0; i < tokens[1]; ++i) {
          queries_.push_back({{sequence, i}, {}, lengths_[sequence] + i});
        }
      }
    }
    for (Token& token : queries_) token.to = token.from;
    if (random_.chance(0.3F)) call.q_positions = given_positions(tokens, queries_);
    const Shape shape = with(tokens, {random_.pick({1, 7, 20}), d});
    call.q = numbers(shape);
    call.q_out = random_.chance(0.5F) ? *call.q : memory.output(dtype_, shape, layout());
  }

  void write(const Tensor& x, const foveal::Cache& cache, const Token& token, bool turns) const {
    const Argument source("x", x, {});
    const Rows from = source.rows();
    const Rows to =
        Argument("to", cache.data, {}).cache_rows("s", cache.scales, cache.global_scale);
    Rotation r;
    if (turns && call.rotary) {
      const Argument cos("cos", call.rotary->cos, {});
      r = {cos.view<2>(), Argument("sin", call.rotary->sin, {}).view<2>(), kTableRows, cos.size(1),
           call.rotary->interleaved};
    }
    std::vector<float> row(source.size(-1));
    for (int head = 0; head < source.size(-2); ++head) {
      const auto read = [&](int c) { return from.number(token.from, head, c); };
      for (int c = 0; c < source.size(-1); ++c) row[c] = rotated(r, token.position, c, read);
      encode_channels(to, token.to, head, 0, source.size(-1), to.dtype == fp8,
                      [&](int c) { return row[c]; });
    }
  }

  Random random_;
  bool is_plain_ = false;
  DType dtype_ = f32;
  Shape cache_;
  Shape tokens_;
  std::vector<int> lengths_;
  std::vector<int> ends_;
  std::vector<Token> keys_;
  std::vector<Token> queries_;
  std::vector<Slot> padding_;
};

TEST_P(Steps, AppendWritesEachTokenAndQueryAndNothingElse) {
  for (int seed = 0; seed < scaled(120) && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    StepSample got(seed);
    StepSample wanted(seed);
    append_there(Placement(got.memory, device()), got.call);
    wanted.write_expected();
    got.clear_padding_queries();
    wanted.clear_padding_queries();
    for (size_t n = 0; n < got.memory.blocks().size(); ++n) {
      const Block& block = got.memory.blocks()[n];
      EXPECT_EQ(memcmp(block.data(), wanted.memory.blocks()[n].data(), block.bytes), 0)
          << "array " << n << " with a cache in " << name(got.call.k_cache.data.dtype);
    }
    EXPECT_EQ(reported_fault(), "");
  }
}

TEST_P(Steps, AppendStaysInItsArraysWhateverTheIndexArraysHold) {
  if (!on_gpu()) GTEST_SKIP() << "index arrays in host memory are range-checked";
  for (int seed = 0; seed < scaled(40); ++seed) {
    const StepSample sample(seed);
    const Append& call = sample.call;
    for (const auto& spoiled : {call.slots, call.positions, call.q_positions, call.kv_lengths,
                                call.q_offsets, call.page_table}) {
      if (!spoiled || random_.chance(0.4F)) continue;
      fill(*spoiled, [&](const Index&) { return garbage_integer(random_); });
    }
    const Placement placed(sample.memory, device());
    append_there(placed, call);
    reported_fault();
    for (const auto& written : {std::optional(call.k_cache.data), call.q_out, call.new_lengths}) {
      if (!written || is_packed(written->dtype)) continue;
      placed.refresh(*written);
      EXPECT_FALSE(has_stray_writes(placed.collect(*written), *written)) << "seed " << seed;
    }
  }
}

/// Three tokens for slots 3, -1 and 0 of 8, with queries.
Append small_step(Memory& memory, DType dtype) {
  const auto ones = [&](const Shape& shape) {
    const Tensor t = memory.output(dtype, shape);
    fill(t, 1);
    return t;
  };
  return {.k_cache = {memory.output(dtype, {2, 4, 1, 16})},
          .k = ones({3, 1, 16}),
          .rotary = Rotary{ones({5, 8}), ones({5, 8})},
          .slots = memory.integers(std::array{3, -1, 0}),
          .positions = memory.integers(std::array{4, -7, 0}),
          .q = ones({3, 2, 16}),
          .q_out = ones({3, 2, 16})};
}

void set(const std::optional<Tensor>& t, int index, int32_t x) {
  store(address_of(*t, {index}), x);
}

TEST_P(Steps, AppendComplainsOfBadSlotsAndPositions) {
  for (const DType dtype : {bf16, f32}) {
    const auto complaint = [&](const std::function<void(Append&, Memory&)>& spoil) {
      Memory memory;
      Append call = small_step(memory, dtype);
      spoil(call, memory);
      const std::vector before = block_bytes(memory, call.k_cache.data);
      std::string message = complaint_of([&] { append_there(Placement(memory, device()), call); });
      EXPECT_TRUE(on_gpu() || message.empty() || block_bytes(memory, call.k_cache.data) == before);
      return message;
    };
    const auto with_entry = [&](std::optional<Tensor> Append::*array, int value) {
      return complaint([&](Append& c, Memory& memory) {
        c.q_positions = memory.integers(std::array{0, 99, 1});
        set(c.*array, 2, value);
      });
    };
    EXPECT_EQ(with_entry(&Append::slots, 7), "");
    EXPECT_EQ(with_entry(&Append::slots, -1), "");
    for (const int slot : {8, -2, 3})
      EXPECT_THAT(with_entry(&Append::slots, slot), HasSubstr("slots"));
    for (const int position : {5, -1}) {
      EXPECT_THAT(with_entry(&Append::positions, position), HasSubstr("positions"));
      EXPECT_THAT(with_entry(&Append::q_positions, position), HasSubstr("q_positions"));
    }
    const auto with_queries = [&](int queries) {
      return complaint([&](Append& c, Memory& memory) {
        c.slots = c.positions = std::nullopt;
        c.kv_lengths = memory.integers(std::array{0, 2});
        c.k = memory.input(dtype, {2, 0, 1, 16});
        c.q = c.q_out = memory.output(dtype, {2, queries, 1, 16});
      });
    };
    EXPECT_EQ(with_queries(3), "");
    EXPECT_THAT(with_queries(4), HasSubstr("rotary"));
  }
}

TEST_P(Caches, AppendBySlotsIsServedOrRefusedWithTheReason) {
  const Append call = small_step(memory_, f16);
  EXPECT_THAT(complaint_of([&] { append_there(Placement(memory_, device()), call); }),
              testing::Conditional(device().kind == DeviceKind::webgpu,
                                   HasSubstr("no kernel for slots"), testing::IsEmpty()));
}

TEST(Append, RefusesOptionsThatDoNotGoTogether) {
  Memory memory;
  const auto error = [&](const std::function<void(Append&)>& spoil) {
    Append call = small_step(memory, f16);
    spoil(call);
    return error_from([&] { append(call); });
  };
  const Tensor two = memory.integers(std::array{0, 0});
  EXPECT_THAT(error([&](Append& c) { c.kv_lengths = two; }), HasSubstr("both of kv_lengths"));
  EXPECT_THAT(error([&](Append& c) { c.slots.reset(); }), HasSubstr("none of kv_lengths"));
  EXPECT_THAT(error([&](Append& c) { c.q_offsets = two; }), HasSubstr("with q_offsets"));
  EXPECT_THAT(error([&](Append& c) { c.slots = two; }), HasSubstr("slots has shape [2]"));
  EXPECT_THAT(error([](Append& c) { c.positions.reset(); }), HasSubstr("positions too"));
  EXPECT_THAT(error([](Append& c) { c.rotary.reset(); }), HasSubstr("q is given without rotary"));
  EXPECT_THAT(error([](Append& c) { c.q_out.reset(); }), HasSubstr("one of q and q_out"));
  EXPECT_THAT(error([](Append& c) { c.q = slice(*c.q, 0, 0, 2); }), HasSubstr("q has shape"));
  EXPECT_THAT(error([](Append& c) { c.q = c.q_out = c.k; }), HasSubstr("q_out overlaps k"));
  EXPECT_THAT(error([&](Append& c) {
                c = {.k_cache = c.k_cache, .k = memory.input(f16, {2, 1, 1, 16})};
                c.kv_lengths = c.new_lengths = two;
              }),
              HasSubstr("new_lengths overlaps kv_lengths"));
}

}  // namespace
}  // namespace foveal::verify
