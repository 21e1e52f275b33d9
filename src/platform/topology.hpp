#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "platform/system_files.hpp"

namespace headrace::platform {

/// The CPUs that the calling thread may run on, ascending.
[[nodiscard]] std::vector<unsigned> allowed_cpus();

/// Those of `allowed` that share a NUMA node with the PCI device at `address` ("0000:3B:00.0").
[[nodiscard]] std::vector<unsigned> cpus_near(const SystemFiles& system, std::string_view address,
                                              std::span<const unsigned> allowed);

/// Keeps the calling thread, and so the memory that it touches first, on `cpus`. Best effort.
void run_on(std::span<const unsigned> cpus) noexcept;

}  // namespace headrace::platform
