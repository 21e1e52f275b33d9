#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

namespace headrace::transfer {

/// The thread that runs callers' callbacks, so that a slow one holds up no task and no stream.
class Notifier {
 public:
  Notifier() = default;
  Notifier(const Notifier&) = delete;
  Notifier& operator=(const Notifier&) = delete;

  /// May run on the notifier's own thread, when a callback lets go of the engine.
  ~Notifier();

  /// Starts the thread. This must have succeeded before `post` is called.
  void start();
  void post(std::function<void()> task);

 private:
  struct Queue {
    std::mutex mutex;
    std::condition_variable changed;
    std::deque<std::function<void()>> tasks;
    bool is_stopping = false;
  };

  static void run(Queue& queue);

  std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
  std::thread thread_;
};

}  // namespace headrace::transfer
