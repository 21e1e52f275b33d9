#include "base/clock.hpp"

#include <fmt/core.h>

namespace headrace::base {

std::string format_time(double seconds) {
  const auto with_unit = [](double value, const char* unit) {
    return fmt::format("{:.{}f} {}", value, value < 9.995 ? 2 : value < 99.95 ? 1 : 0, unit);
  };
  if (seconds < 999.5e-6) return with_unit(seconds * 1e6, "us");
  return seconds < 999.5e-3 ? with_unit(seconds * 1e3, "ms") : with_unit(seconds, "s");
}

}  // namespace headrace::base
