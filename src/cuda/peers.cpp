#include "cuda/peers.hpp"

#include <algorithm>
#include <cstddef>
#include <map>
#include <mutex>
#include <random>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include <headrace/buffer.hpp>

#include "cuda/context.hpp"

namespace headrace::cuda {
namespace {

enum class Link { working, absent, broken };

/// A driver may offer peer access that does not work on the machine, as behind an IOMMU that
/// translates PCIe addresses. Copies then succeed, and deliver nothing.
Link connect(Device from, Device to) {
  CUcontext peer = nullptr;
  check(ContextScope(to)->context_current(&peer), "enable peer access");
  const ContextScope cuda{from};
  const CUresult result = cuda->context_enable_peer(peer, 0);
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) {
    return Link::absent;
  }
  // With the access left on, the program's own copies would be damaged too.
  const auto undo = [&] {
    if (result == CUDA_SUCCESS) cuda->context_disable_peer(peer);
  };
  try {
    if (copies_arrive(from, to)) return Link::working;
  } catch (...) {
    undo();
    throw;
  }
  undo();
  return Link::broken;
}

Link link_between(Device from, Device to) {
  struct Known {
    std::mutex mutex;
    std::map<std::pair<Device, Device>, Link> links;
  };
  static auto* const known = new Known;  // Other threads may still ask while the process exits.
  const std::scoped_lock lock{known->mutex};
  const auto found = known->links.find({from, to});
  if (found != known->links.end()) return found->second;
  return known->links.emplace(std::pair{from, to}, connect(from, to)).first->second;
}

const char* why_relayed(Link link) {
  if (link == Link::absent) return "they cannot be peers";
  if (link == Link::working) return "the memory's allocator grants no peer access";
  return "a trial copy between the peers arrived damaged, so check the IOMMU and PCIe ACS";
}

}  // namespace

bool has_access(Device gpu, const void* memory) {
  unsigned long long flags = 0;
  const ContextScope cuda{gpu};
  return cuda->pointer_attribute(&flags, CU_POINTER_ATTRIBUTE_ACCESS_FLAGS,
                                 device_pointer(memory)) == CUDA_SUCCESS &&
         flags == CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE;
}

bool copies_arrive(Device from, Device to) {
  constexpr std::size_t size = 256 * base::kib;
  std::vector<std::byte> sent(size);
  std::vector<std::byte> arrived(size);
  std::minstd_rand random{std::random_device{}()};  // New memory may hold an earlier trial's bytes.
  Buffer near{size, from};
  Buffer far{size, to};
  const Stream mover{from};
  const Stream holder{to};
  const auto move = [](std::span<std::byte> place, std::span<const std::byte> bytes,
                       StreamView stream) {
    copy(place, bytes, stream);
    stream.synchronize();
  };
  const auto arrives = [&](Buffer& origin, StreamView at_origin, Buffer& end, StreamView at_end) {
    std::ranges::generate(sent, [&] { return static_cast<std::byte>(random() >> 8U); });
    move(origin, sent, at_origin);
    move(end, origin, mover);
    move(arrived, end, at_end);
    return arrived == sent;
  };
  return arrives(near, mover, far, holder) && arrives(far, holder, near, mover);
}

Crossing crossing_between(Device mover, Device holder, const void* memory) {
  if (mover == holder) return Crossing::local;
  if (mover.is_host() || holder.is_host()) return Crossing::relayed;
  const bool is_direct = link_between(mover, holder) == Link::working && has_access(mover, memory);
  return is_direct ? Crossing::peer : Crossing::relayed;
}

std::optional<std::string> note_on(Crossing crossing, Device mover, Device holder) {
  if (crossing != Crossing::relayed || mover.is_host() || holder.is_host()) return std::nullopt;
  return fmt::format("copies between {} and {} went through the host: {}",
                     to_string(std::min(mover, holder)), to_string(std::max(mover, holder)),
                     why_relayed(link_between(mover, holder)));
}

}  // namespace headrace::cuda
