#pragma once

#include <functional>
#include <thread>
#include <vector>

namespace headrace::base {

/// Starts a named thread that takes no signals, which belong to the host program.
/// Throws `out_of_memory` if the system has no room for it.
[[nodiscard]] std::thread start_thread(const char* name, std::function<void()> body);

/// Adds threads until there are `wanted`. Fewer will do; it throws only if there is none.
void grow_threads(std::vector<std::thread>& threads, std::size_t wanted, const char* name,
                  const std::function<void()>& body);

}  // namespace headrace::base
