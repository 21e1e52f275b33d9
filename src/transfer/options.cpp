#include <array>
#include <cstdio>
#include <cstdlib>
#include <string>

#include <fmt/core.h>

#include <headrace/error.hpp>
#include <headrace/options.hpp>

#include "base/text.hpp"
#include "transfer/routes/route_names.hpp"

namespace headrace {
namespace {

using transfer::route_names;

// In the order of the enumerators.
constexpr std::array cache_names{"auto", "keep", "bypass"};

Error unreadable(std::string_view what, std::string_view text, std::string hint) {
  return Error{{.code = ErrorCode::invalid_argument,
                .operation = fmt::format("use {} as {}", base::quote(text), what),
                .cause = "it is not understood",
                .hint = std::move(hint)}};
}

template <typename Enum, std::size_t Count>
Enum parse(std::string_view what, std::string_view text,
           const std::array<const char*, Count>& names) {
  const std::string wanted = base::lower_case(base::trim(text));
  std::string hint = "Use one of";
  for (std::size_t i = 0; i < Count; ++i) {
    if (wanted == names[i]) return static_cast<Enum>(i);
    hint += fmt::format("{} {}", i == 0 ? "" : ",", names[i]);
  }
  throw unreadable(what, text, hint);
}

/// Null if it is not set or is empty.
const char* variable(const char* name) {
  const char* const value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : nullptr;
}

void log_to_standard_error(std::string_view line) {
  std::fputs(fmt::format("headrace: {}\n", line).c_str(), stderr);
}

}  // namespace

std::string_view to_string(Route route) noexcept {
  return route_names[static_cast<std::size_t>(route)];
}
std::string_view to_string(Cache cache) noexcept {
  return cache_names[static_cast<std::size_t>(cache)];
}

Route parse_route(std::string_view name) { return parse<Route>("a route", name, route_names); }
Cache parse_cache(std::string_view name) { return parse<Cache>("a cache mode", name, cache_names); }

EngineOptions EngineOptions::from_environment() {
  EngineOptions options;
  if (const char* text = variable("HEADRACE_ROUTE")) {
    options.route = parse<Route>("HEADRACE_ROUTE", text, route_names);
  }
  if (const char* text = variable("HEADRACE_CACHE")) {
    options.cache = parse<Cache>("HEADRACE_CACHE", text, cache_names);
  }
  if (const char* text = variable("HEADRACE_THREADS")) {
    const auto threads = base::parse_integer<unsigned>(text);
    if (!threads || *threads > max_threads) {
      throw unreadable("HEADRACE_THREADS", text, fmt::format("Use a number up to {}", max_threads));
    }
    options.threads = *threads;
  }
  if (const char* text = variable("HEADRACE_LOG")) {
    if (parse<bool>("HEADRACE_LOG", text, std::array{"0", "1"}))
      options.log = log_to_standard_error;
  }
  return options;
}

}  // namespace headrace
