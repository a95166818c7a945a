#include "webgpu/shader.hpp"

#include <algorithm>
#include <charconv>
#include <map>
#include <optional>
#include <set>

#include "core/fail.hpp"
#include "foveal/tensor.hpp"

namespace foveal::webgpu {
namespace {

/// Removes and returns the text before the first of `ends`, and drops that character.
std::string_view take(std::string_view& text, std::string_view ends) {
  const std::string_view head = text.substr(0, text.find_first_of(ends));
  text.remove_prefix(std::min(head.size() + 1, text.size()));
  return head;
}

class Expander {
 public:
  explicit Expander(const Kernel& kernel) {
    for (const auto& [name, value] : kernel.constants) {
      values_[name] = value;
      // A dtype is compared with those in the parameters.
      source_ +=
          fmt::format("const {} = {}{};\n", name, value, name.ends_with("FORMAT") ? "u" : "");
    }
    using enum DType;
    for (const auto& [name, dtype] : {std::pair{"F32", f32},
                                      {"F16", f16},
                                      {"BF16", bf16},
                                      {"FP8", fp8},
                                      {"Q8_0", q8_0},
                                      {"Q4_0", q4_0},
                                      {"NVFP4", nvfp4},
                                      {"FP8_BF16", fp8_bf16}}) {
      source_ += fmt::format("const {} = {}u;\n", name, static_cast<int>(dtype));
    }
    include(kernel.name);
  }

  [[nodiscard]] std::string source() const { return directives_ + source_; }

 private:
  [[nodiscard]] std::optional<int> operand(std::string_view word) const {
    if (const auto found = values_.find(word); found != values_.end()) return found->second;
    int number = 0;
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), number);
    if (error != std::errc{} || end != word.data() + word.size()) return {};
    return number;
  }

  [[nodiscard]] std::optional<int> evaluate(std::string_view text) const {
    int result = 0;
    for (char operation = '+'; !text.empty();) {
      const size_t end = std::min(text.find_first_of("+-*/"), text.size());
      std::string_view word = text.substr(0, end);
      if (word.starts_with(' ')) word.remove_prefix(1);
      const std::optional<int> x = operand(take(word, " "));
      if (!x) return {};
      if (operation == '+' || operation == '-') result += operation == '+' ? *x : -*x;
      if (operation == '*') result *= *x;
      if (operation == '/') result /= *x;
      if (end < text.size()) operation = text[end];
      text.remove_prefix(std::min(end + 1, text.size()));
    }
    return result;
  }

  void include(std::string_view name) {
    if (!included_.insert(name).second) return;
    const auto piece = std::ranges::find(pieces(), name, &Piece::name);
    if (piece == pieces().end()) fail(ErrorKind::device, "there is no WGSL piece {}", name);
    std::string_view text = piece->text;
    expand(text, true);
  }

  void copy(std::string_view line) {
    const bool is_directive = line.starts_with("enable ") || line.starts_with("diagnostic(");
    (is_directive ? directives_ : source_).append(line).push_back('\n');
    if (take(line, " ") != "const") return;
    const std::string_view name = take(line, " ");
    take(line, " ");
    if (const std::optional<int> value = evaluate(take(line, ";"))) values_[name] = *value;
  }

  void choose(std::string_view& text, std::string_view condition, bool is_live) {
    for (bool is_open = is_live;;) {
      const bool is_taken = is_open && evaluate(condition).value_or(0) != 0;
      is_open = is_open && !is_taken;
      condition = expand(text, is_taken);
      const std::string_view word = take(condition, " ");
      if (word == "#else") condition = "1";
      if (word != "#else" && word != "#elif") return;
    }
  }

  void repeat(std::string_view& text, std::string_view line, bool unrolls, bool is_live) {
    const std::string_view body = text;
    expand(text, false);
    if (!is_live) return;
    const std::string_view counter = take(line, " ");
    const std::optional<int> count = evaluate(line);
    if (!count) fail(ErrorKind::device, "a WGSL piece counts to {}, which is no constant", line);
    for (int n = 0; n < (unrolls ? *count : 1); ++n) {
      source_ += unrolls
                     ? fmt::format("{{ const {} = {}u;\n", counter, n)
                     : fmt::format("for (var {0} = 0u; {0} < {1}u; {0}++) {{\n", counter, *count);
      std::string_view rest = body;
      expand(rest, true);
      source_ += "}\n";
    }
  }

  /// Consumes `text` up to the line that ends the present block, and returns that line.
  std::string_view expand(std::string_view& text, bool is_live) {
    while (!text.empty()) {
      const std::string_view line = take(text, "\n");
      std::string_view rest = line;
      const std::string_view word = take(rest, " ");
      if (word == "#end" || word == "#else" || word == "#elif") return line;
      if (word == "#if") {
        choose(text, rest, is_live);
      } else if (word == "#for" || word == "#loop") {
        repeat(text, rest, word == "#for" || operand("UNROLLS").value_or(0) != 0, is_live);
      } else if (is_live) {
        word == "#include" ? include(rest) : copy(line);
      }
    }
    return {};
  }

  std::map<std::string_view, int> values_;
  std::set<std::string_view> included_;
  std::string directives_;
  std::string source_;
};

}  // namespace

std::string Kernel::label() const {
  std::string text(name);
  for (const Constant& constant : constants) {
    fmt::format_to(std::back_inserter(text), " {}={}", constant.name, constant.value);
  }
  return text;
}

std::string source_of(const Kernel& kernel) { return Expander(kernel).source(); }

}  // namespace foveal::webgpu
