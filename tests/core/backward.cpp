// The backward pass's reference, its checks and its entry points.
#include "verify/backward.hpp"

#include <deque>

#include "c/translate.hpp"
#include "core/support.hpp"
#include "reference/backward.hpp"

namespace foveal::verify {
namespace {

using enum DType;

/// sum(out * d_out) + sum(lse * d_lse), from the forward pass's reference.
double loss_of(const Sample& sample) {
  Call call = sample.call;
  std::vector<double> out(call.out->elements());
  std::vector<double> lse(call.lse->elements());
  call.out = Tensor::contiguous(out.data(), f64, call.out->sizes());
  call.lse = Tensor::contiguous(lse.data(), f64, call.lse->sizes());
  reference(call);
  double loss = 0;
  for (int64_t n = 0; n < std::ssize(out); ++n) {
    loss += out[n] * load<float>(element_of(sample.gradients->out, n));
  }
  for (int64_t n = 0; n < std::ssize(lse); ++n) {
    if (std::isfinite(lse[n])) loss += lse[n] * load<float>(element_of(*sample.gradients->lse, n));
  }
  return loss;
}

TEST(BackwardReference, AgreesWithFiniteDifferences) {
  std::vector<Case> cases;
  const auto next = [&]() -> Case& {
    return cases.emplace_back(Case{.seed = 4 * cases.size(),
                                   .batch = 2,
                                   .queries = 4,
                                   .keys = 5,
                                   .heads = 4,
                                   .kv_heads = 2,
                                   .d = 3,
                                   .dv = 2,
                                   .dtype = f32});
  };
  next().causal = true;
  next().mask = "qk";
  next().alibi = true;
  next().sinks = true;
  next().scale = -0.7;
  for (const char* axes : {"bhqk", "h1k", "b1q1"}) next().bias = axes;
  cases.back().sinks = true;
  next().softcap = 0.8;
  cases.back().bias = "qk";
  next().packed_q = true;
  cases.back().cache = Cache::packed;
  cases.back().q_lengths = {1, 4};
  cases.back().k_lengths = {5, 2};

  for (const Case& c : cases) {
    const Sample sample = backward_sample(c);
    const BackwardProblem p = validate(sample.call, *sample.gradients);
    const ExactGradients exact = differentiate_exactly(p);
    const auto check = [&](const std::optional<Tensor>& input, const ExactGradient& gradient) {
      for (int64_t n = 0; input && n < input->elements(); ++n) {
        std::byte* at = element_of(*input, n);
        const auto x = load<float>(at);
        const auto loss_at = [&](float moved) {
          store(at, moved);
          const double loss = loss_of(sample);
          store(at, x);
          return loss;
        };
        const float high = x + 0x1p-13F;
        const float low = x - 0x1p-13F;
        const double slope =
            std::isinf(x) ? 0 : (loss_at(high) - loss_at(low)) / (double{high} - low);
        ASSERT_NEAR(gradient.values[n], slope, 1e-6) << describe(c) << ", element " << n;
      }
    };
    check(sample.call.q, exact.q);
    check(sample.call.k, exact.k);
    check(sample.call.v, exact.v);
    check(sample.call.bias, exact.bias);
    check(sample.call.sinks, exact.sinks);
  }
}

class Backward : public testing::Test {
 protected:
  std::string error(ErrorKind kind = ErrorKind::invalid_value) {
    return error_from([&] { attention_backward(call_, gradients_); }, kind);
  }

  const Sample sample_ = backward_sample({.queries = 5, .keys = 9, .dtype = f32, .bias = "qk"});
  Call call_ = sample_.call;
  Gradients gradients_ = *sample_.gradients;
};

TEST_F(Backward, RefusesByNameWhatHasNoGradient) {
  const auto expect_refused = [&](const Case& c, const char* name) {
    const Sample other(c);
    call_ = other.call;
    EXPECT_THAT(error(ErrorKind::unsupported),
                HasSubstr(std::string("backward pass with ") + name));
  };
  expect_refused({.cache = Cache::paged}, "page_table");
  expect_refused({.k_dtype = q8_0}, "q8_0");
  expect_refused({.k_dtype = fp8}, "fp8 caches");
  expect_refused({.indices = 4}, "indices");
  expect_refused({.extra = 4}, "extra");
  expect_refused({.qkv_bias = "q"}, "qkv_bias");
  expect_refused({.rotary = 4}, "out_rotary");
}

TEST_F(Backward, NeedsTheForwardResults) {
  call_.lse.reset();
  EXPECT_THAT(error(), HasSubstr("lse is missing"));
}

TEST_F(Backward, ChecksShapesAndDtypes) {
  gradients_.k = slice(gradients_.k, 1, 0, 8);
  EXPECT_THAT(error(), HasSubstr("k's gradient has shape"));
  gradients_.out.dtype = f16;
  EXPECT_THAT(error(ErrorKind::invalid_type), HasSubstr("out's gradient has dtype f16"));
}

TEST_F(Backward, RefusesGradientsThatOverlap) {
  gradients_.v = gradients_.k;
  EXPECT_THAT(error(), HasSubstr("k's gradient overlaps v's gradient"));
  gradients_.q = gradients_.out;
  EXPECT_THAT(error(), HasSubstr("q's gradient overlaps out's gradient"));
}

TEST_F(Backward, RefusesTheGradientOfAnAbsentOption) {
  call_.bias.reset();
  EXPECT_THAT(error(), HasSubstr("without bias"));
}

TEST_F(Backward, ABackEndWithoutARouteSaysSo) {
  for (const Backend* backend : backends()) {
    const auto routes = backend->routes();
    if (std::ranges::count(routes, Operation::backward, &Route::operation) > 0) continue;
    call_.backend = name(backend->kind());
    EXPECT_THAT(error(ErrorKind::unsupported), HasSubstr("no backward pass on " + call_.backend));
  }
}

TEST_F(Backward, IsPlannedAmongItsOwnRoutes) {
  EXPECT_EQ(explain_backward(call_, gradients_).route, "cpu.backward");
  call_.route = "cpu.prefill";
  EXPECT_THAT(error(ErrorKind::unsupported), HasSubstr("it computes another operation"));
}

TEST_F(Backward, TheCAbiGivesTheSameBitsInTheCallersWorkspace) {
  const auto bits = [&] {
    std::vector<float> all;
    for_each_written(gradients_, [&](std::string_view /*name*/, const Tensor& gradient) {
      const auto* first = static_cast<const float*>(gradient.data);
      all.insert(all.end(), first, first + gradient.elements());
      fill(gradient, NAN);
    });
    return all;
  };
  attention_backward(call_, gradients_);
  const std::vector expected = bits();

  std::deque<foveal_tensor> kept;
  const auto to = [&](const std::optional<Tensor>& t) { return &kept.emplace_back(c::to_c(*t)); };
  foveal_call call{};
  call.struct_size = sizeof call;
  call.q = to(call_.q);
  call.k = to(call_.k);
  call.v = to(call_.v);
  call.out = to(call_.out);
  call.lse = to(call_.lse);
  call.bias = to(call_.bias);
  // By position, as a compiled caller does.
  const foveal_gradients gradients{
      sizeof gradients, to(gradients_.out), to(gradients_.lse),  to(gradients_.q),
      to(gradients_.k), to(gradients_.v),   to(gradients_.bias), nullptr};
  foveal_context context{};
  context.struct_size = sizeof context;
  ASSERT_EQ(foveal_backward_workspace_bytes(&call, &gradients, nullptr, &context.workspace_bytes),
            FOVEAL_OK);
  std::vector<std::byte> workspace(context.workspace_bytes);
  context.workspace = workspace.data();
  ASSERT_EQ(foveal_attention_backward(&call, &gradients, &context), FOVEAL_OK);
  EXPECT_EQ(bits(), expected);
  EXPECT_EQ(foveal_reference_backward(&call, &gradients), FOVEAL_INVALID_TYPE);
  EXPECT_THAT(foveal_last_error(), HasSubstr("expected f64"));
}

}  // namespace
}  // namespace foveal::verify
