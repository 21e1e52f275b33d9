#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "platform/system_files.hpp"

namespace headrace::monitor {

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

}  // namespace headrace::monitor
