#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

#include <headrace/engine.hpp>

#include "verify/result.hpp"

namespace headrace::cli::verify {

struct RouteChecks {
  std::filesystem::path folder;
  Device device;          ///< For all routes but `host`. With the host, those are skipped.
  std::uint64_t longest;  ///< The bytes of the longest transfer.
  std::uint64_t seed;
  Announce announce;
};

/// Moves edge cases by each route, in each direction and state of the page cache, and compares
/// every byte with plain system calls. An engine whose options force a route or a cache mode gets
/// only those checks. Leaves no file behind. Throws if the folder takes no scratch file. It
/// installs signal handlers.
[[nodiscard]] std::vector<Result> check_routes(const RouteChecks& checks, const Engine& engine);

}  // namespace headrace::cli::verify
