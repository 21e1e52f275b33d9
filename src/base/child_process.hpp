#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/descriptor.hpp"

namespace headrace::base {

/// Where a child finds its input and writes its output. Its standard streams lead nowhere, so that
/// what libraries print there reaches neither the output nor the user.
inline constexpr int child_input = 3;
inline constexpr int child_output = 4;

/// Runs the executable `image` from memory, and gives its output. A child that has not closed
/// its output within `time_limit` gives nothing. It is killed in either case, and waited for no
/// longer than a second. Throws if it cannot be started.
[[nodiscard]] std::optional<std::string> run_child(std::span<const std::byte> image,
                                                   std::vector<std::string> arguments,
                                                   const Descriptor& input,
                                                   std::chrono::milliseconds time_limit);

}  // namespace headrace::base
