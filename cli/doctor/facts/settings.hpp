#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "doctor/words.hpp"

namespace headrace::diagnose {

/// A cufile.json, by dotted key: "properties.allow_compat_mode".
struct Settings {
  static constexpr std::size_t largest = std::size_t{1} << 20;

  struct Value {
    std::size_t line = 0;
    Names items{};  ///< One, or an array's. None for an object.
  };

  std::string path{};
  std::optional<std::string> text{};  ///< Without comments. Nothing if there is no file.
  std::string problem{};              ///< Why it cannot be parsed, and on which line.
  std::map<std::string, Value, std::less<>> values{};

  [[nodiscard]] Names items(std::string_view key) const;
  [[nodiscard]] bool is_on(std::string_view key) const { return has(items(key), "true"); }

  /// "/etc/cufile.json line 12: key is true", or that it is not set.
  [[nodiscard]] std::string cite(std::string_view key) const;
};

[[nodiscard]] Settings parse_settings(std::string path, const std::optional<std::string>& text);

}  // namespace headrace::diagnose
