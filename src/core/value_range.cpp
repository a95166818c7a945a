#include "core/value_range.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "foveal/cache.hpp"

namespace foveal {
namespace {

using enum DType;

constexpr float kLargestF16 = 65504;
constexpr std::string_view kUseWiderFormat = "use bf16, or fp8 with a scale for each token";

std::string_view remedy_for(DType format) {
  if (format == fp8) {
    return "give it a scale for each token (per=\"token\"), or calibrated scales that may saturate "
           "(scales=, or may_saturate in C++ and C)";
  }
  if (format == nvfp4) {
    return "give it a calibrated global scale of about 2688 over the largest magnitude to come "
           "(global_scale=, with may_saturate in C++ and C)";
  }
  return kUseWiderFormat;
}

/// Magnitudes order as their bits do, and compilers vectorize this loop.
template <class Bits>
float largest_adjacent(const std::byte* numbers, int count, DType dtype) {
  Bits largest = 0;
  for (int c = 0; c < count; ++c) {
    const auto bits = load<Bits>(numbers + c * sizeof(Bits));
    largest = std::max(largest, static_cast<Bits>(bits & std::numeric_limits<Bits>::max()));
  }
  return load_number(reinterpret_cast<const std::byte*>(&largest), dtype);
}

float largest_adjacent(const Rows& rows, Slot slot, int head, int count) {
  const std::byte* row = rows.row(slot, head);
  return rows.dtype == f32 ? largest_adjacent<int32_t>(row, count, f32)
                           : largest_adjacent<int16_t>(row, count, rows.dtype);
}

float largest_finite(const Rows& rows, Slot slot, int head, int channels) {
  if (rows.has_adjacent_channels()) {
    const float largest = largest_adjacent(rows, slot, head, channels);
    if (largest <= kLargestFloat) return largest;
  }
  float largest = 0;
  for (int c = 0; c < channels; ++c) {
    largest = std::max(largest, finite_magnitude(rows.number(slot, head, c)));
  }
  return largest;
}

class RangeCheck {
 public:
  RangeCheck(const Transfer& rows, int heads, std::string_view source, std::string_view target)
      : rows_(rows),
        heads_(heads),
        width_(rows.to.dtype == fp8 && rows.to.scales ? rows.to.channels_per_scale : rows.channels),
        source_(source),
        target_(target) {}

  /// `rotation` has no pairs unless the token is a key that is turned, by its row `angles`.
  void check_token(Slot from, Slot to, const Rotation& rotation = {}, int angles = 0) const {
    expect_usable_scales(from, to, rotation, angles);
    if (!rows_.checks_range) return;
    float faint = 0;
    uint32_t findings = 0;
    for (int head = 0; head < heads_; ++head) {
      MagnitudeRange range;
      for (int first = 0; first < rows_.channels; first += width_) {
        range = range_at(rows_, to, head, first);
        const float largest = largest_in(from, head, first, rotation, angles, range);
        findings |= findings_of(largest, range);
        if ((findings & kOverflows) != 0) refuse(largest, range);
        faint = std::max(faint, largest);
      }
      if (!judges_each_head(rows_.to.dtype) && head < heads_ - 1) continue;
      if (is_faint(findings)) refuse(faint, range);
      faint = 0;
      findings = 0;
    }
  }

 private:
  void expect_usable_scales(Slot from, Slot to, const Rotation& rotation, int angles) const {
    for (int head = 0; head < heads_; ++head) {
      const auto read = [&](int c) { return rows_.from.number(from, head, c); };
      const auto turned = [&](int c) { return rotated(rotation, angles, c, read); };
      if (!is_lost_to_scale(rows_, to, head, turned)) continue;
      bad_value(
          "{} has a scale of 0, infinity or NaN, which would lose every value under it: expected "
          "a finite number other than 0",
          target_);
    }
  }

  /// The largest finite magnitude among the channels that share a scale with `first`.
  [[nodiscard]] float largest_in(Slot slot, int head, int first, const Rotation& rotation,
                                 int angles, MagnitudeRange range) const {
    const Rows& from = rows_.from;
    if (from.has_adjacent_channels() && width_ == rows_.channels) {
      const float largest = largest_adjacent(from, slot, head, width_);
      // Rotation changes the largest value by less than this factor, so it matters only near the
      // limit.
      const float margin = rotation.pairs > 0 ? 4 : 1;
      if (largest * margin < range.most) return largest;
    }
    const auto read = [&](int c) { return from.number(slot, head, c); };
    float largest = 0;
    for (int c = first; c < first + width_; ++c) {
      largest = std::max(largest, finite_magnitude(rotated(rotation, angles, c, read)));
    }
    return largest;
  }

  [[noreturn]] void refuse(float largest, MagnitudeRange range) const {
    throw RangeError(
        fmt::format("{} has a token whose largest magnitude is {:.3g}, expected {:.3g} to {:.3g} "
                    "for {} in {}: {}",
                    source_, largest, range.least, range.most, target_, name(rows_.to.dtype),
                    remedy_for(rows_.to.dtype)));
  }

  const Transfer& rows_;
  int heads_;
  /// The channels that have one range.
  int width_;
  std::string_view source_;
  std::string_view target_;
};

template <class Visit>
void for_each_slot(const Rows& rows, const Visit& visit) {
  for (int outer = 0; outer < rows.outer_count; ++outer) {
    for (int token = 0; token < rows.token_count; ++token) visit(Slot{outer, token});
  }
}

void check_new_tokens(const AppendProblem& p, const Transfer& rows, const Rotation& rotation,
                      std::string_view source, std::string_view target) {
  if (!needs_check(rows) || p.heads == 0) return;
  const RangeCheck check(rows, p.heads, source, target);
  for_each_slot(rows.from, [&](Slot from) {
    const Destination to = destination_of(p, from);
    if (to.exists) check.check_token(from, to.slot, rotation, rotary_row(p, p.positions, from));
  });
}

}  // namespace

MagnitudeRange range_of(DType format) {
  switch (format) {
    case fp8:
      return {0x1p-4F, kLargestFp8 + 16};
    case nvfp4:
      return {0x1p-7F * kLargestFp4, kLargestFp8 * (kLargestFp4 + 1)};
    case q8_0:
      return {0x1p-20F * 127, kLargestF16 * 127};
    case q4_0:
      return {0x1p-22F * 8, kLargestF16 * 8};
    case fp8_bf16:
      return {0x1p-17F, kInfinity};
    case f16:
      return {0x1p-14F, kLargestF16 + 15};
    default:
      return {};
  }
}

float least_for_tensor(DType format) {
  // A little below this, `nvfp4_global_scale` stops growing.
  return format == nvfp4 ? 0x1p-88F : range_of(format).least;
}

void limit_range(Transfer& rows, Device device, std::string_view target, bool may_underflow) {
  const DType format = rows.to.dtype;
  if (device.kind != DeviceKind::cpu && format == nvfp4 && rows.to.global_scale == nullptr) {
    throw RangeError(
        fmt::format("{} is nvfp4 without a global scale, and values on {} cannot be checked "
                    "against its range before they are written: {}",
                    target, name(device), remedy_for(format)));
  }
  rows.checks_range = !rows.fits_scales && format != f32 && format != bf16 && format != fp8_ds_mla;
  rows.range = range_of(format);
  if (may_underflow) rows.range.least = 0;
}

void expect_in_range(const AppendProblem& p) {
  check_new_tokens(p, p.k, p.rotation, "k", "k_cache");
  check_new_tokens(p, p.v, {}, "v", "v_cache");
}

void expect_in_range(const ConvertProblem& p) {
  if (!needs_check(p.rows) || p.heads == 0) return;
  const RangeCheck check(p.rows, p.heads, "x", "the result");
  for_each_slot(p.rows.from, [&](Slot slot) { check.check_token(slot, slot); });
}

void expect_not_faint(const ConvertProblem& p) {
  const Rows& x = p.rows.from;
  const DType format = p.rows.to.dtype;
  const float least = least_for_tensor(format);
  float largest = 0;
  for_each_slot(x, [&](Slot slot) {
    for (int head = 0; head < p.heads && largest < least; ++head) {
      largest = std::max(largest, largest_finite(x, slot, head, p.rows.channels));
    }
  });
  if (largest == 0 || largest >= least) return;
  throw RangeError(
      fmt::format("x has a largest magnitude of {:.3g}, expected at least {:.3g} for {}: {}",
                  largest, least, name(format), kUseWiderFormat));
}

}  // namespace foveal
