#include "trace/tally.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "core/problem.hpp"

namespace foveal {
namespace {

using Group = Tally::Group;
using Line = std::vector<std::string>;

/// All of a call but its lengths. Decoding counts as a kind of its own.
std::string kind_of(const TracedCall& c) {
  return fmt::format("{} {} {} {} {} {} {} {} {} {} {} {}", c.is_backward, c.device, c.dtype,
                     c.sq == 1, c.h, c.hkv, c.d, c.dv, c.features, c.route, c.reason, c.workload);
}

std::pair<std::string, Tally::Lengths> key_of(const TracedCall& call) {
  return {kind_of(call), {bucket(call.b), bucket(call.sq), bucket(call.sk), bucket(call.topk)}};
}

/// One number, or two that differ.
std::string joined(std::int64_t first, char between, std::int64_t second) {
  return first == second ? std::to_string(first) : fmt::format("{}{}{}", first, between, second);
}

/// Numbers the texts from 1, and returns the marks that refer to them.
std::string mark(const std::vector<std::string>& texts, std::vector<std::string>& notes) {
  std::string marks;
  for (const std::string& text : texts) {
    const auto index = std::ranges::find(notes, text) - notes.begin();
    if (index == std::ssize(notes)) notes.push_back(text);
    marks += fmt::format(" [{}]", index + 1);
  }
  return marks;
}

Line line_of(const Group& group, std::vector<std::string>& notes) {
  const TracedCall& call = group.call;
  const auto range = [&](int axis) { return joined(group.least[axis], '-', group.most[axis]); };
  const std::string route = call.route.empty() ? "not Foveal" + mark({call.reason}, notes)
                                               : call.route + mark(call.hints, notes);
  return {std::to_string(group.count),
          range(0),
          range(1),
          range(2),
          joined(call.h, '/', call.hkv),
          joined(call.d, '/', call.dv),
          call.dtype,
          call.device,
          fmt::format("{}", fmt::join(call.features, " ")),
          route};
}

/// The first `numbers` columns are aligned to the right.
std::string in_columns(const std::vector<Line>& lines, size_t numbers) {
  std::vector<size_t> widths(lines.front().size());
  for (const Line& line : lines) {
    for (size_t i = 0; i < line.size(); ++i) widths[i] = std::max(widths[i], line[i].size());
  }
  std::string text;
  for (const Line& line : lines) {
    text += '\n';
    for (size_t i = 0; i + 1 < line.size(); ++i) {
      text += i < numbers ? fmt::format("{:>{}}  ", line[i], widths[i])
                          : fmt::format("{:<{}}  ", line[i], widths[i]);
    }
    text += line.back();
  }
  return text;
}

}  // namespace

void Tally::Group::join(const Group& other) {
  count += other.count;
  for (size_t axis = 0; axis < least.size(); ++axis) {
    least[axis] = std::min(least[axis], other.least[axis]);
    most[axis] = std::max(most[axis], other.most[axis]);
  }
  for (const std::string& hint : other.call.hints) {
    if (std::ranges::find(call.hints, hint) == call.hints.end()) call.hints.push_back(hint);
  }
}

void Tally::add(const TracedCall& call) {
  const Lengths lengths{call.b, call.sq, call.sk, call.topk};
  const Group one{call, 1, lengths, lengths};
  const auto [entry, is_new] = index_.try_emplace(key_of(call), groups_.size());
  is_new ? groups_.push_back(one) : groups_[entry->second].join(one);
}

bool Tally::has(const TracedCall& call) const { return index_.contains(key_of(call)); }

std::string Tally::summary() const {
  if (groups_.empty()) {
    return "Foveal saw no attention call. PyTorch programs need foveal.torch.enable(), ONNX models "
           "`foveal onnx`, and attention that is written out as matrix products is never seen.";
  }
  std::vector<Group> kinds;
  std::map<std::string, size_t> places;
  std::int64_t calls = 0;
  std::int64_t computed = 0;
  for (const Group& group : groups_) {
    const auto [place, is_new] = places.try_emplace(kind_of(group.call), kinds.size());
    is_new ? kinds.push_back(group) : kinds[place->second].join(group);
    calls += group.count;
    computed += group.call.route.empty() ? 0 : group.count;
  }
  std::vector<std::string> notes;
  std::vector<Line> lines{
      {"calls", "batch", "queries", "keys", "heads", "size", "dtype", "device", "with", "route"}};
  for (const Group& kind : kinds) lines.push_back(line_of(kind, notes));
  std::string text = fmt::format("Foveal computed {} of {} attention call{}.{}", computed, calls,
                                 calls == 1 ? "" : "s", in_columns(lines, 6));
  for (size_t i = 0; i < notes.size(); ++i) text += fmt::format("\n[{}] {}", i + 1, notes[i]);
  return text;
}

std::string Tally::workload_table() const {
  // `foveal bench` runs the groups that start with "gpu" on a GPU, and the others on the CPU.
  std::map<std::string, std::string> sections;
  int rows = 0;
  for (const auto& [call, count, least, most] : groups_) {
    if (call.workload.empty() || std::min({most[0], most[1], most[2]}) == 0) continue;
    const std::string topk = most[3] > 0 ? fmt::format(", topk = {}", most[3]) : "";
    const char* phase = call.is_backward ? "train" : call.sq == 1 ? "decode" : "prefill";
    sections[call.device == "cpu" ? "traced" : "gpu-traced"] += fmt::format(
        "{}-{} = {{ b = {}, sq = {}, sk = {}, h = {}, hkv = {}, d = {}, dv = {}, {}{} }}  # calls: "
        "{}{}{}\n",
        phase, ++rows, most[0], most[1], most[2], call.h, call.hkv, call.d, call.dv, call.workload,
        topk, count, call.features.empty() ? "" : ", with ", fmt::join(call.features, " "));
  }
  std::string text;
  for (const auto& [group, lines] : sections) text += fmt::format("[{}]\n{}", group, lines);
  return text;
}

}  // namespace foveal
