#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "command.hpp"

namespace headrace::cli::verify {

enum class Status { passed, failed, skipped };

/// The first byte that is not what it should be. A byte outside the ranges to be moved has an
/// offset only on the side that was written.
struct WrongByte {
  std::optional<std::uint64_t> file_offset{};
  std::optional<std::uint64_t> memory_offset{};
  std::uint8_t expected = 0;
  std::uint8_t found = 0;
  std::uint64_t count = 0;  ///< Of all the wrong bytes.
};

/// How one check ended.
struct Result {
  std::string name{};
  Status status = Status::passed;
  std::string detail{};  ///< What was proved, what went wrong, or why it was skipped.
  std::map<std::string, std::uint64_t, std::less<>> routes{};  ///< Bytes by route name.
  std::optional<WrongByte> wrong_byte{};
  std::vector<std::string> notes{};
};

/// What `verify` or `selftest` has found.
struct CheckReport {
  std::string subject;  ///< For people: "the routes of 'data'".
  const char* kind;     ///< For programs: "directory", "model", "models" or "installation".
  Target target;
  std::vector<Result> results;
  bool lists_only_failures = false;  ///< For people.

  [[nodiscard]] std::size_t count(Status status) const {
    return static_cast<std::size_t>(std::ranges::count(results, status, &Result::status));
  }
};

/// Returns the exit status.
[[nodiscard]] int print_checks(const CheckReport& checks, bool as_json);

}  // namespace headrace::cli::verify
