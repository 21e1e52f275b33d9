// What lies between a drive and a GPU: the IOMMU, bridges, links and NUMA nodes.

#include <algorithm>

#include "doctor/rules/rules.hpp"

namespace headrace::cli::doctor {
namespace {

using Devices = std::vector<const PciDevice*>;

/// From the nearest to the farthest.
enum class Distance { same_switch, same_root, other_root, other_node };

Distance distance(const PciDevice& one, const PciDevice& other) {
  if (one.root == other.root) {
    // Only a switch can hang two devices under one root port.
    return one.chain.front() == other.chain.front() ? Distance::same_switch : Distance::same_root;
  }
  const bool are_apart = one.numa_node && other.numa_node && one.numa_node != other.numa_node;
  return are_apart ? Distance::other_node : Distance::other_root;
}

std::string_view describe_distance(Distance distance) noexcept {
  switch (distance) {
    case Distance::same_switch: return "under one PCIe switch";
    case Distance::same_root: return "under one root complex";
    case Distance::other_root: return "under different root complexes";
    case Distance::other_node: break;
  }
  return "on different NUMA nodes";
}

/// In one direction, without the line code but with the packet headers.
double bytes_per_second(Link link) noexcept {
  const double payload = link.speed < 8 ? 8.0 / 10 : 128.0 / 130;
  return link.speed * 1e9 * payload * link.width / 8;
}

const std::string& address_of(const PciDevice& device) { return device.chain.back(); }

Devices drives_of(const PathAndGpu& pair) {
  Devices devices;
  if (!pair.place.volume) return devices;
  for (const Drive& drive : pair.place.volume->drives) {
    const PciDevice* const device = pair.facts.device_at(drive.address);
    if (device != nullptr && device->kind == "nvme") devices.push_back(device);
  }
  return devices;
}

Finding check_iommu(const PathAndGpu& pair, const Devices& ends) {
  const Check check{"iommu", pair.subject()};
  Names states;
  for (const PciDevice* device : ends) {
    const std::string file = "/sys/bus/pci/devices/" + address_of(*device) + "/iommu_group/type";
    if (device->iommu.empty()) return check.unseen("the IOMMU's mode", file);
    if (device->iommu.starts_with("DMA") && pair.facts.kernel.is_x86) {
      return check.warn(
          "The IOMMU translates addresses, which slows GDS and can make writes across the root "
          "complex fail with -5",
          fmt::format("{} is {}", file, device->iommu), fixes::iommu);
    }
    states.push_back(fmt::format("{} for {}", device->iommu, address_of(*device)));
  }
  return check.ok("The IOMMU does not hinder GDS", "it is " + join(states, ", "));
}

Finding check_acs(const PathAndGpu& pair, const Devices& ends) {
  const Check check{"acs", pair.subject()};
  const auto& listed = pair.facts.nvidia_fs.acs_bridges;
  if (!listed) {
    return check.unknown("Cannot see whether ACS redirects peer traffic",
                         "only root, or /proc/driver/nvidia-fs/bridges, can show it",
                         "sudo lspci -vvv | grep -E '^[0-9a-f]|ACSCtl'");
  }
  Names bridges;
  for (const PciDevice* device : ends) {
    for (const std::string& bridge : device->chain) {
      if (has(*listed, bridge) && !has(bridges, bridge)) bridges.push_back(bridge);
    }
  }
  if (bridges.empty()) {
    return check.ok("ACS is off between the drive and the GPU",
                    "/proc/driver/nvidia-fs/bridges lists none of its bridges");
  }
  return check.warn(
      "ACS may send peer traffic through the root complex, which is slower",
      "/proc/driver/nvidia-fs/bridges lists " + join(bridges, ", "),
      fmt::format("# Turn ACS off in firmware. This does it until the next boot, and\n"
                  "# weakens the isolation between devices:\n"
                  "for bridge in {}; do sudo setpci -s $bridge ECAP_ACS+6.w=0; done",
                  join(bridges, " ")));
}

Distance farthest(const PciDevice& gpu, const Devices& drives) {
  Distance worst = Distance::same_switch;
  for (const PciDevice* drive : drives) worst = std::max(worst, distance(gpu, *drive));
  return worst;
}

Finding check_distance(const PathAndGpu& pair, const PciDevice& gpu, const Devices& drives) {
  const Check check{"distance", pair.subject()};
  const Distance own = farthest(gpu, drives);
  Names addresses;
  for (const PciDevice* drive : drives) addresses.push_back(address_of(*drive));
  const std::string summary = fmt::format("The drive and the GPU are {}", describe_distance(own));
  const std::string evidence =
      fmt::format("the GPU is {}, the data on {}", address_of(gpu), join(addresses, ", "));
  const Gpu* nearest = pair.gpu;
  Distance least = own;
  for (const Gpu& other : pair.facts.gpus) {
    const PciDevice* const device = pair.facts.device_at(other.address);
    if (device == nullptr || farthest(*device, drives) >= least) continue;
    least = farthest(*device, drives);
    nearest = &other;
  }
  if (nearest != pair.gpu) {
    return check.ok(fmt::format("{}; {} is nearer", summary, nearest->id), evidence);
  }
  if (own != Distance::other_node) return check.ok(summary, evidence);
  return check.warn(summary + ", and no GPU is nearer", evidence,
                    "# Move the drive to a slot of the GPU's socket.\nlspci -tv");
}

/// A link joins a device to the port above it. Inside a switch there is none, hence the steps of 2.
Finding check_links(const Facts& facts, const PciDevice& end, const Gpu* gpu) {
  const Check check{"link", gpu != nullptr ? gpu->id : address_of(end)};
  Names seen;
  for (std::size_t depth = end.chain.size(); depth > 0; depth -= std::min<std::size_t>(depth, 2)) {
    const PciDevice* const lower = facts.device_at(end.chain[depth - 1]);
    const PciDevice* const upper = depth > 1 ? facts.device_at(end.chain[depth - 2]) : nullptr;
    if (lower == nullptr || !lower->link.is_known() || !lower->best_link.is_known()) continue;
    Link link = lower->link;
    Link best = lower->best_link;
    if (upper != nullptr && upper->best_link.is_known()) {
      best.speed = std::min(best.speed, upper->best_link.speed);
      if (lower != &end) best.width = std::min(best.width, upper->best_link.width);
    }
    const bool is_gpus = gpu != nullptr && lower == &end;
    const bool is_idle = is_gpus && !gpu->busy_link_speed;
    if (is_gpus) link.speed = gpu->busy_link_speed.value_or(link.speed);
    seen.push_back(fmt::format("{} runs at {}{}", address_of(*lower), describe(link),
                               is_idle ? " when idle" : ""));
    if (link.width < best.width || (link.speed < best.speed && !is_idle)) {
      return check.warn("A PCIe link is slower than it could be",
                        fmt::format("{}, but supports {}", seen.back(), describe(best)),
                        fmt::format("# Reseat the card, or move it to a better slot.\n"
                                    "sudo lspci -vv -s {} | grep Lnk",
                                    address_of(*lower)));
    }
  }
  if (!seen.empty())
    return check.ok("The PCIe links run at full speed and width", join(seen, "; "));
  return check.unseen("the PCIe link",
                      "/sys/bus/pci/devices/" + address_of(end) + "/current_link_speed");
}

Finding check_numa(const Gpu& gpu, const PciDevice& device) {
  const Check check{"numa", gpu.id};
  if (!device.numa_node || device.cpus.empty()) {
    return check.unknown("Cannot see the GPU's NUMA node",
                         "its numa_node is -1 or unreadable, as is usual with one socket or in a "
                         "virtual machine",
                         "lscpu | grep NUMA");
  }
  return check.ok(fmt::format("The GPU is on NUMA node {}", *device.numa_node),
                  "its CPUs are " + device.cpus);
}

void check_drive_bandwidth(const PathAndGpu& pair, const PciDevice& gpu, const Devices& drives,
                           Findings& advice) {
  double from_drives = 0;
  for (const PciDevice* drive : drives) {
    if (!drive->link.is_known()) return;
    from_drives += bytes_per_second(drive->link);
  }
  if (!gpu.best_link.is_known()) return;
  const double to_gpu = bytes_per_second(gpu.best_link);
  advice.push_back(Check{"ceiling", pair.subject()}.ok(
      from_drives < to_gpu / 2
          ? "The drive is the bottleneck: GDS saves CPU time here, but will be no faster than "
            "staging"
          : "The drives can use much of the GPU's PCIe bandwidth, so GDS can raise throughput",
      fmt::format("the drives' links carry {:.1f} GB/s at most, and the GPU's {:.1f} GB/s",
                  from_drives / 1e9, to_gpu / 1e9),
      "headrace bench " + shell_quote(pair.place.path)));
}

Finding not_on_the_bus(const char* id, const Gpu& gpu) {
  return Check{id, gpu.id}.unseen("the GPU on the PCI bus", "/sys/bus/pci/devices/" + gpu.address);
}

/// "NVLink: 18 to NVSwitch".
std::string describe_nvlinks(const Facts& facts, const Gpu& gpu) {
  std::map<std::string, unsigned> counts;
  for (const std::string& end : gpu.nvlinks) {
    const auto peer = std::ranges::find(facts.gpus, end, &Gpu::address);
    ++counts[peer != facts.gpus.end() ? peer->id : end];
  }
  Names parts;
  for (const auto& [end, count] : counts) parts.push_back(fmt::format("{} to {}", count, end));
  return parts.empty() ? "" : ", NVLink: " + join(parts, ", ");
}

std::string describe_gpu(const Facts& facts, const Gpu& gpu) {
  return fmt::format("{}{}{}", gpu.id == gpu.address ? "" : gpu.id + ", ", gpu.name,
                     describe_nvlinks(facts, gpu));
}

std::string describe_device(const Facts& facts, const PciDevice& device) {
  const std::string& address = device.chain.back();
  Names parts{device.kind};
  Link link = device.link;
  const auto gpu = std::ranges::find(facts.gpus, address, &Gpu::address);
  if (gpu != facts.gpus.end()) link.speed = gpu->busy_link_speed.value_or(link.speed);
  if (link.is_known()) parts.push_back(describe(link));
  if (gpu != facts.gpus.end()) parts.push_back(describe_gpu(facts, *gpu));
  for (const Place& place : facts.places) {
    if (place.volume && std::ranges::count(place.volume->drives, address, &Drive::address) > 0) {
      parts.push_back("holds " + base::quote(place.path));
    }
  }
  return fmt::format("{}{}  {}", std::string(2 * device.chain.size(), ' '), address,
                     join(parts, ", "));
}

}  // namespace

void check_pcie_links(const PathAndGpu& pair, Findings& advice) {
  const PciDevice* const gpu = pair.facts.device_at(pair.gpu->address);
  if (gpu == nullptr) return advice.push_back(not_on_the_bus("link", *pair.gpu));
  advice.insert(advice.end(),
                {check_links(pair.facts, *gpu, pair.gpu), check_numa(*pair.gpu, *gpu)});
  const Devices drives = drives_of(pair);
  for (const PciDevice* drive : drives) advice.push_back(check_links(pair.facts, *drive, nullptr));
  if (!drives.empty()) advice.push_back(check_distance(pair, *gpu, drives));
}

void check_peer_traffic(const PathAndGpu& pair, Findings& advice) {
  const PciDevice* const gpu = pair.facts.device_at(pair.gpu->address);
  if (gpu == nullptr) return advice.push_back(not_on_the_bus("iommu", *pair.gpu));
  const Devices drives = drives_of(pair);
  Devices ends{gpu};
  ends.insert(ends.end(), drives.begin(), drives.end());
  advice.insert(advice.end(), {check_iommu(pair, ends), check_acs(pair, ends)});
  if (!drives.empty()) check_drive_bandwidth(pair, *gpu, drives, advice);
}

std::string describe(Link link) { return fmt::format("{:g} GT/s x{}", link.speed, link.width); }

Names draw_topology(const Facts& facts) {
  std::map<std::string, const PciDevice*> in_order;  // Each bridge comes before what it leads to.
  for (const auto& [address, device] : facts.pci) {
    in_order[device.root + "/" + join(device.chain, "/")] = &device;
  }
  Names lines;
  const std::string* root = nullptr;
  for (const auto& [order, device] : in_order) {
    if (root == nullptr || *root != device->root) {
      root = &device->root;
      lines.push_back(
          fmt::format("{}  NUMA node {}{}", root->empty() ? "pci" : *root,
                      device->numa_node ? std::to_string(*device->numa_node) : "unknown",
                      device->cpus.empty() ? "" : ", CPUs " + device->cpus));
    }
    lines.push_back(describe_device(facts, *device));
  }
  for (const Gpu& gpu : facts.gpus) {
    if (facts.device_at(gpu.address) != nullptr) continue;
    lines.push_back(fmt::format("{}  gpu, {}", gpu.address, describe_gpu(facts, gpu)));
  }
  for (std::string& line : lines) line = base::printable(line);
  return lines;
}

}  // namespace headrace::cli::doctor
