#pragma once

#include <sys/signalfd.h>

#include <csignal>

#include "base/descriptor.hpp"

namespace headrace::diagnose {

/// Holds back Ctrl-C and its kin until the end of the scope, so that the owners declared after it
/// clean up before the process ends. For a process of one thread.
class SignalHold {
 public:
  SignalHold() {
    sigset_t held;
    ::sigemptyset(&held);
    for (const int signal : {SIGHUP, SIGINT, SIGQUIT, SIGTERM}) {
      struct sigaction action{};
      ::sigaction(signal, nullptr, &action);
      if (action.sa_handler != SIG_IGN) ::sigaddset(&held, signal);
    }
    ::pthread_sigmask(SIG_BLOCK, &held, &before_);
    pending_ = base::Descriptor{::signalfd(-1, &held, SFD_CLOEXEC)};
  }
  SignalHold(const SignalHold&) = delete;
  SignalHold& operator=(const SignalHold&) = delete;
  ~SignalHold() { ::pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

  /// Readable once such a signal waits.
  [[nodiscard]] const base::Descriptor& pending() const noexcept { return pending_; }

 private:
  sigset_t before_{};
  base::Descriptor pending_;
};

}  // namespace headrace::diagnose
