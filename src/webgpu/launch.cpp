#include "webgpu/launch.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "webgpu/gpu.hpp"

namespace foveal::webgpu {
namespace {

constexpr size_t kSideBindings = 3;
/// The words of an `Array` that depend on how it is bound.
constexpr size_t kOffsetWord = 4;
constexpr size_t kBankWord = 6;
/// The first parameter.
constexpr size_t kGridWidthWord = 0;
/// A copy of an array keeps its alignment to this, which is a vector's.
constexpr uint64_t kVectorBytes = 16;

/// How many of the side arrays get a binding of their own.
size_t unpacked(size_t count) { return count <= kSideBindings ? count : kSideBindings - 1; }

Region scales_of(const Rows& rows, int channels, const std::array<Range, 3>& ranges) {
  if (rows.swizzled_columns != 0) {
    const int64_t tokens = round_up<int64_t>(int64_t{rows.outer_count} * rows.token_count, 128);
    return Region::of_bytes(rows.scales.data, tokens * round_up(rows.swizzled_columns, 4));
  }
  const int blocks =
      has_scale_bytes(rows.dtype) ? rows.scales_per_row : channels / rows.channels_per_scale;
  return {rows.scales, {ranges[0], ranges[1], ranges[2], Range{0, blocks}}};
}

}  // namespace

int64_t bindable_bytes(const Facts& facts) {
  // Addresses have 32 bits, and some drivers take them as signed.
  const uint64_t limit = std::min({facts.binding_bytes, facts.buffer_bytes, uint64_t{INT32_MAX}});
  return static_cast<int64_t>(limit / 256 * 256 - uint64_t{2} * facts.binding_alignment);
}

Region::Region(const Rows& rows, int channels, const std::array<Range, 3>& ranges)
    : data(rows.data),
      dtype(rows.dtype),
      present(true),
      is_empty(rows.data == nullptr),
      end(stride_bytes(rows.dtype)) {
  extend(0, rows.outer_stride, ranges[0]);
  extend(1, rows.token_stride, ranges[1]);
  extend(2, rows.head_stride, ranges[2]);
  if (is_packed(dtype)) channels = static_cast<int>(row_bytes(dtype, channels));
  extend(3, rows.channel_stride, {0, channels});
}

Region Region::of_bytes(std::byte* data, int64_t bytes) {
  Region region;
  region.data = data;
  region.present = true;
  region.end = bytes;
  return region;
}

void Region::extend(int axis, int64_t stride, Range range) {
  strides[axis] = stride;
  is_empty = is_empty || range.size() <= 0;
  begin += stride * (stride < 0 ? range.hi - 1 : range.lo);
  end += stride * (stride < 0 ? range.lo : range.hi - 1);
}

Launch::Launch(Kernel kernel, int64_t workgroups)
    : kernel_(std::move(kernel)), workgroups_(workgroups) {
  words_.reserve(kMostParameterBytes / 4);
  set("grid_width", 0U);
  set("workgroups", static_cast<uint32_t>(workgroups));
}

void Launch::add(std::string_view name, std::string_view type, size_t alignment,
                 std::initializer_list<uint32_t> words) {
  members_.push_back({name, type});
  words_.resize(round_up(words_.size(), alignment));
  words_.insert(words_.end(), words);
}

void Launch::set(std::string_view name, int32_t value) {
  add(name, "i32", 1, {same_bits<uint32_t>(value)});
}

void Launch::set(std::string_view name, uint32_t value) { add(name, "u32", 1, {value}); }

void Launch::set(std::string_view name, float value) {
  add(name, "f32", 1, {same_bits<uint32_t>(value)});
}

void Launch::set(std::string_view name, Range range) {
  add(name, "vec2i", 2, {same_bits<uint32_t>(range.lo), same_bits<uint32_t>(range.hi)});
}

void Launch::set(std::string_view name, std::array<uint32_t, 2> pair) {
  add(name, "vec2u", 2, {pair[0], pair[1]});
}

void Launch::add_array(const Region& region, Binding binding) {
  if (region.bytes() > 0) operands_.push_back({region, binding, words_.size()});
  for (const int64_t stride : region.strides) words_.push_back(static_cast<uint32_t>(stride));
  words_.insert(words_.end(), {0, static_cast<uint32_t>(region.dtype), region.present ? 1U : 0, 0});
}

void Launch::set(std::string_view name, const Region& region, Binding binding) {
  add(name, "Array", 4, {});
  add_array(region, binding);
}

void Launch::set(std::string_view name, const Rows& rows, int channels,
                 const std::array<Range, 3>& ranges, Binding binding, Binding of_scales) {
  add(name, "Store", 4, {});
  add_array({rows, channels, ranges}, binding);
  add_array(scales_of(rows, channels, ranges), of_scales);
  add_array(rows.global_scale == nullptr ? Region{} : Region::of_bytes(rows.global_scale, 4),
            kSide);
  for (const int value : {channels, rows.channels_per_scale, rows.scales_per_row,
                          rows.swizzled_columns, rows.outer_count, rows.token_count, 0, 0}) {
    words_.push_back(value);
  }
}

std::vector<const Launch::Operand*> Launch::side_operands() const {
  std::vector<const Operand*> side;
  for (const Operand& operand : operands_) {
    if (operand.binding == kSide) side.push_back(&operand);
  }
  std::ranges::sort(side, std::greater(),
                    [](const Operand* x) { return std::pair(x->region.leads, x->region.bytes()); });
  return side;
}

int64_t Launch::excess(const Facts& facts) const {
  const auto beyond = [&](int64_t bytes) {
    return std::max<int64_t>(bytes - bindable_bytes(facts), 0);
  };
  int64_t total = 0;
  for (const Operand& operand : operands_) total += beyond(operand.region.bytes());
  const std::vector side = side_operands();
  int64_t packed = 0;
  for (size_t n = unpacked(side.size()); n < side.size(); ++n) {
    packed += side[n]->region.bytes() + int64_t{3} * kVectorBytes;
  }
  return total + beyond(packed);
}

Handle Launch::pipeline(Gpu& gpu) const {
  const std::string label = kernel_.label();
  Handle& cached = gpu.pipelines[label];
  if (cached) return cached;
  std::string source = source_of(kernel_) + "struct Params {\n";
  for (const Member& member : members_)
    source += fmt::format("{}: {},\n", member.name, member.type);
  return cached = gpu.driver->compile(label, source + "}\n", kernel_.uses_subgroups);
}

/// Turns a launch's addresses into bindings.
class Launch::Binder {
 public:
  Binder(Gpu& gpu, const Launch& launch) : gpu_(&gpu) {
    const int64_t rows = ceil_div<int64_t>(launch.workgroups_, gpu.facts.workgroups_per_dimension);
    dispatch.grid = {static_cast<uint32_t>(ceil_div(launch.workgroups_, rows)),
                     static_cast<uint32_t>(rows)};
    dispatch.pipeline = launch.pipeline(gpu);
    dispatch.parameters = launch.words_;
    dispatch.parameters[kGridWidthWord] = dispatch.grid[0];
    for (int n = 0; n < kBindings; ++n) {
      dispatch.bindings[n] = {gpu.placeholders[std::max(n - kOut + 1, 0)], 0, kPlaceholderBytes};
    }
    if (launch.reports_fault) {
      dispatch.bindings[kOut] = dispatch.report = {gpu.fault_word, 0, sizeof(FaultCode)};
      gpu.awaits_reports = true;
    }
    for (const Operand& operand : launch.operands_) {
      if (operand.binding != kSide && !is_written(operand.binding)) bind(operand, operand.binding);
    }
    const std::vector side = launch.side_operands();
    const size_t direct = unpacked(side.size());
    for (size_t n = 0; n < direct; ++n) bind(*side[n], kSide1 + static_cast<int>(n));
    if (direct < side.size()) bind_copies(std::span(side).subspan(direct), kSide3);
    for (const Operand& operand : launch.operands_) {
      if (!is_written(operand.binding)) continue;
      if (conflicts(window_of(operand))) {
        bind_copies(std::array{&operand}, operand.binding);
      } else {
        bind(operand, operand.binding);
      }
    }
  }

  Dispatch dispatch;
  /// The copies, which have to last until the dispatch is submitted.
  std::vector<std::shared_ptr<std::byte>> copies;

 private:
  [[nodiscard]] Stretch words_of(const Operand& operand) const {
    return gpu_->memory.find(operand.region.data + operand.region.begin, operand.region.bytes());
  }

  [[nodiscard]] Stretch window_of(const Operand& operand) const {
    const Stretch words = words_of(operand);
    const uint64_t lead =
        words.offset % std::max<uint64_t>(gpu_->facts.binding_alignment, kVectorBytes);
    return {words.buffer, words.offset - lead, words.bytes + lead};
  }

  /// A dispatch may not write to a buffer that it also reads, nor twice to the same bytes.
  [[nodiscard]] bool conflicts(const Stretch& written) const {
    for (int n = 0; n < kBindings; ++n) {
      const Stretch& bound = dispatch.bindings[n];
      const bool overlaps = bound.offset < written.offset + written.bytes &&
                            written.offset < bound.offset + bound.bytes;
      if (bound.buffer.get() == written.buffer.get() && (!is_written(n) || overlaps)) return true;
    }
    return false;
  }

  /// `at` is where the array's first word lies in its binding.
  void note_place(const Operand& operand, int binding, uint64_t at) {
    const Region& region = operand.region;
    const uint64_t within_word = reinterpret_cast<std::uintptr_t>(region.data + region.begin) % 4;
    dispatch.parameters[operand.word + kOffsetWord] =
        static_cast<uint32_t>(at + within_word - region.begin);
    dispatch.parameters[operand.word + kBankWord] = std::max(binding - kSide1 + 1, 1);
  }

  void bind(const Operand& operand, int binding) {
    dispatch.bindings[binding] = window_of(operand);
    note_place(operand, binding, words_of(operand).offset - dispatch.bindings[binding].offset);
  }

  void bind_copies(std::span<const Operand* const> operands, int binding) {
    std::vector<Copy> moves;
    uint64_t bytes = 0;
    for (const Operand* operand : operands) {
      const Stretch words = words_of(*operand);
      bytes = round_up(bytes, kVectorBytes) + words.offset % kVectorBytes;
      moves.push_back({words, {nullptr, bytes, words.bytes}});
      note_place(*operand, binding, bytes);
      bytes += words.bytes;
    }
    copies.push_back(gpu_->memory.scratch(bytes));
    dispatch.bindings[binding] = gpu_->memory.find(copies.back().get(), bytes);
    for (Copy& move : moves) {
      move.to.buffer = dispatch.bindings[binding].buffer;
      dispatch.before.push_back(move);
      if (is_written(binding)) dispatch.after.push_back({move.to, move.from});
    }
  }

  Gpu* gpu_;
};

void Launch::submit(Gpu& gpu, std::span<const Launch> launches) {
  std::vector<Binder> binders;
  std::vector<Dispatch> dispatches;
  for (const Launch& launch : launches) {
    if (launch.workgroups_ == 0) continue;
    dispatches.push_back(std::move(binders.emplace_back(gpu, launch).dispatch));
  }
  if (!dispatches.empty()) gpu.driver->submit(dispatches);
}

}  // namespace foveal::webgpu
