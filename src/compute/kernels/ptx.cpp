// Reads the declarations of PTX.

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <set>

#include "compute/kernels/contents.hpp"

namespace headrace::compute {
namespace {

/// Words, strings and single marks, without the comments. Past the end they are empty.
class Tokens {
 public:
  explicit Tokens(std::string_view text) noexcept : text_{text} {}

  std::string_view next() noexcept {
    skip_space();
    if (text_.starts_with('"')) return take(std::min(text_.find('"', 1), text_.size() - 1) + 1);
    const auto in_word = [](unsigned char letter) {
      return std::isalnum(letter) != 0 ||
             std::string_view{"_$%."}.find(static_cast<char>(letter)) < 4;
    };
    const auto length = std::ranges::find_if_not(text_, in_word) - text_.begin();
    return take(std::max<std::size_t>(static_cast<std::size_t>(length), 1));
  }

  std::string_view required() {
    const std::string_view token = next();
    if (token.empty()) throw bad_code("the PTX is cut short");
    return token;
  }

  [[nodiscard]] std::string_view peek() const noexcept { return Tokens{*this}.next(); }

 private:
  std::string_view take(std::size_t length) noexcept {
    const std::string_view taken = text_.substr(0, length);
    text_.remove_prefix(taken.size());
    return taken;
  }

  void skip_space() noexcept {
    while (true) {
      take(text_.find_first_not_of(" \t\r\n"));
      const bool is_line = text_.starts_with("//");
      if (!is_line && !text_.starts_with("/*")) return;
      take(text_.find(is_line ? "\n" : "*/", 2));
      take(is_line ? 1 : 2);
    }
  }

  std::string_view text_;
};

/// The digits that `text` starts with, or 0.
std::uint16_t leading_number(std::string_view text) noexcept {
  std::uint16_t number = 0;
  std::from_chars(text.begin(), text.end(), number);
  return number;
}

std::string_view after(std::string_view text, char mark) noexcept {
  return text.substr(text.find(mark) + 1);
}

/// From just past `.param`, as in `.align 8 .b8 name[16]`.
RawParameter read_parameter(Tokens& tokens) {
  RawParameter parameter;
  while (tokens.peek() != "," && tokens.peek() != ")") {
    const std::string_view token = tokens.required();
    if (token == "[") {
      parameter = {.size = parameter.size * leading_number(tokens.required())};
    } else if (token.size() > 2 && token[0] == '.' && leading_number(token.substr(2)) != 0) {
      using enum RawParameter::Holds;
      const char kind = token[1];
      parameter = {.size = leading_number(token.substr(2)) / 8U,
                   .holds = kind == 'f'   ? real
                            : kind == 'b' ? unknown
                                          : integer};
    }
  }
  return parameter;
}

/// Whether the user declared the variable. Compilers add others, for constant strings and tables.
bool is_programs_own(std::string_view symbol) {
  return !symbol.starts_with('$') && !symbol.starts_with("__");
}

class PtxReader {
 public:
  explicit PtxReader(std::string_view text) noexcept : tokens_{text} {}

  Contents read() && {
    for (auto token = tokens_.next(); !token.empty(); token = tokens_.next()) {
      if (token == ".version") {
        const std::string_view version = tokens_.required();
        contents_.ptx_version =
            (10 * leading_number(version)) + leading_number(after(version, '.'));
      } else if (token == ".target") {
        contents_.ptx_chips.push_back(leading_number(after(tokens_.required(), '_')));
      } else if (token == ".entry") {
        read_entry();
      } else if (token == ".const" || token == ".global") {
        read_variable();
      } else if (token == ".section") {
        skip_past("}");
      } else if (token == "{") {
        read_block(used_elsewhere_);
      }
    }
    if (contents_.ptx_chips.empty()) throw bad_code("the PTX names no .target");
    // A kernel may reach a variable through any function or table, so those uses count for all.
    for (KernelEntry& entry : contents_.entries) {
      if (entry.variable_used.empty()) entry.variable_used = used_elsewhere_;
    }
    return std::move(contents_);
  }

 private:
  void skip_past(std::string_view mark) {
    while (tokens_.required() != mark) {
    }
  }

  void read_entry() {
    KernelEntry entry{.symbol = std::string{tokens_.required()}};
    for (auto token = tokens_.required(); token != "{"; token = tokens_.required()) {
      if (token == ".param") entry.parameters.push_back(read_parameter(tokens_));
      if (token == ";") return;  // It is only declared here.
      if (token == ".pragma") skip_past(";");
    }
    read_block(entry.variable_used);
    contents_.entries.push_back(std::move(entry));
  }

  /// Its name is the last word before its size, its value or its end.
  void read_variable() {
    std::string_view name;
    while (tokens_.peek().find_first_of("[=;") != 0) name = tokens_.required();
    if (is_programs_own(name) && variables_.insert(name).second) {
      contents_.variables.emplace_back(name);
    }
  }

  void read_block(std::string& variable_used) {
    for (std::size_t depth = 1; depth > 0;) {
      const std::string_view token = tokens_.required();
      if (token == "{") ++depth;
      if (token == "}") --depth;
      if (variables_.contains(token)) variable_used = token;
    }
  }

  Tokens tokens_;
  Contents contents_;
  std::set<std::string_view> variables_;
  std::string used_elsewhere_;
};

}  // namespace

bool is_ptx(std::string_view text) noexcept { return Tokens{text}.next() == ".version"; }

Contents read_ptx(std::string_view text) { return PtxReader{text}.read(); }

}  // namespace headrace::compute
