#pragma once

#include <cstdint>

namespace headrace::transfer {

/// An NVTX range in the domain "headrace". It may end on another thread than it began on, and costs
/// next to nothing without a profiler.
class TraceRange {
 public:
  TraceRange(const char* name, std::uint64_t bytes) noexcept;
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
  ~TraceRange();

 private:
  std::uint64_t id_;
};

}  // namespace headrace::transfer
