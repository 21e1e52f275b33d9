#pragma once

#include <chrono>
#include <functional>
#include <span>
#include <string>

#include "doctor/facts/sources.hpp"
#include "doctor/text.hpp"

namespace headrace::cli::doctor {

/// Asks this machine what its files do not show. A folder among `paths` gets a hidden scratch
/// folder for that time, which goes on Ctrl-C too. Throws for a path that is neither a file nor a
/// folder. It forks, so the caller must have one thread and must not have started CUDA.
[[nodiscard]] Observations observe(const Names& paths, std::chrono::seconds time_limit);

/// Sends one observation to the parent process at once. Threads may share it.
using Recorder = std::function<void(std::string_view key, std::string_view value)>;

/// Where the transfers of one path are tried.
struct TestPath {
  std::string key{};      ///< "path.0".
  std::string scratch{};  ///< A folder that may be filled, or else
  std::string file{};     ///< a file that may only be read.
};

/// Starts CUDA, describes the GPUs, and has the engine move a little data between each path and
/// each GPU, or the host if there is none. The engine itself decides about GDS, so the result
/// is what a program would get. For a child process: it may hang or crash, and cleans nothing up.
void run_test_transfers(std::span<const TestPath> test_paths, const Recorder& record);

}  // namespace headrace::cli::doctor
