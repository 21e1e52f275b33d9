#include "platform/topology.hpp"

#include <sched.h>

#include <array>
#include <string>

#include <fmt/core.h>

#include "base/size.hpp"
#include "base/text.hpp"

namespace headrace::platform {
namespace {

// One cpu_set_t holds 1,024 CPUs; the kernel may be built for 8,192.
using CpuMask = std::array<cpu_set_t, 8>;
constexpr unsigned mask_cpus = sizeof(CpuMask) * 8;

/// Whether a list such as "0-15,32-47" holds `cpu`.
bool list_holds(std::string_view list, unsigned cpu) {
  for (const std::string_view range : base::split(list, ',')) {
    const auto ends = base::split(range, '-');
    if (ends.empty()) continue;
    const auto first = base::parse_integer<unsigned>(ends.front());
    const auto last = base::parse_integer<unsigned>(ends.back());
    if (first && last && *first <= cpu && cpu <= *last) return true;
  }
  return false;
}

}  // namespace

std::vector<unsigned> allowed_cpus() {
  CpuMask mask{};
  std::vector<unsigned> cpus;
  if (::sched_getaffinity(0, sizeof mask, mask.data()) != 0) return cpus;
  for (unsigned cpu = 0; cpu < mask_cpus; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof mask, mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

std::vector<unsigned> cpus_near(const SystemFiles& system, std::string_view address,
                                std::span<const unsigned> allowed) {
  const std::string list =
      system.read(fmt::format("/sys/bus/pci/devices/{}/local_cpulist", base::lower_case(address)));
  std::vector<unsigned> near;
  for (const unsigned cpu : allowed) {
    if (list_holds(list, cpu)) near.push_back(cpu);
  }
  return near;
}

void run_on(std::span<const unsigned> cpus) noexcept {
  CpuMask mask{};
  for (const unsigned cpu : cpus) CPU_SET_S(cpu, sizeof mask, mask.data());
  ::sched_setaffinity(0, sizeof mask, mask.data());
}

}  // namespace headrace::platform
