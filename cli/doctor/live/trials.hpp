#pragma once

#include <span>
#include <string>

#include "doctor/live/isolation.hpp"

namespace headrace::diagnose {

/// Where the transfers of one path are tried.
struct Sample {
  std::string key{};      ///< "path.0".
  std::string scratch{};  ///< A folder that may be filled, or else
  std::string file{};     ///< a file that may only be read.
};

/// Starts CUDA, describes the GPUs, and has the engine move a little data between each sample and
/// each GPU, or the host if there is none. The engine's own gate decides about GDS, so the result
/// is what a program would get. For a child process: it may hang or crash, and cleans nothing up.
void run_trials(std::span<const Sample> samples, const Tell& tell);

}  // namespace headrace::diagnose
