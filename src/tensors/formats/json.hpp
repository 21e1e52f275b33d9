#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace headrace::tensors {

/// A value as it begins. The members of an object or array follow it.
struct JsonValue {
  enum class Kind { object, array, string, natural, null, other };

  Kind kind = Kind::other;
  std::string_view text{};
  std::uint64_t natural = 0;
};

/// The key of a value and of all that hold it, from the outside in. An array's members have "".
using JsonKeys = std::span<const std::string>;

/// Visits each value without building a tree. Gives what is wrong with the text, if anything.
[[nodiscard]] std::optional<std::string> read_json(
    std::string_view text, const std::function<void(JsonKeys, const JsonValue&)>& visit,
    std::size_t max_depth = 128);

/// `text`, which is UTF-8, as a JSON string.
[[nodiscard]] std::string json_string(std::string_view text);

}  // namespace headrace::tensors
