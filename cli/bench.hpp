#pragma once

#include <cstdint>
#include <string>

#include "base/size.hpp"
#include "engine_arguments.hpp"

namespace headrace::cli {

struct BenchArguments {
  std::string path = ".";
  std::uint64_t size = 2 * base::gib;
};

/// `headrace bench`.
void run_bench(const BenchArguments& arguments, const EngineArguments& shared);

}  // namespace headrace::cli
