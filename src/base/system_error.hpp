#pragma once

#include <cerrno>
#include <cstdint>
#include <optional>
#include <source_location>
#include <string_view>

#include <headrace/error.hpp>

namespace headrace::base {

/// The error for an errno, with its code and what to try.
[[nodiscard]] Error system_error(int number, std::string_view operation, std::string_view path = {},
                                 std::optional<std::uint64_t> offset = {},
                                 std::source_location where = std::source_location::current());

/// Repeats a system call that a signal interrupted.
template <typename Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result == -1 && errno == EINTR) result = call();
  return result;
}

}  // namespace headrace::base
