#include "cuda/recycler.hpp"

#include <utility>

namespace headrace::cuda {
namespace {

std::size_t bytes_in(const std::map<const void*, Buffer>& blocks) {
  std::size_t bytes = 0;
  for (const auto& [address, block] : blocks) bytes += block.size();
  return bytes;
}

}  // namespace

const Buffer* Recycler::find_idle(std::size_t size, Location location) const {
  const Buffer* smallest = nullptr;
  for (const auto& [address, block] : idle_) {
    if (block.location().device != location.device || block.location().kind != location.kind) {
      continue;
    }
    if (block.size() >= size) return &block;
    if (smallest == nullptr || block.size() < smallest->size()) smallest = &block;
  }
  return smallest;
}

void* Recycler::allocate(std::size_t size, Location location) {
  Buffer block;
  {
    const std::scoped_lock lock{mutex_};
    if (const Buffer* idle = find_idle(size, location))
      block = std::move(idle_.extract(idle->data()).mapped());
  }
  if (block.size() < size) {
    block = {};  // A block that is too small is freed before its replacement is allocated.
    block = Buffer{size, location.device, {.kind = location.kind}};
  }
  void* const memory = block.data();
  const std::scoped_lock lock{mutex_};
  lent_.emplace(memory, std::move(block));
  return memory;
}

void Recycler::deallocate(void* pointer, std::size_t /*size*/, Location /*location*/) noexcept {
  Blocks::node_type block;
  const std::scoped_lock lock{mutex_};
  block = lent_.extract(pointer);
  if (idle_.size() < most_idle_) idle_.insert(std::move(block));
}

bool Recycler::make_room(std::size_t size, Location location, std::size_t limit) {
  Blocks freed;
  const std::scoped_lock lock{mutex_};
  const std::size_t lent = bytes_in(lent_);
  if (lent + size > limit) return false;
  const Buffer* const idle = find_idle(size, location);
  const std::size_t added = idle != nullptr && idle->size() >= size ? 0 : size;
  if (lent + bytes_in(idle_) + added > limit) freed.swap(idle_);
  return true;
}

std::size_t Recycler::size() {
  const std::scoped_lock lock{mutex_};
  return bytes_in(lent_) + bytes_in(idle_);
}

void Recycler::trim() noexcept {
  Blocks freed;
  const std::scoped_lock lock{mutex_};
  freed.swap(idle_);
}

void Recycler::close() noexcept {
  Blocks freed;
  const std::scoped_lock lock{mutex_};
  most_idle_ = 0;
  freed.swap(idle_);
}

}  // namespace headrace::cuda
