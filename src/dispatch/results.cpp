#include "dispatch/results.hpp"

#include <algorithm>
#include <cmath>

#include "core/footprint.hpp"
#include "core/operands.hpp"
#include "core/settings.hpp"
#include "core/validate.hpp"

namespace foveal::tuning {
namespace {

constexpr int64_t kMostSampledRows = 4096;

size_t bytes_of(const Tensor& t) { return static_cast<size_t>(extent_of(t).end); }

/// By the relative L2 distance. Values that are not finite have to be so in both.
bool are_close(const std::vector<float>& got, const std::vector<float>& expected, double share) {
  double distance = 0;
  double size = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    if (std::isfinite(got[i]) != std::isfinite(expected[i])) return false;
    if (!std::isfinite(got[i])) continue;
    distance += std::pow(double{got[i]} - expected[i], 2);
    size += std::pow(double{expected[i]}, 2);
  }
  return distance <= share * share * size;
}

}  // namespace

AttentionOutputs::AttentionOutputs(const Call& call, Staging& staging, const Context& context)
    : call_(call), backend_(&backend_for(call.q.device.kind)), context_(&context) {
  call_.out = call_.lse = call_.out_scales = std::nullopt;
  const Tensor layout = result_layout(call_);
  call_.out = staging.make_room(layout);
  if (call.out_format) {
    call_.out_scales = staging.make_room(call.out_scales.value_or(scales_layout(layout)));
  }
  if (call.lse) call_.lse = staging.make_room(*call.lse);
  p_ = validate(call_);
}

void AttentionOutputs::poison() const {
  for_each_output(call_, [&](const Tensor& output) {
    const std::vector nans(bytes_of(output), std::byte{0xFF});
    backend_->copy(output.data, nans.data(), nans.size(), p_.device, *context_);
  });
}

Sample AttentionOutputs::sample() const {
  const auto download = [&](const std::optional<Tensor>& output) {
    std::vector<std::byte> bytes(output ? bytes_of(*output) : 0);
    if (output) backend_->copy(bytes.data(), output->data, bytes.size(), p_.device, *context_);
    return bytes;
  };
  std::vector<std::byte> out_bytes = download(call_.out);
  std::vector<std::byte> scale_bytes = download(call_.out_scales);
  std::vector<std::byte> lse_bytes = download(call_.lse);
  Rows out = p_.out;
  out.data = out_bytes.data();
  out.scales.data = scale_bytes.data();
  // The global scale is left out: it is in device memory, and the same for every candidate.
  out.global_scale = nullptr;
  View<3> lse = p_.lse;
  lse.data = lse_bytes.data();

  Sample sample(2);
  const int64_t rows = p_.query_tokens() * p_.heads;
  // An odd step visits every head. The last row is the likeliest to be forgotten.
  for (int64_t row = rows - 1; row >= 0; row -= rows / kMostSampledRows | 1) {
    const int64_t token = row / p_.heads;
    const Slot slot{static_cast<int>(token / out.token_count),
                    static_cast<int>(token % out.token_count)};
    const auto head = static_cast<int>(row % p_.heads);
    for (int c = 0; c < p_.dv; ++c) sample[0].push_back(out.number(slot, head, c));
    if (lse) sample[1].push_back(lse.number(slot.outer, slot.token, head));
  }
  return sample;
}

/// Far above the contract's errors, which large scores multiply, and far below a wrong result's.
double AttentionOutputs::tolerance() const {
  if (p_.out.dtype == DType::nvfp4 || p_.q.dtype == DType::fp8) return 0.2;
  if (p_.out.dtype == DType::fp8) return 0.05;
  const bool is_f32 =
      p_.q.dtype == DType::f32 && p_.k.dtype == DType::f32 && p_.v.dtype == DType::f32;
  return is_f32 && !settings_in_force().f16_scores ? 1e-4 : 0.02;
}

bool agree(const Sample& got, const Sample& expected, double tolerance) {
  return std::ranges::equal(
      got, expected, [&](const auto& a, const auto& b) { return are_close(a, b, tolerance); });
}

}  // namespace foveal::tuning
