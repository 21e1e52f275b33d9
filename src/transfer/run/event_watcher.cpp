#include "transfer/run/event_watcher.hpp"

#include <utility>

#include "base/clock.hpp"
#include "base/thread.hpp"

namespace headrace::transfer {

void EventWatcher::stop() noexcept {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock{mutex_};
    is_stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
}

void EventWatcher::start() {
  const std::scoped_lock lock{mutex_};
  if (!thread_.joinable()) thread_ = base::start_thread("headrace-watch", [this] { run(); });
}

void EventWatcher::watch(Event event, Action action) {
  const std::scoped_lock lock{mutex_};
  arrivals_.push_back({std::move(event), std::move(action)});
  changed_.notify_one();
}

// A GPU fault fails every query. After just one that fails, the stream may still be running, and
// using the memory that the action would give away.
bool EventWatcher::act_if_done(Watch& watch) noexcept {
  try {
    if (!watch.event.done()) return false;
  } catch (...) {
    if (!std::exchange(watch.error, std::current_exception())) return false;
  }
  watch.action(watch.error);
  return true;
}

void EventWatcher::run() {
  std::list<Watch> watches;
  auto last_change = base::Clock::now();
  const auto has_news = [&] { return is_stopping_ || !arrivals_.empty(); };
  for (;;) {
    {
      std::unique_lock lock{mutex_};
      if (watches.empty()) {
        changed_.wait(lock, has_news);
      } else {
        changed_.wait_for(lock, base::polling_pause(last_change), has_news);
      }
      if (is_stopping_) return;
      if (!arrivals_.empty()) last_change = base::Clock::now();
      watches.splice(watches.end(), arrivals_);
    }
    if (watches.remove_if(act_if_done) > 0) last_change = base::Clock::now();
  }
}

}  // namespace headrace::transfer
