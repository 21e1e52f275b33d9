#pragma once

#include <sys/types.h>

#include <atomic>
#include <memory>
#include <utility>

namespace headrace::base {

/// What getpid gives, also in a forked child, but as a rule without a system call. A transfer asks
/// eight times, which would be a sixth of the cost of a small cached read.
[[nodiscard]] pid_t process_id() noexcept;

/// A value that a forked child does not inherit: the child makes its own on first use. It leaks the
/// parent's, whose threads are gone and whose locks may be held, without looking at it.
template <typename Value>
class PerProcess {
 public:
  PerProcess() = default;
  PerProcess(const PerProcess&) = delete;
  PerProcess& operator=(const PerProcess&) = delete;
  ~PerProcess() {
    const Instance* const instance = instance_.load();
    if (is_ours(instance)) delete instance;
  }

  /// This process's value, made from `arguments` if there is none yet.
  template <typename... Arguments>
  Value& get(const Arguments&... arguments) {
    Instance* instance = instance_.load();
    if (is_ours(instance)) return instance->value;
    auto made = std::make_unique<Instance>(instance, arguments...);
    return instance_.compare_exchange_strong(instance, made.get()) ? made.release()->value
                                                                   : instance->value;
  }

 private:
  struct Instance {
    template <typename... Arguments>
    explicit Instance(const Instance* parents, const Arguments&... arguments)
        : inherited{parents}, value{arguments...} {}

    pid_t process = process_id();
    const Instance* inherited;  // Kept reachable, so that leak checkers stay quiet in the child.
    Value value;
  };

  static bool is_ours(const Instance* instance) noexcept {
    return instance != nullptr && instance->process == process_id();
  }

  std::atomic<Instance*> instance_{nullptr};
};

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

  /// Null until the value has been made.
  [[nodiscard]] const Value* peek() const noexcept { return value_.load(); }

 private:
  mutable std::atomic<const Value*> value_{nullptr};
};

}  // namespace headrace::base
