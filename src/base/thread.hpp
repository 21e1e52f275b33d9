#pragma once

#include <csignal>
#include <functional>
#include <thread>
#include <vector>

namespace headrace::base {

/// Delays this thread's signals until the end of the scope. Threads started meanwhile inherit the
/// mask. Faults such as SIGSEGV are not blocked, so that crash handlers still run.
class SignalsBlocked {
 public:
  SignalsBlocked() noexcept;
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked();

 private:
  sigset_t previous_{};
};

/// Starts a named thread that takes no signals, which belong to the host program.
/// Throws `out_of_memory` if the system has no room for it.
[[nodiscard]] std::thread start_thread(const char* name, std::function<void()> body);

/// Adds threads until there are `wanted`. Throws only if not even one could be started.
void grow_threads(std::vector<std::thread>& threads, std::size_t wanted, const char* name,
                  const std::function<void()>& body);

}  // namespace headrace::base
