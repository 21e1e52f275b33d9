#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/descriptor.hpp"

namespace headrace::base {

struct ChildResult {
  std::string output{};
  bool is_in_time = false;  ///< Whether the child closed its output within the time limit.
  int status = 0;           ///< As `waitpid` gives it.
};

/// Calls `start`, which starts a child that writes to the given pipe, and collects that output
/// until the pipe is closed or `time_limit` has passed. The child is then killed, and waited for no
/// longer than a second. A child that writes over `most_bytes` counts as out of time.
[[nodiscard]] ChildResult supervise_child(
    const std::function<pid_t(const Descriptor&)>& start, std::chrono::milliseconds time_limit,
    std::size_t most_bytes = std::numeric_limits<std::size_t>::max());

/// Runs the program at the path `arguments[0]` with these variables under `supervise_child`, and
/// collects up to 1 MiB of its standard output. Its other standard streams are /dev/null.
[[nodiscard]] ChildResult run_program(std::vector<std::string> arguments,
                                      std::vector<std::string> variables,
                                      std::chrono::milliseconds time_limit);

/// The descriptors that `run_child` gives a child. Its standard streams are /dev/null, so that what
/// libraries print there reaches neither the output nor the user.
inline constexpr int child_input = 3;
inline constexpr int child_output = 4;

/// Runs the executable `image` from memory under `supervise_child`. Returns its output, or nothing
/// if it ran out of time. Throws if it cannot be started.
[[nodiscard]] std::optional<std::string> run_child(std::span<const std::byte> image,
                                                   std::vector<std::string> arguments,
                                                   const Descriptor& input,
                                                   std::chrono::milliseconds time_limit);

}  // namespace headrace::base
