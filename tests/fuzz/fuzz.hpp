#pragma once

#include <cstdlib>
#include <string_view>

namespace headrace {

/// Each target defines this. It may throw an `Error` to refuse the input. Any other exception is a
/// finding.
void fuzz(std::string_view input);

inline void require(bool holds) {
  if (!holds) std::abort();
}

}  // namespace headrace
