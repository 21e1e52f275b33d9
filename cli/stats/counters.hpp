#pragma once

#include <sys/types.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <headrace/counters.hpp>

#include "platform/system_files.hpp"

// Reads the counters that other processes publish. Those may be of any version, broken or hostile,
// so nothing that they hold can hang or crash the reader.
namespace headrace::cli::stats {

/// What all the engines of a process have done on one route, device and direction.
struct CounterRow : Counters {
  std::uint64_t nanoseconds = 0;  ///< The sum of the latencies.
  std::string pci_address{};      ///< Empty for the host, or if it is unknown.

  [[nodiscard]] bool has_key_of(const CounterRow& other) const noexcept {
    return device == other.device && route == other.route && direction == other.direction;
  }
};

struct Process {
  pid_t id = 0;
  std::string name{};              ///< Any bytes.
  std::vector<CounterRow> rows{};  ///< By device, route and direction.
};

struct ProcessList {
  std::vector<Process> processes{};  ///< By id.
  std::vector<std::string> notes{};  ///< What could not be seen.
};

/// Throws `not_found` if there is no such process or it publishes nothing, `permission_denied` if
/// it is another user's, and `bad_format` if its counters are not understood.
[[nodiscard]] Process read_process(pid_t id);

/// All processes that publish counters and may be read.
[[nodiscard]] ProcessList read_all_processes();

/// What a row of process `id` has gained since the `earlier` list. That is all of it if the row
/// is new, or has shrunk because its id now belongs to another process.
[[nodiscard]] CounterRow gain_since(const ProcessList& earlier, pid_t id, CounterRow row);

/// The largest value that a histogram's bucket holds. The last bucket holds larger ones too.
[[nodiscard]] constexpr std::uint64_t bucket_limit(std::size_t bucket) noexcept {
  return (std::uint64_t{2} << bucket) - 1;
}

/// The limit of the bucket in which `share` of the values is reached. Empty if there are none.
[[nodiscard]] std::optional<std::uint64_t> quantile_limit(const Histogram& histogram, double share);

/// The counters of the nvidia-fs kernel module, which cover all processes. They keep the module's
/// own names, in lower case and with underscores, so those of a later version are there too.
struct NvidiaFs {
  using Numbers = std::map<std::string, std::uint64_t, std::less<>>;

  Numbers counters{};                     ///< Such as "reads_readmib" and "active_process".
  std::map<std::string, Numbers> gpus{};  ///< By PCI address. Such as "registered_mib".
  std::vector<std::string> notes{};       ///< Why some or all are missing.
};

/// Empty if the module is not loaded. What is not understood is left out.
[[nodiscard]] std::optional<NvidiaFs> read_nvidia_fs(const platform::SystemFiles& system);

/// The counters in Prometheus's text format, version 0.0.4.
[[nodiscard]] std::string prometheus_text(std::span<const Process> processes,
                                          const std::optional<NvidiaFs>& nvidia_fs);

}  // namespace headrace::cli::stats
