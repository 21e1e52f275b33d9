#include "arrays/recycler.hpp"

#include <utility>

namespace headrace::compute {

Recycler::Blocks::node_type Recycler::take_idle(std::size_t size, Location location) {
  const std::scoped_lock lock{mutex_};
  const Buffer* found = nullptr;
  for (const auto& [address, block] : idle_) {
    if (block.location().device != location.device || block.location().kind != location.kind) {
      continue;
    }
    if (block.size() >= size) return idle_.extract(address);
    if (found == nullptr || block.size() < found->size()) found = &block;
  }
  return found == nullptr ? Blocks::node_type{} : idle_.extract(found->data());
}

void* Recycler::allocate(std::size_t size, Location location) {
  Buffer block;
  if (auto idle = take_idle(size, location); idle && idle.mapped().size() >= size) {
    block = std::move(idle.mapped());
  }
  if (block.size() == 0) block = Buffer{size, location.device, {.kind = location.kind}};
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

void Recycler::close() noexcept {
  Blocks blocks;
  const std::scoped_lock lock{mutex_};
  most_idle_ = 0;
  blocks.swap(idle_);
}

}  // namespace headrace::compute
