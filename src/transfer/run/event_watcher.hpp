#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <thread>

#include <headrace/stream.hpp>

namespace headrace::transfer {

/// A thread that acts when events complete. It polls, because a host function on the stream would
/// never be called after a GPU fault, and would wait behind any other stream's.
class EventWatcher {
 public:
  /// Gets the GPU's error, if there was one. Must not throw.
  using Action = std::function<void(std::exception_ptr)>;

  explicit EventWatcher(const char* thread_name) : thread_name_{thread_name} {}
  EventWatcher(const EventWatcher&) = delete;
  EventWatcher& operator=(const EventWatcher&) = delete;
  ~EventWatcher() { stop(); }

  /// Starts the thread. This must have succeeded before `watch` is called.
  void start();
  /// The host's events are always complete, so their actions run in the order of these calls.
  void watch(Event event, Action action);

  /// Drops the actions that are still waiting. The watcher cannot be started again. An action may
  /// call this, as when a callback lets go of the engine.
  void stop() noexcept;

 private:
  struct Watch {
    Event event;
    Action action;
    std::exception_ptr error{};
  };

  /// Shared with the thread, which outlives the watcher if an action destroys that.
  struct Inbox {
    std::mutex mutex;
    std::condition_variable changed;
    std::list<Watch> arrivals;
    bool is_stopping = false;
  };

  static bool act_if_done(Watch& watch) noexcept;
  static void run(Inbox& inbox);

  const char* thread_name_;
  std::shared_ptr<Inbox> inbox_ = std::make_shared<Inbox>();
  std::thread thread_;
};

}  // namespace headrace::transfer
