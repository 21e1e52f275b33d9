#pragma once

#include <cstdint>
#include <optional>

#include "platform/system_files.hpp"

namespace headrace::platform {

/// The tightest CPU quota of this process's cgroups, rounded up to whole CPUs.
[[nodiscard]] std::optional<unsigned> cpu_quota(const SystemFiles& system);

/// How many CPUs this process can keep busy, by its affinity and its quota.
[[nodiscard]] unsigned usable_cpus(const SystemFiles& system);

/// The memory that this process can fill without swapping, page cache that can be dropped included:
/// the least that the machine and each of its cgroups have left.
[[nodiscard]] std::optional<std::uint64_t> available_memory(const SystemFiles& system);

}  // namespace headrace::platform
