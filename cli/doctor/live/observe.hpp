#pragma once

#include <chrono>

#include "doctor/facts/observations.hpp"
#include "doctor/words.hpp"

namespace headrace::diagnose {

/// Asks this machine what its files do not show. A folder among `paths` gets a hidden scratch
/// folder for that time, which goes on Ctrl-C too. Throws for a path that is neither a file nor a
/// folder. It forks: see `run_isolated`.
[[nodiscard]] Observations observe(const Names& paths, std::chrono::seconds time_limit);

}  // namespace headrace::diagnose
