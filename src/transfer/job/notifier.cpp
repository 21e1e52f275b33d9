#include "transfer/job/notifier.hpp"

#include <utility>

#include "base/thread.hpp"

namespace headrace::transfer {

Notifier::~Notifier() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock{queue_->mutex};
    queue_->is_stopping = true;
  }
  queue_->changed.notify_one();
  thread_.get_id() == std::this_thread::get_id() ? thread_.detach() : thread_.join();
}

void Notifier::start() {
  const std::scoped_lock lock{queue_->mutex};
  if (thread_.joinable()) return;
  thread_ = base::start_thread("headrace-notify", [queue = queue_] { run(*queue); });
}

void Notifier::post(std::function<void()> task) {
  const std::scoped_lock lock{queue_->mutex};
  queue_->tasks.push_back(std::move(task));
  queue_->changed.notify_one();
}

void Notifier::run(Queue& queue) {
  for (;;) {
    std::unique_lock lock{queue.mutex};
    queue.changed.wait(lock, [&] { return queue.is_stopping || !queue.tasks.empty(); });
    if (queue.tasks.empty()) return;
    const std::function<void()> task = std::move(queue.tasks.front());
    queue.tasks.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace headrace::transfer
