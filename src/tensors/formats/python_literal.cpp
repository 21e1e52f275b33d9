#include "tensors/formats/python_literal.hpp"

#include <algorithm>
#include <charconv>
#include <utility>

namespace headrace::tensors {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view text) : rest_{text} {}

  std::optional<Literal> whole() {
    auto literal = value(0);
    skip_space();
    return rest_.empty() ? literal : std::nullopt;
  }

 private:
  void skip_space() { take(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size())); }

  std::string_view take(std::size_t size) {
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }

  bool accept(std::string_view token) {
    skip_space();
    return rest_.starts_with(token) && !take(token.size()).empty();
  }

  std::optional<Literal> value(int depth) {
    if (depth > max_literal_depth) return std::nullopt;
    if (accept("(")) return items(Literal::Kind::tuple, ")", depth);
    if (accept("[")) return items(Literal::Kind::list, "]", depth);
    if (accept("{")) return items(Literal::Kind::dict, "}", depth);
    for (const std::string_view word : {"True", "False"}) {
      if (accept(word)) return Literal{.kind = Literal::Kind::boolean, .source = word};
    }
    if (rest_.starts_with("u'")) take(1);  // Python 2's.
    return rest_.starts_with('\'') || rest_.starts_with('"') ? string() : natural();
  }

  std::optional<Literal> items(Literal::Kind kind, std::string_view close, int depth) {
    Literal literal{.kind = kind};
    bool has_comma = true;
    while (!accept(close)) {
      auto item = has_comma ? value(depth + 1) : std::nullopt;
      if (item && kind == Literal::Kind::dict) {
        literal.items.push_back(std::move(*item));
        item = accept(":") ? value(depth + 1) : std::nullopt;
      }
      if (!item) return std::nullopt;
      literal.items.push_back(std::move(*item));
      has_comma = accept(",");
    }
    const bool is_only_brackets =
        kind == Literal::Kind::tuple && literal.items.size() == 1 && !has_comma;
    return is_only_brackets ? std::move(literal.items.front()) : std::move(literal);
  }

  std::optional<Literal> string() {
    for (std::size_t at = 1; at < rest_.size() && rest_[at] != '\n'; ++at) {
      if (rest_[at] == rest_.front())
        return Literal{.kind = Literal::Kind::string, .source = take(at + 1)};
      if (rest_[at] == '\\') ++at;
    }
    return std::nullopt;
  }

  std::optional<Literal> natural() {
    Literal literal;
    const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), literal.natural);
    // Python allows no leading zero, and "1,002" would otherwise pass for two numbers.
    const bool has_leading_zero = rest_.starts_with('0') && end - rest_.begin() > 1;
    if (error != std::errc{} || has_leading_zero) return std::nullopt;
    rest_ = {end, rest_.end()};
    if (rest_.starts_with('L')) take(1);  // Python 2's.
    return literal;
  }

  std::string_view rest_;
};

}  // namespace

std::optional<Literal> parse_literal(std::string_view text) { return Parser{text}.whole(); }

std::string to_python(const Literal& literal) {
  if (literal.kind == Literal::Kind::natural) return std::to_string(literal.natural);
  if (!literal.source.empty()) return std::string{literal.source};
  std::string text;
  for (std::size_t i = 0; i < literal.items.size(); ++i) {
    if (i > 0) text += literal.kind == Literal::Kind::dict && i % 2 == 1 ? ": " : ", ";
    text += to_python(literal.items[i]);
  }
  if (literal.kind == Literal::Kind::tuple)
    return '(' + text + (literal.items.size() == 1 ? ",)" : ")");
  return literal.kind == Literal::Kind::list ? '[' + text + ']' : '{' + text + '}';
}

}  // namespace headrace::tensors
