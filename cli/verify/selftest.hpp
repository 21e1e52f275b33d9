#pragma once

#include <filesystem>
#include <vector>

#include <headrace/device.hpp>

#include "verify/result.hpp"

namespace headrace::verify {

/// Checks the routes and then each feature, with scratch files in `folder`. On the host, what needs
/// a GPU is skipped. Throws if the folder takes no scratch files.
[[nodiscard]] std::vector<Result> selftest(const std::filesystem::path& folder, Device device,
                                           const Announce& announce);

}  // namespace headrace::verify
