#include "base/thread.hpp"

#include <pthread.h>

#include <cerrno>
#include <csignal>
#include <exception>
#include <system_error>
#include <utility>

#include <headrace/error.hpp>

#include "base/mapping.hpp"

namespace headrace::base {
namespace {

/// In a library that `dlopen` loaded, glibc allocates a thread's variables on first use, and aborts
/// if it cannot. That first use could be the throw that reports the lack of memory. So a new thread
/// frees memory that was reserved for it, and at once uses our variables and the C++ runtime's.
void claim_thread_variables(Mapping& room) noexcept {
  room = {};
  [[maybe_unused]] thread_local volatile int claimed = 0;
  claimed = std::uncaught_exceptions();
}

}  // namespace

SignalsBlocked::SignalsBlocked() noexcept {
  sigset_t blocked;
  ::sigfillset(&blocked);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) ::sigdelset(&blocked, fault);
  ::pthread_sigmask(SIG_BLOCK, &blocked, &previous_);
}

SignalsBlocked::~SignalsBlocked() { ::pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

std::thread start_thread(const char* name, std::function<void()> body) {
  const SignalsBlocked blocked;
  try {
    Mapping room = Mapping::anonymous(64 * kib);
    if (!room) throw std::system_error{errno, std::generic_category()};
    return std::thread{[name, body = std::move(body), room = std::move(room)]() mutable {
      claim_thread_variables(room);
      ::pthread_setname_np(::pthread_self(), name);
      body();
    }};
  } catch (const std::system_error& error) {
    throw Error{{.code = ErrorCode::out_of_memory,
                 .operation = "start a thread",
                 .cause = error.code().message(),
                 .hint = "Raise `ulimit -u`, `ulimit -v` or the container's process limit",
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
