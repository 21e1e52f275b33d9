#pragma once

#include <chrono>
#include <cstdint>
#include <memory>

#include <headrace/export.hpp>
#include <headrace/report.hpp>

namespace headrace {

namespace detail {
struct Access;
}

struct Progress {
  std::uint64_t bytes = 0;
  std::uint64_t total_bytes = 0;
};

/// A read or write in flight. It keeps its files and its engine alive; the caller keeps the memory
/// alive. It is thread-safe. A moved-from transfer may only be assigned to or destroyed.
class [[nodiscard]] HEADRACE_API Transfer {
 public:
  Transfer(Transfer&& other) noexcept;
  Transfer& operator=(Transfer&& other) noexcept;

  /// Waits for the transfer. If no `wait` has thrown a write's error, `File::close` will.
  ~Transfer();

  /// Waits, then gives the report or throws the first error. Either way, nothing touches the
  /// caller's memory any more. After an error, the destination's bytes are unspecified.
  Report wait() const;  // NOLINT(modernize-use-nodiscard): the report is optional reading.

  /// Whether the transfer ended, well or badly, within `timeout`.
  [[nodiscard]] bool wait_for(std::chrono::nanoseconds timeout) const;
  [[nodiscard]] bool done() const;
  [[nodiscard]] Progress progress() const noexcept;

  /// Starts no more tasks. `wait` then throws `cancelled`, unless the transfer had ended already.
  void cancel() const;

 private:
  friend detail::Access;
  struct HEADRACE_HIDDEN State;
  HEADRACE_HIDDEN explicit Transfer(std::unique_ptr<State> state) noexcept;

  std::unique_ptr<State> state_;
};

}  // namespace headrace
