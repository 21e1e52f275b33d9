#pragma once

#include <string>
#include <vector>

#include "engine_arguments.hpp"
#include "verify/result.hpp"

namespace headrace::cli {

/// What `verify` or `selftest` has found.
struct Checks {
  std::string subject;  ///< For people: "the routes of 'data'".
  const char* kind;     ///< For programs: "directory", "model", "models" or "installation".
  Target target;
  std::vector<verify::Result> results;
  bool lists_only_failures = false;  ///< For people.
};

/// Gives the exit status.
[[nodiscard]] int print_checks(const Checks& checks, bool as_json);

}  // namespace headrace::cli
