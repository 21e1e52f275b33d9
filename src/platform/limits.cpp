#include "platform/limits.hpp"

#include <sched.h>

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include <fmt/core.h>

#include "base/size.hpp"
#include "base/text.hpp"

namespace headrace::platform {
namespace {

using Number = std::optional<std::uint64_t>;

Number least(Number left, Number right) {
  if (left && right) return std::min(*left, *right);
  return left ? left : right;
}

Number number_in(const SystemFiles& system, const std::string& path) {
  return base::parse_integer<std::uint64_t>(system.read(path));
}

/// The number behind `key` in lines of "key number".
Number field(std::string_view text, std::string_view key) {
  for (const std::string_view line : base::split(text, '\n')) {
    const auto words = base::split(line, ' ');
    if (words.size() >= 2 && words[0] == key) return base::parse_integer<std::uint64_t>(words[1]);
  }
  return std::nullopt;
}

/// The folders of this process's cgroup and of its ancestors, in version 2 and in version 1. A
/// container shows only some of them, so the rest are simply not there to read.
std::vector<std::string> cgroup_folders(const SystemFiles& system, std::string_view controller) {
  std::vector<std::string> folders;
  const std::string memberships = system.read("/proc/self/cgroup");
  for (const std::string_view line : base::split(memberships, '\n')) {
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (first == std::string_view::npos || second == std::string_view::npos) continue;
    const auto controllers = base::split(line.substr(first + 1, second - first - 1), ',');
    std::string folder = "/sys/fs/cgroup";
    if (!controllers.empty()) {
      if (std::ranges::find(controllers, controller) == controllers.end()) continue;
      folder += fmt::format("/{}", controller);
    }
    folders.push_back(folder);
    for (const std::string_view name : base::split(line.substr(second + 1), '/')) {
      folders.push_back(fmt::format("{}/{}", folders.back(), name));
    }
  }
  return folders;
}

Number cpu_quota_of(const SystemFiles& system, const std::string& folder) {
  Number quota = number_in(system, folder + "/cpu.cfs_quota_us");
  Number period = number_in(system, folder + "/cpu.cfs_period_us");
  const std::string both = system.read(folder + "/cpu.max");
  if (const auto words = base::split(both, ' '); words.size() == 2) {
    quota = base::parse_integer<std::uint64_t>(words[0]);
    period = base::parse_integer<std::uint64_t>(words[1]);
  }
  if (!quota || !period || *period == 0) return std::nullopt;
  return base::divide_up(*quota, *period);
}

Number memory_left_in(const SystemFiles& system, const std::string& folder) {
  const auto number = [&](const char* name) { return number_in(system, folder + name); };
  const Number limit =
      least(least(number("/memory.max"), number("/memory.high")), number("/memory.limit_in_bytes"));
  if (!limit) return std::nullopt;
  const std::uint64_t used =
      least(number("/memory.current"), number("/memory.usage_in_bytes")).value_or(0);
  const std::string statistics = system.read(folder + "/memory.stat");
  std::uint64_t cache = 0;
  for (const std::string list : {"active_file", "inactive_file"}) {
    cache += field(statistics, "total_" + list).value_or(field(statistics, list).value_or(0));
  }
  return *limit - std::min(*limit, used - std::min(used, cache));
}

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

std::optional<unsigned> cpu_quota(const SystemFiles& system) {
  Number quota;
  for (const auto& folder : cgroup_folders(system, "cpu")) {
    quota = least(quota, cpu_quota_of(system, folder));
  }
  if (!quota) return std::nullopt;
  return static_cast<unsigned>(std::clamp<std::uint64_t>(*quota, 1, 1U << 20));
}

unsigned usable_cpus(const SystemFiles& system) {
  const auto allowed = static_cast<unsigned>(std::max<std::size_t>(allowed_cpus().size(), 1));
  return std::min(allowed, cpu_quota(system).value_or(allowed));
}

std::optional<std::uint64_t> available_memory(const SystemFiles& system) {
  Number available = field(system.read("/proc/meminfo"), "MemAvailable:");
  if (available) *available *= base::kib;
  for (const auto& folder : cgroup_folders(system, "memory")) {
    available = least(available, memory_left_in(system, folder));
  }
  return available;
}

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
