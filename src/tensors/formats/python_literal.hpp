#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace headrace::tensors {

/// As much of Python as a `.npy` header uses.
struct Literal {
  enum class Kind { string, natural, boolean, tuple, list, dict };

  Kind kind = Kind::natural;
  std::string_view source{};  ///< Of a string or a boolean. A string has its quotes.
  std::uint64_t natural = 0;
  std::vector<Literal> items{};  ///< A dict's keys and values take turns.

  /// Of a string: what lies between the quotes, with any escapes as they are. Else empty.
  [[nodiscard]] std::string_view text() const noexcept {
    return kind == Kind::string ? source.substr(1, source.size() - 2) : "";
  }
};

inline constexpr int max_literal_depth = 64;

/// Nothing if the text is not one literal, or nests too deep. The result points into it.
[[nodiscard]] std::optional<Literal> parse_literal(std::string_view text);

/// As Python 3 writes it.
[[nodiscard]] std::string to_python(const Literal& literal);

}  // namespace headrace::tensors
