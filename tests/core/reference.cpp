// The reference against results that are known in closed form. It shares the rules of visibility
// with the kernels, so the conformance suite cannot find a mistake in those.
#include "core/support.hpp"

namespace foveal::verify {
namespace {

using enum DType;
using testing::DoubleNear;
using testing::ElementsAre;
using Texts = std::vector<std::string>;

/// One head of `queries` over `keys` keys with d = 1 and scores of 0. V is the identity, so an
/// output row holds the weights.
class Reference : public testing::Test {
 protected:
  void start(int queries, int keys) {
    call_ = {.q = array({1, queries, 1, 1}, {0}),
             .k = array({1, keys, 1, 1}, {0}),
             .v = memory_.input(f32, {1, keys, 1, keys}),
             .out = memory_.output(f64, {1, queries, 1, keys}),
             .lse = memory_.output(f64, {1, queries, 1})};
    fill(call_.v, [](const Index& at) { return at[1] == at[3]; });
  }
  /// `values` repeat to fill it.
  Tensor array(const Shape& shape, const std::vector<double>& values, DType dtype = f32) {
    const Tensor t = memory_.input(dtype, shape);
    size_t next = 0;
    fill(t, [&](const Index& /*at*/) { return values[next++ % values.size()]; });
    return t;
  }
  std::vector<double> weights(int query = 0) {
    reference(call_);
    const auto* row = reinterpret_cast<const double*>(address_of(*call_.out, {0, query}));
    return {row, row + call_.out->shape[3]};
  }
  double lse() { return weights(), load<double>(address_of(*call_.lse, {})); }
  /// For each query, an x for each key that has weight.
  Texts seen() {
    Texts rows(call_.q.shape[1]);
    for (int query = 0; query < std::ssize(rows); ++query) {
      for (const double weight : weights(query)) rows[query] += weight == 0 ? '.' : 'x';
    }
    return rows;
  }
  void expect_softmax_of(const std::vector<double>& scores, double sink = -kInfinity) {
    double total = std::exp(sink);
    for (const double score : scores) total += std::exp(score);
    std::vector<double> wanted;
    for (const double score : scores) wanted.push_back(std::exp(score) / total);
    EXPECT_THAT(weights(), testing::Pointwise(DoubleNear(1e-14), wanted));
    EXPECT_NEAR(lse(), std::log(total), 1e-14);
  }

  Memory memory_;
  Call call_;
};

TEST_F(Reference, CausalAlignsTheLastQueryWithTheLastKey) {
  start(3, 5);
  call_.causal = true;
  EXPECT_EQ(seen(), (Texts{"xxx..", "xxxx.", "xxxxx"}));
  call_.kv_lengths = array({1}, {2}, i32);
  EXPECT_EQ(seen(), (Texts{".....", "x....", "xx..."}));
  call_.q_start = 0;
  EXPECT_EQ(seen(), (Texts{"x....", "xx...", "xx..."}));
  call_.q_start = array({1}, {-2}, i32);
  EXPECT_EQ(seen(), (Texts{".....", ".....", "x...."}));
}

TEST_F(Reference, Windows) {
  start(2, 7);
  call_.q_start = 3;
  call_.window = Window::of(2);
  EXPECT_EQ(seen(), (Texts{"..xxx..", "...xxx."}));
  call_.window = Window{0, 2};
  EXPECT_EQ(seen(), (Texts{"...xxx.", "....xxx"}));
  call_.window = Window::of(4);
  call_.causal = true;
  EXPECT_EQ(seen(), (Texts{"xxxx...", ".xxxx.."}));
}

TEST_F(Reference, AWindowReachesBackFromAnyPosition) {
  start(2, 4);
  call_.q_start = INT64_MAX;
  EXPECT_EQ(seen(), (Texts{"xxxx", "xxxx"}));
  call_.window = Window{INT64_MAX - 1, INT64_MAX};
  EXPECT_EQ(seen(), (Texts{".xxx", "..xx"}));
  call_.window = Window{INT64_MAX / 2, 0};
  EXPECT_EQ(seen(), (Texts{"....", "...."}));
  call_.q_start = INT64_MIN;
  call_.window = Window{INT64_MAX, INT64_MAX};
  EXPECT_EQ(seen(), (Texts{"....", "x..."}));
}

TEST_F(Reference, AllOptionsHaveToAgreeOnAKey) {
  start(3, 5);
  call_.key_ranges = array({1, 3, 2}, {-9, 99, 1, 5, 4, 2}, i32);
  EXPECT_EQ(seen(), (Texts{"xxxxx", ".xxxx", "....."}));
  call_.causal = true;
  call_.mask = array({5}, {1, 1, 0, 1, 1}, boolean);
  EXPECT_EQ(seen(), (Texts{"xx...", ".x.x.", "....."}));
  call_.indices = array({1, 3, 4}, {0, -1, 2, 3}, i32);
  EXPECT_EQ(seen(), (Texts{"x....", "...x.", "....."}));
}

TEST_F(Reference, AKeyListedTwiceCountsTwice) {
  start(1, 3);
  call_.indices = array({1, 1, 4}, {2, 0, 2, 2}, i32);
  EXPECT_THAT(weights(), ElementsAre(0.25, 0, 0.75));
}

TEST_F(Reference, ScoresAreScaledThenCappedThenBiased) {
  start(1, 2);
  call_.q = array({1, 1, 1, 4}, {1});
  call_.k = array({1, 2, 1, 4}, {1, 1, 1, 1, -1, 0, 0, 0});
  expect_softmax_of({2, -0.5});
  call_.scale = -1;
  call_.softcap = 2;
  call_.alibi = array({1}, {0.25});
  call_.bias = array({2}, {3, -1});
  call_.sinks = array({1}, {4});
  expect_softmax_of({2 * std::tanh(-2) - 0.25 + 3, 2 * std::tanh(0.5) - 1}, 4);
}

TEST_F(Reference, SoftcapSaturatesAndLeavesHiddenKeysHidden) {
  start(1, 3);
  call_.q = array({1, 1, 1, 1}, {50});
  call_.k = array({1, 3, 1, 1}, {100, -100, 100});
  call_.softcap = 1;
  call_.bias = array({3}, {0, 0, -kInfinity});
  expect_softmax_of({1, -1, -kInfinity});
}

TEST_F(Reference, AnEmptyRowIsZero) {
  start(1, 2);
  call_.bias = array({}, {-kInfinity});
  EXPECT_THAT(weights(), ElementsAre(0, 0));
  EXPECT_EQ(lse(), -kInfinity);
  call_.sinks = array({1}, {-7});
  EXPECT_THAT(weights(), ElementsAre(0, 0));
  EXPECT_EQ(lse(), -7);
}

TEST_F(Reference, ScoresRoundAwayBesideTheLowestBias) {
  start(1, 2);
  call_.q = array({1, 1, 1, 1}, {1});
  call_.k = array({1, 2, 1, 1}, {9, -9});
  call_.bias = array({}, {std::numeric_limits<float>::lowest()});
  EXPECT_THAT(weights(), ElementsAre(0.5, 0.5));
}

TEST_F(Reference, HeadGroupsPagesAndPackedRows) {
  // Each sequence has one key, so a row is the value that it reads: 10 * page + key head.
  const Tensor pool = array({3, 1, 2, 1}, {0, 1, 10, 11, 20, 21});
  const Tensor out = memory_.output(f64, {3, 4, 1});
  reference({.q = array({3, 4, 1}, {0}),
             .k = pool,
             .v = pool,
             .out = out,
             .kv_lengths = array({3}, {1, 0, 1}, i32),
             .q_offsets = array({4}, {0, 1, 1, 2}, i32),
             .page_table = array({3, 1}, {2, -1, 1}, i32)});
  const auto* rows = static_cast<const double*>(out.data);
  EXPECT_THAT(std::vector(rows, rows + 12),
              ElementsAre(20, 20, 21, 21, 10, 10, 11, 11, 0, 0, 0, 0));
}

}  // namespace
}  // namespace foveal::verify
