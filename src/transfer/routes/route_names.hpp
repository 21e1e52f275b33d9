#pragma once

#include <array>
#include <cstddef>

#include <headrace/options.hpp>

// The one list of the routes. A route that it lacks does not compile, whatever the warning flags.
namespace headrace::transfer {

#pragma GCC diagnostic push
#pragma GCC diagnostic error "-Wswitch"
/// Null for a number that is no route's.
[[nodiscard]] constexpr const char* name_of(Route route) noexcept {
  switch (route) {
    case Route::automatic: return "auto";
    case Route::host: return "host";
    case Route::staged: return "staged";
    case Route::packed: return "packed";
    case Route::pinned: return "pinned";
    case Route::gds: return "gds";
    case Route::cufile_compat: return "cufile-compat";
  }
  return nullptr;
}
#pragma GCC diagnostic pop

/// With `automatic`.
inline constexpr std::size_t route_count = [] {
  std::size_t count = 0;
  while (name_of(static_cast<Route>(count)) != nullptr) ++count;
  return count;
}();

/// In the order of the enumerators.
inline constexpr auto route_names = [] {
  std::array<const char*, route_count> names{};
  for (std::size_t i = 0; i < route_count; ++i) names[i] = name_of(static_cast<Route>(i));
  return names;
}();

}  // namespace headrace::transfer
