#pragma once

#include <cstddef>
#include <memory>
#include <span>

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

}  // namespace headrace::storage
