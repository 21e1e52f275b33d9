#pragma once

#include <exception>
#include <mutex>
#include <utility>

#include "base/per_process.hpp"

namespace headrace::storage {

/// Keeps the first error of a file's writes that nobody waited for, until the file is closed.
/// Threads may share one. A forked child starts with none.
class DroppedWrites {
 public:
  /// Gives false if the file has been closed, and so will never throw the error.
  [[nodiscard]] bool add(std::exception_ptr error) {
    State& state = state_.get();
    const std::scoped_lock lock{state.mutex};
    if (state.is_closed) return false;
    if (!state.error) state.error = std::move(error);
    return true;
  }

  /// Throws the error, once only.
  void close() {
    State& state = state_.get();
    const std::scoped_lock lock{state.mutex};
    state.is_closed = true;
    if (state.error) std::rethrow_exception(std::exchange(state.error, nullptr));
  }

 private:
  struct State {
    std::mutex mutex;
    std::exception_ptr error;
    bool is_closed = false;
  };

  base::PerProcess<State> state_;
};

}  // namespace headrace::storage
