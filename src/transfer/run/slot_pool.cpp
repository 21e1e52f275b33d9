#include "transfer/run/slot_pool.hpp"

#include <algorithm>
#include <functional>
#include <new>

#include "cuda/ordering.hpp"

namespace headrace::transfer {
namespace {

constexpr std::size_t slots_per_block = 8;

}  // namespace

SlotPool::SlotPool(const EngineSettings& settings)
    : settings_{&settings},
      blocks_(base::divide_up(settings.budget.queued_slots, slots_per_block)) {
  for (std::size_t slot = settings.budget.queued_slots; slot-- > 0;) free_slots_.push_back(slot);
}

std::unique_ptr<SlotPool::Lease> SlotPool::lease(StreamView stream, std::size_t wanted) {
  auto lease = std::make_unique<Lease>(*this, cuda::stream_id(stream));
  const std::scoped_lock allocating{allocating_};
  if (!flag_memory_) {
    flag_memory_ = {settings_->budget.task_size / 8,
                    {MemoryKind::mapped, stream.device()},
                    settings_->options.allocator};
    const std::scoped_lock lock{mutex_};
    for (auto rest = flag_memory_.span(); !rest.empty(); rest = rest.subspan(sizeof(Flags))) {
      free_flags_.push_back(new (rest.data()) Flags{});
    }
  }
  for (const std::size_t index : reserve(*lease, wanted)) {
    lease->slots_.push_back(slot_at(index, stream.device()));
  }
  if (lease->flags_ == nullptr || (wanted > 0 && lease->slots_.empty())) return nullptr;
  return lease;
}

std::vector<std::size_t> SlotPool::reserve(Lease& lease, std::size_t wanted) {
  const std::scoped_lock lock{mutex_};
  if (free_flags_.empty()) return {};
  StreamSlots& share = shares_[lease.stream_];
  ++share.leases;
  lease.queuing_ = &share.queuing;
  lease.flags_ = new (free_flags_.back()) Flags{};
  free_flags_.pop_back();
  // A lone stream may take half of the slots. Any other takes no more than it leaves, so that later
  // streams find some too.
  const std::size_t assured = shares_.size() == 1 ? settings_->budget.queued_slots / 2 : 0;
  while (share.slots.size() < std::min(wanted, std::max(assured, free_slots_.size()))) {
    share.slots.push_back(free_slots_.back());
    free_slots_.pop_back();
  }
  std::vector<std::size_t> slots = share.slots;
  slots.resize(std::min(wanted, slots.size()));
  return slots;
}

SlotPool::QueueSlot SlotPool::slot_at(std::size_t index, Device device) {
  const Budget& budget = settings_->budget;
  const std::size_t block = index / slots_per_block;
  if (!blocks_[block]) {
    const std::size_t slots =
        std::min(slots_per_block, budget.queued_slots - (block * slots_per_block));
    blocks_[block] = {
        slots * budget.task_size, {MemoryKind::mapped, device}, settings_->options.allocator};
  }
  return {.memory = &blocks_[block].span()[index % slots_per_block * budget.task_size],
          .block = block};
}

SlotPool::Lease::~Lease() {
  if (flags_ == nullptr) return;
  const std::scoped_lock lock{pool_->mutex_};
  pool_->free_flags_.push_back(flags_);
  const auto share = pool_->shares_.find(stream_);
  if (--share->second.leases > 0) return;
  auto& free = pool_->free_slots_;
  free.insert(free.end(), share->second.slots.begin(), share->second.slots.end());
  std::ranges::sort(free, std::greater{});
  pool_->shares_.erase(share);
}

}  // namespace headrace::transfer
