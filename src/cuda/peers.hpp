#pragma once

#include <optional>
#include <string>
#include <string_view>

#include <headrace/device.hpp>

// Which GPUs reach one another's memory.
namespace headrace::cuda {

/// How a copy gets from one memory to another.
enum class Crossing {
  local,    ///< Within one GPU, or within the host.
  peer,     ///< From GPU to GPU, over NVLink or PCIe.
  relayed,  ///< Through pinned host memory.
};

/// Its name among a report's routes.
[[nodiscard]] constexpr std::string_view to_string(Crossing crossing) noexcept {
  if (crossing == Crossing::local) return "local";
  return crossing == Crossing::peer ? "peer" : "relayed";
}

/// For a copy that `mover` makes to or from `memory`, which is on `holder`. Where two GPUs can be
/// peers and a trial copy arrives, it turns that on for the life of the process.
[[nodiscard]] Crossing crossing_between(Device mover, Device holder, const void* memory);

/// A report's note on a crossing between two GPUs that had to be relayed.
[[nodiscard]] std::optional<std::string> note_on(Crossing crossing, Device mover, Device holder);

/// Whether `gpu` may read and write `memory` in place. Peer access does not extend to pools and
/// to virtual memory, whose owners grant it themselves.
[[nodiscard]] bool has_access(Device gpu, const void* memory);

/// Whether bytes that `from` copies to `to`, and back, arrive as they were.
[[nodiscard]] bool copies_arrive(Device from, Device to);

}  // namespace headrace::cuda
