// A route that began to decline a feature would only make the other tests skip their cases.
#include <gmock/gmock.h>

#include "conformance/suite.hpp"
#include "core/validate.hpp"

namespace foveal::verify {
namespace {

using enum DType;

/// Every route takes at least one of these.
Cases plain_cases() {
  Cases cases;
  for (const int d : {128, 32}) {
    cases.push_back({.queries = 1, .keys = 32, .d = d, .dtype = bf16});
    cases.push_back({.queries = 200, .keys = 32, .d = d, .dtype = bf16});
  }
  cases.push_back({.keys = 32, .d = 128, .dtype = bf16, .k_dtype = fp8});
  cases.push_back({.keys = 32, .d = 128, .dtype = bf16, .indices = 8});
  cases.push_back({.keys = 32, .d = 128, .dtype = bf16, .cache = Cache::paged, .page = 1});
  cases.push_back({.keys = 32, .d = 512, .dtype = bf16, .sharing = Sharing::v_in_k});
  return cases;
}

/// The case with each feature in turn.
std::vector<Case> with_each_feature(const Case& plain) {
  Cases cases;
  const auto next = [&]() -> Case& { return cases.emplace_back(plain); };
  next().packed_q = true;
  for (const Cache cache : {Cache::packed, Cache::partial, Cache::paged}) next().cache = cache;
  next().causal = true;
  next().q_start = 3;
  next().ranges = Ranges::random;
  next().mask = "qk";
  next().block_mask = MaskedBlocks{};
  next().tree_mask = true;
  next().bias = "qk";
  next().alibi = true;
  next().sinks = true;
  next().softcap = 30;
  next().qkv_bias = "v";
  next().qkv_bias = "k";
  cases.back().softcap = 30;
  next().indices = 8;
  next().extra = 8;
  next().rotary = 8;
  next().batch_invariant = true;
  if (plain.k_dtype != fp8 && !plain.indices && plain.cache != Cache::paged) next().dropout = 0.1;
  for (const DType format : {fp8, q8_0, q4_0, nvfp4, fp8_bf16}) {
    if (format == fp8_bf16 && plain.d < 128) continue;
    next().k_dtype = format;
    cases.back().v_dtype = format;
  }
  Case& latent = next();
  latent.k_dtype = fp8_ds_mla;
  latent.sharing = Sharing::v_in_k;
  latent.d = kDsMlaChannels;
  latent.dv = kLatentChannels;
  next().dtype = fp8;
  cases.back().k_dtype = cases.back().v_dtype = fp8;
  return cases;
}

TEST_P(Routes, AcceptEachFeatureThatTheyDeclare) {
  Features unseen = route().features();
  const auto offer = [&](const Sample& sample) {
    if (accepts(sample)) unseen = unseen - Features::used_by(validate(sample.call));
  };
  for (const Case& plain : plain_cases()) {
    for (const Case& c : with_each_feature(plain)) offer(Sample(c));
    Sample quantizing(plain);
    quantizing.call.out.reset();
    quantizing.call.out_format = nvfp4;
    offer(quantizing);
  }
#if FOVEAL_SAMPLE_KERNELS
  if (device().kind == DeviceKind::cuda) GTEST_SKIP() << "this build has a sample of the kernels";
#endif
  EXPECT_THAT(unseen.names(), testing::IsEmpty()) << refusals();
}

}  // namespace
}  // namespace foveal::verify
