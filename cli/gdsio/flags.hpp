#pragma once

#include <span>
#include <string>

#include "gdsio/settings.hpp"

namespace headrace::bench::gdsio {

/// Reads gdsio's flags as getopt does, so "-w4" and "-VJ" work. The first -d, -n and -w belong to
/// the first -f or -D, and so on. Throws `invalid_argument`, naming the flag.
[[nodiscard]] Settings parse_flags(std::span<const std::string> words);

}  // namespace headrace::bench::gdsio
