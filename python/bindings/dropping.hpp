#pragma once

#include <nanobind/nanobind.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <memory>
#include <utility>

#include "gil.hpp"
#include "storage/remote/interruption.hpp"
#include "transfer/access.hpp"

// A destructor can raise nothing, and Python runs no signal handler while one waits. So a dropped
// read from a stalled server would hold up both Ctrl-C and the exit. All here needs the GIL.
namespace headrace::python {

/// What a signal handler has raised inside a destructor, until Python's next instruction raises it.
class DeferredError {
 public:
  /// Runs the signal handlers. Gives whether one has raised, now or in an earlier destructor.
  static bool check_signals() {
    if (error()) return true;
    const nanobind::error_scope keeps_the_current_exception;
    if (PyErr_CheckSignals() == 0) return false;
    error() = std::make_unique<nanobind::python_error>();
    if (Py_AddPendingCall(raise, nullptr) != 0) take()->discard_as_unraisable("a dropped read");
    return true;
  }

 private:
  using Error = std::unique_ptr<nanobind::python_error>;

  /// Never destroyed, since static objects outlive the interpreter.
  static Error& error() {
    static auto* const held = new Error;
    return *held;
  }

  static Error take() { return std::move(error()); }

  static int raise(void* /*argument*/) {
    take()->restore();
    return -1;
  }
};

/// Waits for a dropped read from a server, but cancels it at Ctrl-C or if the program is ending.
/// Any other transfer is left to its destructor.
inline void end_dropped_remote_read(const Transfer& transfer) {
  if (!detail::Access::needs_server(transfer)) return;
  // Only the main thread runs signal handlers. It has no frame once the program has ended, which
  // includes the time in which `sys.exit` lets go of its callers' variables.
  const bool is_main_thread = ::syscall(SYS_gettid) == ::getpid();
  const bool is_exiting =
      Py_IsInitialized() == 0 || (is_main_thread && PyEval_GetFrame() == nullptr);
  if (!is_exiting && !is_main_thread) return;
  while (!is_exiting && !DeferredError::check_signals()) {
    const auto ends_soon = [&] { return transfer.wait_for(storage::remote::Interruption::period); };
    if (without_gil(ends_soon)) return;
  }
  without_gil([&] { transfer.cancel(); });
}

}  // namespace headrace::python
