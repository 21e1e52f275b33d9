#include "base/thread.hpp"

#include <pthread.h>

#include <csignal>
#include <system_error>
#include <utility>

#include <headrace/error.hpp>

namespace headrace::base {
namespace {

/// Threads started meanwhile inherit the mask. Faults stay open, so that crash handlers still run.
class SignalsBlocked {
 public:
  SignalsBlocked() noexcept {
    sigset_t blocked;
    ::sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) ::sigdelset(&blocked, fault);
    ::pthread_sigmask(SIG_BLOCK, &blocked, &previous_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { ::pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_{};
};

}  // namespace

std::thread start_thread(const char* name, std::function<void()> body) {
  const SignalsBlocked blocked;
  try {
    return std::thread{[name, body = std::move(body)] {
      ::pthread_setname_np(::pthread_self(), name);
      body();
    }};
  } catch (const std::system_error& error) {
    throw Error{{.code = ErrorCode::out_of_memory,
                 .operation = "start a thread",
                 .cause = error.code().message(),
                 .hint = "Raise `ulimit -u` or the container's process limit",
                 .system_error = error.code().value()}};
  }
}

void grow_threads(std::vector<std::thread>& threads, std::size_t wanted, const char* name,
                  const std::function<void()>& body) {
  threads.reserve(wanted);
  try {
    while (threads.size() < wanted) threads.push_back(start_thread(name, body));
  } catch (const Error&) {
    if (threads.empty()) throw;
  }
}

}  // namespace headrace::base
