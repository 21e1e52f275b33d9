#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "base/mapping.hpp"
#include "base/system_error.hpp"
#include "storage/local/read_queue.hpp"

namespace headrace::storage {

/// What one thread needs for I/O, kept between chunks and made on first use.
class IoContext {
 public:
  /// `bounce_size` is a multiple of the block size, and at least two blocks.
  explicit IoContext(std::size_t bounce_size) noexcept : bounce_size_{bounce_size} {}

  [[nodiscard]] ReadQueue& queue() noexcept { return queue_; }
  [[nodiscard]] std::size_t bounce_size() const noexcept { return bounce_size_; }

  /// Aligned memory for what cannot go straight to its place.
  [[nodiscard]] std::span<std::byte> bounce() {
    if (!bounce_) bounce_ = base::Mapping::anonymous(bounce_size_);
    if (!bounce_) throw base::system_error(errno, "allocate a bounce buffer");
    return {bounce_.data(), bounce_size_};
  }

  /// Records, for the report, that a faster way was lost.
  void note(std::string text) {
    if (std::ranges::find(notes_, text) == notes_.end()) notes_.push_back(std::move(text));
  }
  [[nodiscard]] std::vector<std::string> take_notes() noexcept { return std::exchange(notes_, {}); }

 private:
  std::size_t bounce_size_;
  base::Mapping bounce_;
  ReadQueue queue_;
  std::vector<std::string> notes_;
};

}  // namespace headrace::storage
