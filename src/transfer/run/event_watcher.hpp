#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include <headrace/stream.hpp>

namespace headrace::transfer {

/// Acts when events complete. It polls, because a host function on the stream would never be called
/// after a GPU fault, and would wait behind any other stream's.
class EventWatcher {
 public:
  /// Gets the GPU's error, if there was one. Must not throw.
  using Action = std::function<void(std::exception_ptr)>;

  EventWatcher() = default;
  EventWatcher(const EventWatcher&) = delete;
  EventWatcher& operator=(const EventWatcher&) = delete;
  ~EventWatcher() { stop(); }

  /// Starts the thread. This must have succeeded before `watch` is called.
  void start();
  void watch(Event event, Action action);

  /// Drops the actions that are still waiting. The watcher cannot be started again.
  void stop() noexcept;

 private:
  struct Watch {
    Event event;
    Action action;
    std::exception_ptr error{};
  };

  static bool act_if_done(Watch& watch) noexcept;
  void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Watch> arrivals_;
  bool is_stopping_ = false;
  std::thread thread_;
};

}  // namespace headrace::transfer
