#include "base/size.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <optional>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/text.hpp"

namespace headrace::base {
namespace {

__extension__ using Wide = unsigned __int128;

std::optional<std::uint64_t> unit_size(std::string_view text) {
  const std::string unit = lower_case(text);
  if (unit.empty() || unit == "b") return 1;
  const std::size_t power = std::string_view{"kmgtp"}.find(unit.front());
  const std::string suffix = unit.substr(1);
  const bool is_binary = suffix.empty() || suffix == "i" || suffix == "ib";
  if (power == std::string_view::npos || (!is_binary && suffix != "b")) return std::nullopt;
  std::uint64_t size = 1;
  for (std::size_t i = 0; i <= power; ++i) size *= is_binary ? 1024 : 1000;
  return size;
}

Error unreadable(std::string_view text, std::string_view cause) {
  return Error{{.code = ErrorCode::invalid_argument,
                .operation = fmt::format("read the size {}", quote(text)),
                .cause = std::string{cause},
                .hint = "Write it like 4096, 4k, 16MiB or 1.5GB"}};
}

}  // namespace

std::uint64_t parse_size(std::string_view text) {
  const std::string_view whole = trim(text);
  const std::size_t number_end = std::min(whole.find_first_not_of("0123456789."), whole.size());
  std::string digits{whole.substr(0, number_end)};
  std::size_t decimals = 0;
  if (const std::size_t point = digits.find('.'); point != std::string::npos) {
    digits.erase(point, 1);
    decimals = digits.size() - point;
  }
  if (digits.empty() || digits.find('.') != std::string::npos) {
    throw unreadable(text, "it does not start with a number");
  }
  const auto unit = unit_size(trim(whole.substr(number_end)));
  if (!unit) throw unreadable(text, "its unit is unknown");
  const auto number = parse_integer<std::uint64_t>(digits);
  if (!number) throw unreadable(text, "it has too many digits");

  Wide bytes = Wide{*number} * *unit;
  for (std::size_t i = 0; i < decimals; ++i) {
    if (*unit == 1 && bytes % 10 != 0) throw unreadable(text, "it is not a whole number of bytes");
    bytes /= 10;
  }
  if (bytes > std::numeric_limits<std::int64_t>::max()) throw unreadable(text, "it is too large");
  return static_cast<std::uint64_t>(bytes);
}

std::string format_size(std::uint64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  constexpr std::array units{"kB", "MB", "GB", "TB", "PB", "EB"};
  double value = static_cast<double>(bytes) / 1000;
  std::size_t unit = 0;
  for (; value >= 999.5; ++unit) value /= 1000;
  const int decimals = value < 9.995 ? 2 : value < 99.95 ? 1 : 0;
  return fmt::format("{:.{}f} {}", value, decimals, units.at(unit));
}

}  // namespace headrace::base
