#include "doctor/facts/observations.hpp"

#include "doctor/words.hpp"

namespace headrace::diagnose {

void Observations::add_lines(std::string_view text) {
  for (std::string_view line : base::split(text.substr(0, text.rfind('\n') + 1), '\n')) {
    if (line.ends_with('\r')) line.remove_suffix(1);
    const std::size_t equals = line.find('=');
    if (equals == std::string_view::npos) continue;
    values[std::string{line.substr(0, equals)}] = unescape(line.substr(equals + 1));
  }
}

std::string Observations::line(std::string_view key, std::string_view value) {
  return std::string{key} + "=" + escape(value, {"\r\n\0", 3}) + "\n";
}

std::string Observations::text(std::string_view key) const {
  const auto found = values.find(key);
  return found == values.end() ? "" : found->second;
}

std::optional<bool> Observations::flag(std::string_view key) const {
  const auto value = number<int>(key);
  return value ? std::optional{*value != 0} : std::nullopt;
}

}  // namespace headrace::diagnose
