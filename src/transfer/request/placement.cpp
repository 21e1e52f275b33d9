#include "transfer/request/placement.hpp"

#include <algorithm>
#include <limits>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/mapping.hpp"

namespace headrace::transfer {
namespace {

Error refusal(Direction direction, const std::byte* memory, ErrorCode code, std::string cause,
              std::string hint) {
  return Error{{.code = code,
                .operation = fmt::format("{} the memory at {:#x}",
                                         direction == Direction::read ? "read into" : "write from",
                                         base::address_of(memory)),
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

}  // namespace

const Placement::Known& Placement::look_up(const std::byte* memory, Direction direction) {
  const std::uintptr_t address = base::address_of(memory);
  const auto after = known_.upper_bound(address);
  if (after != known_.end() && after->second.allocation.start <= address) return after->second;

  cuda::Allocation allocation = cuda::allocation_to_use(memory);
  const Location location = allocation.location;
  const bool is_host = cuda::is_host_memory(location.kind);
  const Device device = is_host ? Device::host() : location.device;
  if (!known_.empty() && device != target_) {
    throw refusal(direction, memory, ErrorCode::invalid_argument,
                  fmt::format("it is on {}, but other memory of this call is on {}",
                              to_string(device), to_string(target_)),
                  "Make one call for each device");
  }
  target_ = device;
  if (user_.is_host()) user_ = location.device;
  is_plain_ = is_plain_ && location.kind == MemoryKind::device;
  if (location.kind == MemoryKind::pageable) {
    // GPU memory is reserved in whole huge pages, so none lies in this one.
    allocation.start = base::align_down(address, base::huge_page_size);
    allocation.size = base::huge_page_size;
  }
  const auto number = static_cast<std::uint32_t>(is_host ? 0 : known_.size() + 1);
  return known_.insert_or_assign(allocation.start + allocation.size, Known{allocation, number})
      .first->second;
}

std::uint32_t Placement::add(const std::byte* memory, std::uint64_t size, Direction direction) {
  if (size == 0) return 0;
  const std::uintptr_t address = base::address_of(memory);
  constexpr std::uint64_t address_limit = std::numeric_limits<std::ptrdiff_t>::max();
  if (memory == nullptr || size > address_limit - std::min(address, address_limit)) {
    throw refusal(direction, memory, ErrorCode::invalid_argument,
                  memory == nullptr ? "the pointer is null" : "the range leaves the address space",
                  "Check the pointer, the length and the stride");
  }
  const auto& [allocation, number] = look_up(memory, direction);
  const std::uint64_t room = allocation.start + allocation.size - address;
  if (allocation.location.kind != MemoryKind::pageable && size > room) {
    throw refusal(
        direction, memory, ErrorCode::out_of_range,
        fmt::format("the range has {} bytes, but its allocation only {} from there", size, room),
        "Give a larger buffer");
  }
  return number;
}

}  // namespace headrace::transfer
