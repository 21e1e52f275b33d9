#pragma once

#include <memory>

namespace headrace::transfer {

class Job;

/// Lets a process exit with transfers in flight: reads are cancelled and writes finished before the
/// driver shuts down, and after that nothing calls the driver.
namespace exit_guard {

void enroll(const std::shared_ptr<Job>& job);
void withdraw(const Job& job) noexcept;

}  // namespace exit_guard
}  // namespace headrace::transfer
