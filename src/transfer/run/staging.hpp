#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>

#include <headrace/buffer.hpp>
#include <headrace/stream.hpp>

#include "base/size.hpp"
#include "cuda/cufile.hpp"
#include "storage/local/blocks.hpp"
#include "transfer/settings.hpp"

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

/// What one thread has on one GPU: a stream, and scratch memory that is made on first use.
class WorkerStream {
 public:
  WorkerStream(Device device, const EngineSettings& settings)
      : settings_{&settings}, stream_{device} {}

  [[nodiscard]] StreamView stream() const noexcept { return stream_; }

  /// The scratch holds one task. Tasks can share it, since the stream puts their work in order.
  [[nodiscard]] std::byte* scratch() {
    if (!scratch_) {
      scratch_ = {settings_->budget.task_size,
                  {MemoryKind::device, stream_.device()},
                  settings_->options.allocator};
    }
    return scratch_.span().data();
  }

  /// The same memory, registered with cuFile.
  [[nodiscard]] std::byte* registered_scratch() {
    std::byte* const memory = scratch();
    if (!registration_) registration_.emplace(stream_.device(), scratch_.span());
    return memory;
  }

 private:
  const EngineSettings* settings_;
  Stream stream_;
  StagingBuffer scratch_;
  std::optional<cuda::CuFileRegistration> registration_;
};

}  // namespace headrace::transfer
