#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "platform/system_files.hpp"

namespace headrace::platform {

/// The tightest CPU quota of this process's cgroups, rounded up to whole CPUs.
[[nodiscard]] std::optional<unsigned> cpu_quota(const SystemFiles& system);

/// How many CPUs this process can keep busy, by its affinity and its quota.
[[nodiscard]] unsigned usable_cpus(const SystemFiles& system);

/// The memory that this process can fill without swapping, page cache that can be dropped included:
/// the least that the machine and each of its cgroups have left.
[[nodiscard]] std::optional<std::uint64_t> available_memory(const SystemFiles& system);

/// The CPUs that the calling thread may run on, ascending.
[[nodiscard]] std::vector<unsigned> allowed_cpus();

/// Those of `allowed` that share a NUMA node with the PCI device at `address` ("0000:3B:00.0").
[[nodiscard]] std::vector<unsigned> cpus_near(const SystemFiles& system, std::string_view address,
                                              std::span<const unsigned> allowed);

/// Keeps the calling thread, and so the memory that it touches first, on `cpus`. Best effort.
void run_on(std::span<const unsigned> cpus) noexcept;

}  // namespace headrace::platform
