#pragma once

#include <optional>
#include <string>

#include "platform/system_files.hpp"

namespace headrace::platform {

/// Why GPUDirect Storage cannot work on this machine, where that shows without opening cuFile,
/// which is slow to open and has crashed on machines that it does not support.
[[nodiscard]] std::optional<std::string> gds_obstacle(const SystemFiles& system);

/// JSON as people write it in cufile.json, with spaces in place of a byte-order mark, of comments
/// and of commas before a closing bracket. All else stays where it was, line ends too.
[[nodiscard]] std::string plain_json(std::string text);

}  // namespace headrace::platform
