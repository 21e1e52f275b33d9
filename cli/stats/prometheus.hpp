#pragma once

#include <optional>
#include <span>
#include <string>

#include "stats/nvidia_fs.hpp"
#include "stats/processes.hpp"

namespace headrace::monitor {

/// The counters in Prometheus's text format, version 0.0.4.
[[nodiscard]] std::string prometheus_text(std::span<const Process> processes,
                                          const std::optional<NvidiaFs>& nvidia_fs);

}  // namespace headrace::monitor
