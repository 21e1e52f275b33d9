#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include <headrace/buffer.hpp>

#include "base/size.hpp"
#include "storage/local/blocks.hpp"

namespace headrace::transfer {

/// Block-aligned memory of the engine's own, from the program's allocator if there is one.
class StagingBuffer {
 public:
  StagingBuffer() = default;

  StagingBuffer(std::size_t size, Location location, const std::shared_ptr<Allocator>& allocator)
      : buffer_{size + (allocator ? storage::block_size : 0),
                location.device,
                {.kind = location.kind, .allocator = allocator}},
        start_{allocator ? -base::address_of(buffer_.data()) % storage::block_size : 0},
        size_{size} {}

  explicit operator bool() const noexcept { return buffer_.data() != nullptr; }
  [[nodiscard]] std::span<std::byte> span() noexcept {
    return buffer_.span().subspan(start_, size_);
  }

 private:
  Buffer buffer_;
  std::size_t start_ = 0;
  std::size_t size_ = 0;
};

}  // namespace headrace::transfer
