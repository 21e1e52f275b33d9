#include "verify/held_signals.hpp"

#include <unistd.h>

#include <atomic>

namespace headrace::verify {
namespace {

constexpr unsigned patience_seconds = 15;

std::atomic<int> pending_signal{0};

// Blocking the signals would not do, since the driver's threads could still take them.
void remember(int signal) {
  if (pending_signal.exchange(signal) == 0) ::alarm(patience_seconds);
}

}  // namespace

HeldSignals::HeldSignals() noexcept {
  struct sigaction holding{};
  holding.sa_handler = remember;
  holding.sa_flags = SA_RESTART;
  for (std::size_t i = 0; i < signals.size(); ++i) {
    ::sigaction(signals[i], nullptr, &previous_[i]);
    if (previous_[i].sa_handler != SIG_IGN) ::sigaction(signals[i], &holding, nullptr);
  }
}

HeldSignals::~HeldSignals() {
  for (std::size_t i = 0; i < signals.size(); ++i) ::sigaction(signals[i], &previous_[i], nullptr);
  if (const int signal = pending_signal.exchange(0)) {
    ::alarm(0);
    std::raise(signal);
  }
}

}  // namespace headrace::verify
