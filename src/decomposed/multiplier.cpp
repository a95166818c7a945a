#include "decomposed/multiplier.hpp"

#include <algorithm>
#include <charconv>

#include "core/fail.hpp"
#include "core/settings.hpp"
#include "platform/files.hpp"
#include "tuning/memo.hpp"
#include "tuning/race.hpp"
#include "tuning/store.hpp"

namespace foveal::decomposed {
namespace {

using Sums = std::vector<Digest::Sums>;

/// By bucket: the fingerprint of the winner, or nothing if none is stored.
tuning::Memo<std::optional<uint64_t>> winners;
/// Two races at once would time each other.
std::mutex racing;

/// The winner that stands for the library's own pick, which differs within a bucket.
constexpr uint64_t kFirstPick = 0;

uint64_t fingerprint(const Algorithm& algorithm) {
  return stable_hash({reinterpret_cast<const char*>(&algorithm.words), sizeof algorithm.words});
}

/// Lengths are rounded up, and of the strides it keeps whether a batch's matrices interleave.
GemmShape bucket_of(GemmShape shape) {
  int& keys = shape.transposes_a ? shape.m : shape.k;
  // The library has other kernels for unaligned lengths, so those get a bucket of their own.
  keys = static_cast<int>(bucket(keys)) - (keys % kRun == 0 ? 0 : 1);
  shape.n = static_cast<int>(bucket(shape.n));
  shape.batch = static_cast<int>(bucket(shape.batch));
  shape.a = {.batch = shape.a.batch < shape.a.column ? 1 : 0};
  shape.b = shape.d = {};
  return shape;
}

std::string describe(const GemmShape& s) {
  return fmt::format("{} GEMM {} to {}, {} x [{}, {}] x [{}, {}]",
                     s.transposes_a ? "score" : "value", name(s.input), name(s.output), s.batch,
                     s.m, s.k, s.k, s.n);
}

/// Whether they differ by no more than another order of summation and the output's rounding.
bool agree(const Sums& got, const Sums& expected, const GemmShape& shape) {
  const float tolerance = shape.output == DType::f16  ? 4e-3F
                          : shape.input == DType::f32 ? 4e-5F
                                                      : 1e-3F;
  return std::ranges::equal(got, expected, [&](Digest::Sums a, Digest::Sums b) {
    return std::abs(a.signed_values - b.signed_values) <= tolerance * std::sqrt(b.squares) &&
           std::abs(a.squares - b.squares) <= tolerance * b.squares;
  });
}

float sum_of_squares(const Sums& sums) {
  float squares = 0;
  for (const Digest::Sums& each : sums) squares += each.squares;
  return squares;
}

/// Zeros would let a wrong candidate pass, and a NaN would fail a right one.
bool can_judge_by(const Sums& sums) { return std::isnormal(sum_of_squares(sums)); }

std::optional<uint64_t> load_winner(const std::string& key) {
  const std::optional<std::string> text = tuning::load_entry(tuning::Section::gemms, key);
  if (!text) return std::nullopt;
  uint64_t winner = kFirstPick;
  std::from_chars(text->data(), text->data() + text->size(), winner, 16);
  return winner;
}

}  // namespace

Multiplier::Multiplier(const Platform& platform, const Queue& queue, const Context& context,
                       std::byte* workspace)
    : platform_(platform), queue_(queue), context_(context), workspace_(workspace) {
  const Settings& settings = settings_in_force();
  is_tuning_on_ = settings.decomposed_tuning.value_or(settings.tuning);
}

void Multiplier::multiply(std::span<const Gemm> parts) const {
  // Tuning overwrites the output, so all of it comes before the first sum.
  std::vector<std::pair<Platform::Candidates, size_t>> choices;
  for (const Gemm& part : parts) {
    const Platform::Candidates candidates = platform_.candidates(part.shape, queue_);
    if (candidates->empty()) {
      fail(ErrorKind::unsupported, "{} has no {}", platform_.library().name_and_version(queue_),
           describe(part.shape));
    }
    choices.emplace_back(candidates, best_of(*candidates, part));
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    const auto& [candidates, best] = choices[i];
    Gemm part = parts[i];
    part.beta = i == 0 ? 0 : 1;
    try {
      run(part, (*candidates)[best]);
    } catch (const Error&) {
      if (best == 0) throw;
      run(part, candidates->front());
    }
  }
}

/// A stored winner only picks among what the library offers for this very shape.
size_t Multiplier::best_of(Candidates candidates, const Gemm& gemm) const {
  if (!is_tuning_on_ || candidates.size() == 1) return 0;
  const GemmShape s = bucket_of(gemm.shape);
  const uint64_t id = tuning::hash_of({static_cast<int>(queue_.device.kind), queue_.device.index,
                                       static_cast<int>(s.input), static_cast<int>(s.output),
                                       s.transposes_a ? 1 : 0, s.m, s.n, s.k, s.batch, s.a.batch});
  const auto known = [&] { return winners.find_or(id, [&] { return load_winner(key_of(s)); }); };
  if (!known() && !queue_.is_capturing) {
    const std::scoped_lock lock(racing);
    if (!known()) {
      if (const auto winner = tune(candidates, gemm, key_of(s))) winners.put(id, winner);
    }
  }
  const auto found = std::ranges::find(candidates, known().value_or(kFirstPick), fingerprint);
  return found == candidates.end() ? 0 : found - candidates.begin();
}

/// Nothing if the result is all zeros, so that a later call tries again. After any other result a
/// later winner would change this call's bits, so the first pick stays if none can be judged.
std::optional<uint64_t> Multiplier::tune(Candidates candidates, const Gemm& gemm,
                                         const std::string& key) const {
  Sums expected;
  const auto warm_up = [&](size_t index) -> Refusal {
    const Sums sums = digest_of(gemm, candidates[index]);
    if (index == 0) {
      expected = sums;
      return can_judge_by(sums) ? Refusal() : "its result is zero or not finite";
    }
    return agree(sums, expected, gemm.shape) ? Refusal() : "its result is wrong";
  };
  const Timer timer = platform_.backend().timer(queue_.device, context_, Operands::cached);
  const auto time = [&](size_t index) { return timer([&] { run(gemm, candidates[index]); }); };
  const tuning::Outcome outcome = tuning::race({candidates.size(), warm_up, time, kTimeLimit});
  if (sum_of_squares(expected) == 0) return std::nullopt;
  if (!outcome.laps.front().seconds) return kFirstPick;

  tuning::log_outcome(describe(gemm.shape), outcome,
                      [](size_t index) { return fmt::format("#{}", index + 1); });
  const uint64_t winner =
      outcome.winner == 0 ? kFirstPick : fingerprint(candidates[outcome.winner]);
  tuning::save_entry(tuning::Section::gemms, key, fmt::format("{:016x}", winner));
  return winner;
}

Sums Multiplier::digest_of(const Gemm& gemm, const Algorithm& algorithm) const {
  const GemmShape& s = gemm.shape;
  const Runs output{{gemm.d, s.output, s.d.column}, s.batch * s.n, s.m};
  launch(Poison{output});
  run(gemm, algorithm);
  launch(Digest{output, reinterpret_cast<Digest::Sums*>(workspace_)});
  Sums sums(output.ctas());
  platform_.backend().copy(sums.data(), workspace_, std::span(sums).size_bytes(), queue_.device,
                           context_);
  return sums;
}

std::string Multiplier::key_of(const GemmShape& bucket) const {
  return fmt::format("{}; {}; {}{}", tuning::device_key(platform_.backend(), queue_.device),
                     platform_.library().name_and_version(queue_), describe(bucket),
                     bucket.a.batch == 0 ? "" : ", interleaved");
}

void Multiplier::run(const Gemm& gemm, const Algorithm& algorithm) const {
  platform_.library().multiply(gemm, algorithm, workspace_ + kOwnBytes, queue_);
}

}  // namespace foveal::decomposed
