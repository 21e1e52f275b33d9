#include <algorithm>
#include <sstream>
#include <stdexcept>
#include <utility>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "doctor/facts/facts.hpp"
#include "platform/gds_support.hpp"

namespace headrace::cli::doctor {
namespace {

constexpr int deepest = 16;

void flatten(CuFileSettings& settings) {
  const std::string& text = *settings.text;
  std::istringstream stream{text};
  std::size_t line = 1;
  auto counted = text.begin();
  const auto line_now = [&] {
    const auto here = text.begin() + stream.rdbuf()->pubseekoff(0, std::ios::cur, std::ios::in);
    line += static_cast<std::size_t>(std::count(std::exchange(counted, here), here, '\n'));
    return line;
  };
  Names key;
  const auto take = [&](int depth, Json::parse_event_t event, Json& parsed) {
    if (depth > deepest) throw std::length_error{"it is nested too deeply"};
    if (event == Json::parse_event_t::key) {
      key.resize(static_cast<std::size_t>(depth - 1));
      key.push_back(parsed.get<std::string>());
      settings.values[join(key, ".")] = {.line = line_now()};
    } else if (event == Json::parse_event_t::value) {
      settings.values[join(key, ".")].items.push_back(parsed.is_string() ? parsed.get<std::string>()
                                                                         : parsed.dump());
    }
    return true;
  };
  try {
    if (!Json::parse(stream, take).is_object()) settings.problem = "line 1: it is not an object";
  } catch (const Json::exception& error) {
    // The parser's own message quotes the file, which may hold a secret.
    const bool lacks_comma = contains(error.what(), "unexpected string literal; expected '}'") ||
                             contains(error.what(), "unexpected string literal; expected ']'");
    settings.problem = fmt::format(
        "line {}: {}", line_now(),
        lacks_comma ? "a comma is missing here, or after the entry above" : "this is not JSON");
  } catch (const std::length_error& error) {
    settings.problem = fmt::format("line {}: {}", line_now(), error.what());
  }
}

}  // namespace

Names CuFileSettings::items(std::string_view key) const {
  const auto found = values.find(key);
  return found == values.end() ? Names{} : found->second.items;
}

std::string CuFileSettings::cite(std::string_view key) const {
  const auto found = values.find(key);
  if (found == values.end()) return fmt::format("{} does not set {}", path, key);
  return fmt::format("{} line {}: {} is {}", path, found->second.line, key,
                     found->second.items.empty() ? "empty" : join(found->second.items, ", "));
}

CuFileSettings parse_settings(std::string path, const std::optional<std::string>& text) {
  CuFileSettings settings{.path = std::move(path)};
  if (!text) return settings;
  if (text->size() > CuFileSettings::largest) {
    settings.text = "";
    settings.problem = "is larger than 1 MiB";
    return settings;
  }
  settings.text = platform::plain_json(*text);
  flatten(settings);
  if (!settings.problem.empty()) settings.values.clear();
  return settings;
}

}  // namespace headrace::cli::doctor
