#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace headrace::platform {

/// The number that /proc/self/mountinfo gives to the mount which holds `path`, if that exists.
[[nodiscard]] std::optional<std::uint64_t> mount_id(const std::filesystem::path& path);

}  // namespace headrace::platform
