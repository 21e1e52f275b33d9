#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include <headrace/stream.hpp>

#include "cuda/cufile.hpp"
#include "transfer/run/staging_buffer.hpp"
#include "transfer/settings.hpp"

namespace headrace::transfer {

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
