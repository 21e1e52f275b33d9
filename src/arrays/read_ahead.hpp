#pragma once

#include <cstddef>
#include <deque>
#include <utility>

#include <headrace/error.hpp>
#include <headrace/transfer.hpp>

namespace headrace::arrays {

/// A bounded queue of reads in flight, which are taken in the order of their starts. An `Item` is
/// what the caller keeps with a read, and may own its memory. Dropping the queue cancels the reads
/// that are left, and waits for them.
template <typename Item>
class ReadAhead {
 public:
  struct Read {
    Item item;
    Transfer transfer;  // After the item, so that it ends before the item's memory is freed.
  };

  /// `limit` is the most reads in the queue, at least 1.
  explicit ReadAhead(std::size_t limit) noexcept : limit_{limit} {}
  ReadAhead(const ReadAhead&) = delete;
  ReadAhead& operator=(const ReadAhead&) = delete;

  ~ReadAhead() {
    try {
      for (const Read& read : reads_) read.transfer.cancel();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a forked child has none to cancel.
    }
  }

  [[nodiscard]] bool empty() const noexcept { return reads_.empty(); }

  /// Adds the `Read` that `start` returns, and says whether it did. It does not if the queue is
  /// full, or if `start` throws an `Error` while earlier reads are left. The caller tries again
  /// after a `take`, so that such an error comes in its turn.
  template <typename Start>
  [[nodiscard]] bool try_start(const Start& start) {
    if (reads_.size() >= limit_) return false;
    try {
      reads_.push_back(start());
    } catch (const Error&) {
      if (reads_.empty()) throw;
      return false;
    }
    return true;
  }

  /// The transfer that `take` waits for. The queue must not be empty.
  [[nodiscard]] const Transfer& oldest() const { return reads_.front().transfer; }

  /// Waits for the oldest read and removes it. A read that failed stays, and throws each time.
  std::pair<Item, Report> take() {
    Report report = oldest().wait();
    std::pair<Item, Report> taken{std::move(reads_.front().item), std::move(report)};
    reads_.pop_front();
    return taken;
  }

 private:
  std::size_t limit_;
  std::deque<Read> reads_;
};

}  // namespace headrace::arrays
