#pragma once

#include <headrace/device.hpp>

#include "transfer/counters/layout.hpp"

namespace headrace::transfer {

/// Where all engines of this process count for `device`, in sight of `headrace stats`. It lasts as
/// long as the process. Null where the system allows no such memory. May call the driver.
///
/// The memory is a sealed memfd. Others reach it through /proc/PID/fd, so only the owner and root
/// can. It has no name to leave behind, and takes no room in /dev/shm.
[[nodiscard]] counter_layout::Block* published_counters(Device device);

}  // namespace headrace::transfer
