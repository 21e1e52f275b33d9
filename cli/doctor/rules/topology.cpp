#include "doctor/rules/topology.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "base/text.hpp"

namespace headrace::diagnose {
namespace {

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

Distance distance(const PciDevice& one, const PciDevice& other) {
  if (one.root == other.root) {
    // Only a switch can hang two devices under one root port.
    return one.chain.front() == other.chain.front() ? Distance::same_switch : Distance::same_root;
  }
  const bool are_apart = one.numa_node && other.numa_node && one.numa_node != other.numa_node;
  return are_apart ? Distance::other_node : Distance::other_root;
}

std::string_view describe(Distance distance) noexcept {
  switch (distance) {
    case Distance::same_switch: return "under one PCIe switch";
    case Distance::same_root: return "under one root complex";
    case Distance::other_root: return "under different root complexes";
    case Distance::other_node: break;
  }
  return "on different NUMA nodes";
}

std::string describe(Link link) { return fmt::format("{:g} GT/s x{}", link.speed, link.width); }

double bytes_per_second(Link link) noexcept {
  const double payload = link.speed < 8 ? 8.0 / 10 : 128.0 / 130;
  return link.speed * 1e9 * payload * link.width / 8;
}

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

}  // namespace headrace::diagnose
