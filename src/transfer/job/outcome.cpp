#include "transfer/job/outcome.hpp"

#include <algorithm>
#include <utility>

#include <headrace/error.hpp>

namespace headrace::transfer {

void Outcome::add_target(Device device) {
  const std::scoped_lock lock{mutex_};
  if (report_.target.is_host()) report_.target = device;
}

void Outcome::add_bytes(Route route, std::uint64_t bytes, std::uint64_t cached_bytes) {
  const std::scoped_lock lock{mutex_};
  report_.routes[std::string{to_string(route)}] += bytes;
  report_.cached_bytes += cached_bytes;
  report_.bytes += bytes;
  report_.stored_bytes += bytes;
  bytes_.store(report_.bytes);
}

void Outcome::note(std::string text) {
  const std::scoped_lock lock{mutex_};
  if (std::ranges::find(report_.notes, text) != report_.notes.end()) return;
  report_.notes.push_back(std::move(text));
}

void Outcome::fail(std::exception_ptr error) noexcept {
  const std::scoped_lock lock{mutex_};
  if (error_) return;
  error_ = std::move(error);
  has_failed_.store(true);
}

void Outcome::update(const std::function<void(Report&)>& change) noexcept try {
  const std::scoped_lock lock{mutex_};
  change(report_);
} catch (...) {
  fail(std::current_exception());
}

void Outcome::publish() noexcept {
  std::unique_lock lock{mutex_};
  if (callback_) {
    callback_thread_ = std::this_thread::get_id();
    lock.unlock();
    is_heard_.store(error_ != nullptr);
    try {
      callback_(report_, error_);
    } catch (...) {
      if (!error_) error_ = std::current_exception();
    }
    callback_ = nullptr;
    lock.lock();
  }
  is_published_ = true;
  published_.notify_all();
  const auto sequels = std::exchange(sequels_, {});
  lock.unlock();
  for (const auto& sequel : sequels) sequel(*this);
}

void Outcome::then(std::function<void(const Outcome&)> sequel) noexcept {
  std::unique_lock lock{mutex_};
  if (!is_published_) return sequels_.push_back(std::move(sequel));
  lock.unlock();
  sequel(*this);
}

void Outcome::announce() noexcept {
  const std::scoped_lock lock{mutex_};
  is_announced_ = true;
  published_.notify_all();
}

void Outcome::wait_for_bytes() const {
  std::unique_lock lock{mutex_};
  published_.wait(lock, [&] { return is_announced_ || is_published_; });
}

bool Outcome::is_visible() const noexcept {
  return is_published_ || callback_thread_ == std::this_thread::get_id();
}

void Outcome::wait() const {
  std::unique_lock lock{mutex_};
  published_.wait(lock, [&] { return is_visible(); });
}

bool Outcome::wait_for(base::Clock::duration timeout) const {
  constexpr std::chrono::years longest{100};  // A longer wait could overflow the clock.
  std::unique_lock lock{mutex_};
  if (timeout <= timeout.zero()) return is_visible();
  return published_.wait_for(lock, std::min<base::Clock::duration>(timeout, longest),
                             [&] { return is_visible(); });
}

Report Outcome::get() const {
  if (!error_) return report_;
  is_heard_.store(true);
  std::rethrow_exception(error_);
}

std::exception_ptr Outcome::unheard_error() const noexcept {
  if (!error_ || is_heard_.load()) return nullptr;
  try {
    std::rethrow_exception(error_);
  } catch (const Error& error) {
    return error.code() == ErrorCode::cancelled ? nullptr : error_;
  } catch (...) {
    return error_;
  }
}

std::exception_ptr Outcome::take_unheard_error() const {
  std::exception_ptr error = wait_for({}) ? unheard_error() : nullptr;
  if (error) is_heard_.store(true);
  return error;
}

void add_report(Report& total, const Report& part) {
  if (total.target.is_host()) total.target = part.target;
  total.bytes += part.bytes;
  total.stored_bytes += part.stored_bytes;
  for (const auto& [route, bytes] : part.routes) total.routes[route] += bytes;
  for (const std::string& note : part.notes) {
    if (std::ranges::count(total.notes, note) == 0) total.notes.push_back(note);
  }
}

}  // namespace headrace::transfer
