#pragma once

#include <cstdint>
#include <optional>

#include "stats/processes.hpp"

namespace headrace::monitor {

/// What a row of process `id` has gained since the `earlier` census. That is all of it if the row
/// is new, or has shrunk because its id now belongs to another process.
[[nodiscard]] Row gain_since(const Census& earlier, pid_t id, Row row);

/// The largest value that a histogram's bucket holds. The last bucket holds larger ones too.
[[nodiscard]] constexpr std::uint64_t bucket_limit(std::size_t bucket) noexcept {
  return (std::uint64_t{2} << bucket) - 1;
}

/// The limit of the bucket in which `share` of the values is reached. Empty if there are none.
[[nodiscard]] std::optional<std::uint64_t> quantile_limit(const Histogram& histogram, double share);

}  // namespace headrace::monitor
