#include "doctor/live/nvml.hpp"

#include <array>
#include <cstdint>

#include <fmt/core.h>

#include "base/shared_library.hpp"
#include "doctor/words.hpp"

namespace headrace::diagnose {
namespace {

// NVML's header is not among those that the build fetches, and these layouts are part of its ABI.
struct Bar1Memory {
  std::uint64_t total, free, used;
};

struct PciInfo {
  std::array<char, 16> short_address;
  unsigned domain, bus, device, device_id, subsystem_id;
  std::array<char, 32> address;
};

/// The one way into libnvidia-ml. Each call gives 0 for success.
struct Nvml {
  base::SharedLibrary library{"libnvidia-ml.so.1"};

  int (*init)() = library.required("nvmlInit_v2");
  int (*find)(const char*, void**) = library.required("nvmlDeviceGetHandleByPciBusId_v2");
  int (*bar1)(void*, Bar1Memory*) = library.required("nvmlDeviceGetBAR1MemoryInfo");
  int (*link_state)(void*, unsigned, int*) = library.required("nvmlDeviceGetNvLinkState");
  int (*peer_type)(void*, unsigned, int*) = library.required("nvmlDeviceGetNvLinkRemoteDeviceType");
  int (*peer)(void*, unsigned, PciInfo*) = library.required("nvmlDeviceGetNvLinkRemotePciInfo_v2");
};

std::string far_end(const Nvml& nvml, void* gpu, unsigned link) {
  constexpr int a_switch = 2;
  if (int type = 0; nvml.peer_type(gpu, link, &type) == 0 && type == a_switch) return "NVSwitch";
  PciInfo peer{};
  // A peer outside a virtual machine has an address of all ones.
  if (nvml.peer(gpu, link, &peer) != 0 || peer.domain == ~0U) return "unknown";
  return fmt::format("{:04x}:{:02x}:{:02x}.0", peer.domain, peer.bus, peer.device);
}

}  // namespace

void ask_nvml(std::span<const std::string> addresses, const Tell& tell) {
  constexpr unsigned most_links = 36;
  const Nvml nvml;
  if (!nvml.library.problem().empty() || nvml.init() != 0) return;
  for (std::size_t index = 0; index < addresses.size(); ++index) {
    void* gpu = nullptr;
    if (nvml.find(addresses[index].c_str(), &gpu) != 0) continue;
    if (Bar1Memory memory{}; nvml.bar1(gpu, &memory) == 0) {
      tell(fmt::format("gpu.{}.bar1_used", index), std::to_string(memory.used));
    }
    Names peers;
    for (unsigned link = 0; link < most_links; ++link) {
      int is_active = 0;
      if (nvml.link_state(gpu, link, &is_active) == 0 && is_active == 1) {
        peers.push_back(far_end(nvml, gpu, link));
      }
    }
    tell(fmt::format("gpu.{}.nvlinks", index), join(peers, " "));
  }
}

}  // namespace headrace::diagnose
