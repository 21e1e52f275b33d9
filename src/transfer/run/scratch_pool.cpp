#include "transfer/run/scratch_pool.hpp"

namespace headrace::transfer {

ScratchPool::Lease& ScratchPool::Lease::operator=(Lease&& other) noexcept {
  Lease{std::move(other)}.swap(*this);
  return *this;
}

ScratchPool::Lease::~Lease() {
  if (owner_ == nullptr) return;
  const std::scoped_lock lock{owner_->mutex};
  owner_->idle.push_back(memory_);
  owner_->kept -= is_kept_ ? 1 : 0;
}

void ScratchPool::Lease::swap(Lease& other) noexcept {
  std::swap(owner_, other.owner_);
  std::swap(memory_, other.memory_);
  std::swap(is_kept_, other.is_kept_);
}

bool ScratchPool::Lease::try_keep() noexcept {
  const std::scoped_lock lock{owner_->mutex};
  if (!is_kept_ && owner_->kept < most_kept) {
    ++owner_->kept;
    is_kept_ = true;
  }
  return is_kept_;
}

// An allocation takes about as long whatever its size, so eight tasks share one.
ScratchPool::Lease ScratchPool::lend_scratch(Device device) {
  return lend({MemoryKind::device, device}, settings_->budget.task_size, 8);
}

ScratchPool::Lease ScratchPool::lend_arguments(Device device) {
  return lend({MemoryKind::mapped, device}, settings_->budget.arguments_size(), 1);
}

ScratchPool::Lease ScratchPool::lend(Location location, std::size_t size,
                                     std::size_t count_at_once) {
  Buffers& buffers = [&]() -> Buffers& {
    const std::scoped_lock lock{mutex_};
    return buffers_[{location.device, location.kind}];
  }();
  const std::scoped_lock lock{buffers.mutex};
  if (buffers.idle.empty()) {
    // The list has room for every buffer, so that the end of a lease cannot fail.
    buffers.idle.reserve((buffers.allocations.size() + 1) * count_at_once);
    const std::span memory =
        buffers.allocations
            .emplace_back(size * count_at_once, location, settings_->options.allocator)
            .span();
    for (std::size_t i = 0; i < count_at_once; ++i) {
      buffers.idle.push_back(memory.subspan(i * size, size));
    }
  }
  Lease lease{buffers, buffers.idle.back()};
  buffers.idle.pop_back();
  return lease;
}

}  // namespace headrace::transfer
