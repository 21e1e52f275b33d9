#pragma once

#include <atomic>
#include <memory>

namespace headrace::base {

/// A value made on first use. It takes no lock, so a forked child can never inherit one held.
/// Threads that race may each make a value; one is kept.
template <typename Value>
class Lazy {
 public:
  Lazy() = default;
  Lazy(const Lazy&) = delete;
  Lazy& operator=(const Lazy&) = delete;
  ~Lazy() { delete value_.load(); }

  template <typename Make>
  const Value& get(const Make& make) const {
    const Value* kept = value_.load();
    if (kept != nullptr) return *kept;
    auto made = std::make_unique<const Value>(make());
    return value_.compare_exchange_strong(kept, made.get()) ? *made.release() : *kept;
  }

 private:
  mutable std::atomic<const Value*> value_{nullptr};
};

}  // namespace headrace::base
