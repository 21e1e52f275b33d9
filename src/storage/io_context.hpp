#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/mapping.hpp"
#include "base/system_error.hpp"
#include "storage/source.hpp"

struct io_uring;

namespace headrace::storage {

/// One attempt at a read.
struct ReadRequest {
  Segment segment{};
  std::ptrdiff_t result = 0;  ///< The bytes read, or a negated errno; 0 until it has been tried.
};

/// An io_uring that keeps many reads in flight for one thread at a time.
class ReadQueue {
 public:
  /// Tries each request once. Returns false, with some or all untried, if io_uring cannot be used.
  /// Either way none is in flight.
  [[nodiscard]] bool run(int descriptor, std::span<ReadRequest> requests);

  /// The errno that put io_uring out of use, or 0.
  [[nodiscard]] int refusal() const noexcept { return refusal_; }

 private:
  struct Close {
    void operator()(io_uring* ring) const noexcept;
  };

  bool open();
  unsigned reap(std::span<ReadRequest> requests) noexcept;

  std::unique_ptr<io_uring, Close> ring_;
  int refusal_ = 0;
};

/// What one thread needs for I/O, kept between tasks and made on first use.
class IoContext {
 public:
  /// `bounce_size` is a multiple of the block size, and at least two blocks.
  explicit IoContext(std::size_t bounce_size) noexcept : bounce_size_{bounce_size} {}

  [[nodiscard]] ReadQueue& queue() noexcept { return queue_; }
  [[nodiscard]] std::size_t bounce_size() const noexcept { return bounce_size_; }

  /// Aligned memory for direct I/O on bytes that are not aligned.
  [[nodiscard]] std::span<std::byte> bounce() {
    if (!bounce_) bounce_ = base::Mapping::anonymous(bounce_size_);
    if (!bounce_) throw base::system_error(errno, "allocate a bounce buffer");
    return {bounce_.data(), bounce_size_};
  }

  /// Records, for the report, that a faster method could not be used.
  void note(std::string text) {
    if (std::ranges::find(notes_, text) == notes_.end()) notes_.push_back(std::move(text));
  }
  [[nodiscard]] std::vector<std::string> take_notes() noexcept { return std::exchange(notes_, {}); }

  /// A read that waits for a server polls this, and throws `cancelled` once it gives true.
  [[nodiscard]] const std::function<bool()>& is_cancelled() const noexcept { return is_cancelled_; }
  void cancel_when(std::function<bool()> condition) { is_cancelled_ = std::move(condition); }

 private:
  std::size_t bounce_size_;
  base::Mapping bounce_;
  ReadQueue queue_;
  std::vector<std::string> notes_;
  std::function<bool()> is_cancelled_;
};

}  // namespace headrace::storage
