#pragma once

#include <array>
#include <csignal>

namespace headrace::verify {

/// Puts off Ctrl-C, SIGTERM and SIGHUP until the end of the scope, so that scratch files which need
/// a name are removed first. A scope that hangs still ends the process, some seconds after.
/// Only for the command: the library installs no handlers.
class HeldSignals {
 public:
  HeldSignals() noexcept;
  HeldSignals(const HeldSignals&) = delete;
  HeldSignals& operator=(const HeldSignals&) = delete;
  ~HeldSignals();

 private:
  static constexpr std::array signals{SIGINT, SIGTERM, SIGHUP};

  std::array<struct sigaction, signals.size()> previous_{};
};

}  // namespace headrace::verify
