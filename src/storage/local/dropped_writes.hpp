#pragma once

#include <exception>
#include <functional>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "base/per_process.hpp"

namespace headrace::storage {

/// Keeps the first error of a file's writes that nobody waited for, until the file is closed.
/// Threads may share one. A forked child starts with none.
class DroppedWrites {
 public:
  /// Gives the error of a write that has ended, unless that was reported before.
  using TakeError = std::function<std::exception_ptr()>;

  /// For a write that has started. `handle` stands for it until `drop`.
  void watch(const void* handle, TakeError take_error) {
    State& state = state_.get();
    const std::scoped_lock lock{state.mutex};
    state.watched.emplace(handle, std::move(take_error));
  }

  /// `error` may be null. Gives false if the file has been closed, and so will never throw it.
  [[nodiscard]] bool drop(const void* handle, std::exception_ptr error) {
    State& state = state_.get();
    const std::scoped_lock lock{state.mutex};
    state.watched.erase(handle);
    if (state.is_closed) return false;
    if (!state.error) state.error = std::move(error);
    return true;
  }

  /// Makes `close` also report the writes that have ended and whose handles still exist.
  void collect_ended() {
    State& state = state_.get();
    const std::scoped_lock lock{state.mutex};
    for (const auto& [handle, take_error] : state.watched) {
      std::exception_ptr error = take_error();
      if (!state.error) state.error = std::move(error);
    }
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
    std::unordered_map<const void*, TakeError> watched;
    std::exception_ptr error;
    bool is_closed = false;
  };

  base::PerProcess<State> state_;
};

}  // namespace headrace::storage
