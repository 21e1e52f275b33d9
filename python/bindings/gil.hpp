#pragma once

#include <nanobind/nanobind.h>
#include <unistd.h>

#include "storage/remote/interruption.hpp"

namespace headrace::python {

/// Lets other Python threads run for as long as it lives.
class GilReleased {
 public:
  GilReleased() noexcept : thread_{PyEval_SaveThread()} {}
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  ~GilReleased() { take(); }

  /// Does `work` with the GIL.
  template <typename Work>
  void holding(const Work& work) {
    take();
    try {
      work();
    } catch (const std::exception&) {
      release();
      throw;
    }
    release();
  }

  /// Runs Python's signal handlers, and throws what they raise.
  void check_signals() {
    holding([] {
      if (PyErr_CheckSignals() != 0) throw nanobind::python_error{};
    });
  }

 private:
  void release() noexcept { thread_ = PyEval_SaveThread(); }

  /// Before 3.14, Python ends a daemon thread that asks for the GIL during the exit. That unwinds
  /// its stack, and through a destructor would abort the process. So the thread sleeps for ever.
  void take() const {
    try {
      PyEval_RestoreThread(thread_);
    } catch (...) {
      while (true) ::pause();
    }
  }

  PyThreadState* thread_;
};

template <typename Work>
auto without_gil(const Work& work) {
  const GilReleased released;
  return work();
}

/// As `without_gil`, for work that opens files. Ctrl-C ends its waits for a server.
template <typename Work>
auto opening(const Work& work) {
  GilReleased released;
  const storage::remote::Interruption interruption{[&] { released.check_signals(); }};
  return work();
}

inline constexpr nanobind::call_guard<GilReleased> releases_gil;

}  // namespace headrace::python
