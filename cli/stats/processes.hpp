#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

#include <headrace/counters.hpp>

// Reads the counters that other processes publish. Those may be of any version, broken or hostile,
// so nothing that they hold can hang or crash the reader.
namespace headrace::monitor {

/// What all the engines of a process have done on one route, device and direction.
struct Row : Counters {
  std::uint64_t nanoseconds = 0;  ///< The sum of the latencies.
  std::string pci_address{};      ///< Empty for the host, or if it is unknown.

  [[nodiscard]] bool has_key_of(const Row& other) const noexcept {
    return device == other.device && route == other.route && direction == other.direction;
  }
};

struct Process {
  pid_t id = 0;
  std::string name{};       ///< Any bytes.
  std::vector<Row> rows{};  ///< By device, route and direction.
};

struct Census {
  std::vector<Process> processes{};  ///< By id.
  std::vector<std::string> notes{};  ///< What could not be seen.
};

/// Throws `not_found` if there is no such process or it publishes nothing, `permission_denied` if
/// it is another user's, and `bad_format` if its counters are not understood.
[[nodiscard]] Process read_process(pid_t id);

/// All processes that publish counters and may be read.
[[nodiscard]] Census take_census();

}  // namespace headrace::monitor
