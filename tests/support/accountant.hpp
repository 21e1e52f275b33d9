#pragma once

#include <cstddef>
#include <map>
#include <mutex>
#include <utility>

#include <headrace/headrace.hpp>

namespace headrace {

/// Hands out misaligned memory, and keeps the books.
class Accountant : public Allocator {
 public:
  void* allocate(std::size_t size, Location location) override {
    Buffer buffer{size + 256, location.device, {.kind = location.kind}};
    std::byte* const memory = buffer.data() + 256;
    const std::scoped_lock lock{mutex_};
    totals_[location.kind] += size;
    buffers_.emplace(memory, std::move(buffer));
    return memory;
  }

  void deallocate(void* pointer, std::size_t /*size*/, Location /*location*/) noexcept override {
    const std::scoped_lock lock{mutex_};
    buffers_.erase(pointer);
  }

  std::size_t total(MemoryKind kind) { return totals_[kind]; }
  [[nodiscard]] bool has_all_back() const { return buffers_.empty(); }

 private:
  std::mutex mutex_;
  std::map<void*, Buffer> buffers_;
  std::map<MemoryKind, std::size_t> totals_;
};

}  // namespace headrace
