#pragma once

#include <string>
#include <string_view>

#include "doctor/facts/facts.hpp"

namespace headrace::diagnose {

/// From the nearest to the farthest.
enum class Distance { same_switch, same_root, other_root, other_node };

[[nodiscard]] Distance distance(const PciDevice& one, const PciDevice& other);

/// "under one PCIe switch".
[[nodiscard]] std::string_view describe(Distance distance) noexcept;

/// "16 GT/s x4".
[[nodiscard]] std::string describe(Link link);

/// In one direction, with the line code taken off and the packet headers not.
[[nodiscard]] double bytes_per_second(Link link) noexcept;

/// The PCI tree by root complex, with NUMA nodes and NVLinks, as lines for people.
[[nodiscard]] Names draw_topology(const Facts& facts);

}  // namespace headrace::diagnose
