#pragma once

#include <memory>

#include <headrace/device.hpp>

namespace headrace::transfer {

class Job;

/// Lets a process exit with transfers in flight: reads are cancelled and writes finished before the
/// driver shuts down, and after that nothing calls the driver.
namespace exit_guard {

void enroll(const std::shared_ptr<Job>& job);
void withdraw(const Job& job) noexcept;

/// Lets the layer above end its own work first, which may use `device`. There is one such function.
void finish_first(void (*finish)(), Device device);

}  // namespace exit_guard
}  // namespace headrace::transfer
