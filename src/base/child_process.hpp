#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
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
/// longer than a second.
[[nodiscard]] ChildResult supervise_child(const std::function<pid_t(const Descriptor&)>& start,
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
