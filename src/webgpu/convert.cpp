#include "webgpu/convert.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/value_range.hpp"
#include "webgpu/faults.hpp"
#include "webgpu/gpu.hpp"
#include "webgpu/pass.hpp"

namespace foveal::webgpu {
namespace {

/// As wgsl/convert.wgsl numbers them.
enum class Step : uint32_t { clear, measure, fit, encode, check };

constexpr int64_t kMostThreads = int64_t{1} << 26;

/// One step over some rows. Its box has the source's rows, and for `append` a part of the cache.
struct Conversion {
  Device device;
  Step step = Step::encode;
  Transfer rows{};
  /// The source's outer size, tokens and heads, and the pieces of a row.
  std::array<int, 4> counts{};
  View<4> fitted{};
  OutRotation undone{};
  const AppendProblem* appending = nullptr;
  Rotation applied{};
  /// What a token outside the range is reported as.
  FaultKind range_fault = FaultKind::quantize_range;

  [[nodiscard]] int64_t threads(const Box& box) const {
    return int64_t{box.sequences.size()} * box.tokens.size() * box.kv_heads.size() * counts[3];
  }

  void set_rotation(Launch& launch, const Box& box) const {
    const auto angles = [&](const View<3>& by_query, const View<2>& by_position) {
      if (by_query) return Region(by_query, {box.sequences, box.tokens, Range{0, undone.pairs}});
      return Region(by_position, {Range{0, applied.positions}, Range{0, applied.pairs}});
    };
    launch.set("cos", angles(undone.cos, applied.cos));
    launch.set("sin", angles(undone.sin, applied.sin));
    launch.set("pairs", static_cast<uint32_t>(undone.pairs + applied.pairs));
    launch.set("positions", applied.positions);
    launch.set("interleaved", appending == nullptr || applied.interleaved);
  }

  void set_destinations(Launch& launch, const Box& box) const {
    const AppendProblem p = appending == nullptr ? AppendProblem{} : *appending;
    const Range listed{0, ceil_div(p.capacity, std::max(rows.to.token_count, 1))};
    launch.set("appends", appending != nullptr);
    launch.set("batch", p.batch);
    launch.set("capacity", p.capacity);
    launch.set("q_offsets", {p.q_offsets, {Range{0, p.batch + 1}}});
    launch.set("kv_lengths", {p.kv_lengths, {Range{0, p.batch}}});
    launch.set("page_table", {p.page_table, {Range{0, p.batch}, listed}});
    launch.set("bound_pages", box.pages);
    launch.set("bound_keys", box.keys);
  }

  [[nodiscard]] Launch launch(const Box& box) const {
    Launch launch({"convert", {{"THREADS", kThreads}, {"EXACT", 1}, {"KIND_BITS", kFaultKindBits}}},
                  ceil_div<int64_t>(threads(box), kThreads));
    const std::array source{box.sequences, box.tokens, box.kv_heads};
    const bool writes_scales = rows.fits_scales || has_scale_bytes(rows.to.dtype);
    launch.set("source", rows.from, rows.channels, source, kQ);
    launch.set("to", rows.to, rows.channels,
               appending == nullptr ? source : std::array{box.pages, box.keys, box.kv_heads}, kOut,
               writes_scales ? kAux : kSide);
    launch.set("fitted", {fitted, {source[0], source[1], source[2], Range{0, counts[3]}}}, kAux);
    launch.set("step", static_cast<uint32_t>(step));
    launch.set("outers", box.sequences);
    launch.set("tokens", box.tokens);
    launch.set("heads", box.kv_heads);
    launch.set("pieces", static_cast<uint32_t>(counts[3]));
    launch.set("piece_channels", static_cast<uint32_t>(rows.channels / counts[3]));
    launch.set("fits_scales", rows.fits_scales);
    launch.set("has_own_scales", rows.fits_scales || is_packed(rows.to.dtype));
    launch.set("zero", 0U);
    launch.set("checks_range", rows.checks_range);
    launch.set("scale_fault", static_cast<uint32_t>(FaultKind::unusable_scale));
    launch.set("least", rows.range.least);
    launch.set("most", rows.range.most);
    launch.set("range_fault", static_cast<uint32_t>(range_fault));
    launch.reports_fault = step == Step::check;
    set_rotation(launch, box);
    set_destinations(launch, box);
    return launch;
  }

  /// The same rows' check of their range. It has the fault word bound in place of the result.
  [[nodiscard]] Conversion checking() const {
    Conversion check = *this;
    check.step = Step::check;
    check.counts[3] = 1;
    check.rows.to.data = nullptr;
    if (has_scale_bytes(rows.to.dtype)) {
      check.rows.to.scales = {};
      check.rows.to.swizzled_columns = 0;
    }
    return check;
  }

  /// Hands each dispatch to `search`, if there is one.
  void run(FaultSearch* search = nullptr) const {
    const Session gpu(device);
    const Box whole{.sequences = {0, counts[0]},
                    .queries = kOnly,
                    .tokens = {0, counts[1]},
                    .kv_heads = {0, counts[2]},
                    .members = kOnly,
                    .pages = {0, rows.to.outer_count},
                    .keys = {0, rows.to.token_count}};
    const auto excess = [&](const Box& box) {
      return static_cast<double>(launch(box).excess(gpu->facts) +
                                 std::max<int64_t>(threads(box) - kMostThreads, 0));
    };
    const std::vector<Axis> axes{&Box::sequences, &Box::tokens, &Box::pages, &Box::keys,
                                 &Box::kv_heads};
    for (const Box& box : cut(whole, axes, excess)) {
      std::vector<Launch> work{launch(box)};
      if (step == Step::encode && needs_check(rows)) work.push_back(checking().launch(box));
      if (search != nullptr) {
        search->submit_after(std::move(work));
      } else {
        Launch::submit(*gpu, work);
      }
    }
  }
};

Conversion encoding(Device device, const Transfer& rows, int heads) {
  const int pieces = rows.channels / channels_per_piece(rows.to, rows.fits_scales);
  return {
      device, Step::encode, rows, {rows.from.outer_count, rows.from.token_count, heads, pieces}};
}

void fit_shared_scales(const ConvertProblem& p) {
  Conversion scales{.device = p.device, .step = Step::clear, .fitted = p.measured.scales};
  std::ranges::copy(p.scale_counts, scales.counts.begin());
  scales.rows.to.dtype = p.rows.to.dtype;
  scales.run();

  Conversion measuring = encoding(p.device, {p.rows.from, {}, p.rows.channels}, p.heads);
  measuring.step = Step::measure;
  measuring.counts[3] = p.scale_counts[3];
  measuring.fitted = p.measured.scales;
  measuring.run();

  scales.step = Step::fit;
  scales.run();
}

/// Zeroes what rounds swizzled scales up to whole tiles, along with the rest.
void clear_swizzled_scales(Device device, const Rows& to) {
  const int64_t rows = round_up<int64_t>(int64_t{to.outer_count} * to.token_count, 128);
  const std::vector<std::byte> zeros(rows * round_up(to.swizzled_columns, 4));
  Session(device)->memory.write(to.scales.data, zeros.data(), zeros.size());
}

}  // namespace

void convert(const ConvertProblem& p) {
  if (p.fits_shared_scales) fit_shared_scales(p);
  if (p.rows.to.swizzled_columns != 0) clear_swizzled_scales(p.device, p.rows.to);
  Conversion conversion = encoding(p.device, p.rows, p.heads);
  conversion.undone = p.rotation;
  conversion.run();
}

void append(const AppendProblem& p) {
  if (p.slots || p.positions || p.q.channels > 0 || p.new_lengths) {
    fail(ErrorKind::unsupported,
         "the webgpu back end has no kernel for slots, positions, q or new_lengths in append: it "
         "appends keys and values by kv_lengths");
  }
  FaultSearch search(p);
  for (const Transfer* rows : {&p.k, &p.v}) {
    if (rows->channels == 0) continue;
    Conversion conversion = encoding(p.device, *rows, p.heads);
    conversion.appending = &p;
    if (rows == &p.k) conversion.applied = p.rotation;
    conversion.range_fault =
        rows == &p.k ? FaultKind::append_key_range : FaultKind::append_value_range;
    conversion.run(&search);
  }
  search.submit_rest();
}

}  // namespace foveal::webgpu
