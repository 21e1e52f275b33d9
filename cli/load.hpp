#pragma once

#include <cstdint>
#include <limits>
#include <string>

#include "engine_arguments.hpp"

namespace headrace::cli {

struct LoadArguments {
  std::string path;
  std::uint64_t offset = 0;
  std::uint64_t size = std::numeric_limits<std::uint64_t>::max();
  bool checksum = false;
};

/// `headrace load`.
void load(const LoadArguments& arguments, const EngineArguments& shared);

}  // namespace headrace::cli
