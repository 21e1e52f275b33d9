#pragma once

#include <optional>
#include <string>

#include "platform/system_files.hpp"

namespace headrace::platform {

/// Why GPUDirect Storage cannot work on this machine, where that shows without opening cuFile,
/// which is slow to open and has crashed on machines that it does not support.
[[nodiscard]] std::optional<std::string> gds_obstacle(const SystemFiles& system);

}  // namespace headrace::platform
