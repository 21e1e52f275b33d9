#include "transfer/run/event_watcher.hpp"

#include <utility>

#include "base/clock.hpp"
#include "base/thread.hpp"

namespace headrace::transfer {

void EventWatcher::stop() noexcept {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock{inbox_->mutex};
    inbox_->is_stopping = true;
  }
  inbox_->changed.notify_one();
  thread_.get_id() == std::this_thread::get_id() ? thread_.detach() : thread_.join();
}

void EventWatcher::start() {
  const std::scoped_lock lock{inbox_->mutex};
  if (thread_.joinable()) return;
  thread_ = base::start_thread(thread_name_, [inbox = inbox_] { run(*inbox); });
}

void EventWatcher::watch(Event event, Action action) {
  const std::scoped_lock lock{inbox_->mutex};
  inbox_->arrivals.push_back({std::move(event), std::move(action)});
  inbox_->changed.notify_one();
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

void EventWatcher::run(Inbox& inbox) {
  std::list<Watch> watches;
  auto last_change = base::Clock::now();
  const auto has_news = [&] { return inbox.is_stopping || !inbox.arrivals.empty(); };
  for (;;) {
    {
      std::unique_lock lock{inbox.mutex};
      if (watches.empty()) {
        inbox.changed.wait(lock, has_news);
      } else {
        inbox.changed.wait_for(lock, base::polling_pause(last_change), has_news);
      }
      if (inbox.is_stopping) return;
      if (!inbox.arrivals.empty()) last_change = base::Clock::now();
      watches.splice(watches.end(), inbox.arrivals);
    }
    if (watches.remove_if(act_if_done) > 0) last_change = base::Clock::now();
  }
}

}  // namespace headrace::transfer
