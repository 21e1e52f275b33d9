// The PCI tree and the GPUs in it.

#include <charconv>

#include <fmt/core.h>

#include "doctor/facts/facts.hpp"

namespace headrace::cli::doctor {
namespace {

constexpr const char* pci_devices = "/sys/bus/pci/devices/";

/// "0000:3b:00.0". The domain may be longer.
bool is_pci_address(std::string_view name) {
  return name.size() >= 12 && name.find_first_not_of("0123456789abcdef:.") == std::string::npos &&
         name[name.size() - 2] == '.' && name[name.size() - 5] == ':' &&
         name[name.size() - 8] == ':';
}

/// From "16.0 GT/s PCIe". 0 for "Unknown".
double parse_speed(std::string_view text) {
  double speed = 0;
  std::from_chars(text.begin(), text.end(), speed);
  return contains(text, "GT/s") && speed > 0 && speed < 1000 ? speed : 0;
}

Link read_link(MachineFiles& files, const std::string& prefix) {
  constexpr unsigned widest = 32;  // A link that is down reads 63 or 255.
  const unsigned width = files.number<unsigned>(prefix + "_link_width").value_or(0);
  return {.speed = parse_speed(files.line(prefix + "_link_speed")),
          .width = width <= widest ? width : 0};
}

std::string kind_of(MachineFiles& files, const std::string& folder) {
  const std::string code = files.line(folder + "/class");
  if (code.starts_with("0x03") && files.line(folder + "/vendor") == "0x10de") return "gpu";
  if (code.starts_with("0x0108")) return "nvme";
  if (code.starts_with("0x02")) return "network";
  return code.starts_with("0x0604") ? "bridge" : "other";
}

std::string iommu_of(MachineFiles& files, const std::string& folder) {
  if (!files.exists(folder + "/iommu_group")) return "off";
  std::string type = files.line(folder + "/iommu_group/type");
  return is_one_of(type, {"identity", "DMA", "DMA-FQ"}) ? type : "";
}

/// Adds a device and the bridges above it.
void add_device(MachineFiles& files, const std::string& address, Facts& facts) {
  if (!is_pci_address(address) || facts.pci.contains(address)) return;
  const auto folder = files.resolve(pci_devices + address);
  if (!folder) return;
  PciDevice device{.kind = kind_of(files, *folder),
                   .chain = pci_chain(*folder),
                   .numa_node = files.number<unsigned>(*folder + "/numa_node"),
                   .cpus = files.line(*folder + "/local_cpulist"),
                   .link = read_link(files, *folder + "/current"),
                   .best_link = read_link(files, *folder + "/max"),
                   .iommu = iommu_of(files, *folder)};
  if (device.chain.empty() || device.chain.back() != address) device.chain = {address};
  if (device.cpus.find_first_not_of("0123456789,-") != std::string::npos) device.cpus.clear();
  for (const std::string_view name : base::split(*folder, '/')) {
    if (device.root.empty() && name.starts_with("pci") && contains(name, ":")) device.root = name;
  }
  const Names chain = device.chain;
  facts.pci[address] = std::move(device);
  for (const std::string& bridge : chain) add_device(files, bridge, facts);
}

/// Each line of `resource` is "0xSTART 0xEND 0xFLAGS". BAR1 is the second, or the third if BAR0 has
/// 64 bits and so takes two.
std::optional<std::uint64_t> bar1_size(std::string_view resource) {
  const auto lines = base::split(resource, '\n');
  for (std::size_t line = 1; line < lines.size() && line < 3; ++line) {
    const auto words = base::split(lines[line], ' ');
    std::array<std::uint64_t, 2> ends{};
    for (std::size_t i = 0; i < ends.size(); ++i) {
      if (words.size() != 3 || !words[i].starts_with("0x")) return std::nullopt;
      std::from_chars(words[i].begin() + 2, words[i].end(), ends[i], 16);
    }
    if (ends[1] > ends[0]) return ends[1] - ends[0] + 1;
  }
  return std::nullopt;
}

std::vector<Gpu> gpus_of_cuda(const Observations& observed) {
  std::vector<Gpu> gpus;
  for (std::size_t i = 0; observed.values.contains(fmt::format("gpu.{}.name", i)); ++i) {
    const std::string key = fmt::format("gpu.{}.", i);
    const double speed = parse_speed(observed.text(key + "link_speed"));
    gpus.push_back({.id = fmt::format("cuda:{}", i),
                    .name = observed.text(key + "name"),
                    .address = observed.text(key + "address"),
                    .generation = observed.number<int>(key + "major"),
                    .has_rdma = observed.flag(key + "rdma"),
                    .has_dmabuf = observed.flag(key + "dmabuf"),
                    .memory = observed.number<std::uint64_t>(key + "memory"),
                    .bar1_used = observed.number<std::uint64_t>(key + "bar1_used"),
                    .busy_link_speed = speed > 0 ? std::optional{speed} : std::nullopt,
                    .nvlinks = split_names(observed.text(key + "nvlinks"), ' ')});
  }
  return gpus;
}

std::vector<Gpu> gpus_of_kernel(MachineFiles& files) {
  const std::string folder = "/proc/driver/nvidia/gpus/";
  std::vector<Gpu> gpus;
  for (const std::string& address : files.list(folder)) {
    const auto model = files.read(folder + address + "/information",
                                  [](auto text) { return lines_with(text, {"Model:"}); });
    gpus.push_back({.id = address,
                    .name = field(model.value_or(""), "Model:").value_or(""),
                    .address = address});
  }
  return gpus;
}

}  // namespace

Names pci_chain(std::string_view path) {
  Names chain = split_names(path, '/');
  std::erase_if(chain, [](const std::string& name) { return !is_pci_address(name); });
  return chain;
}

void gather_devices(MachineFiles& files, Facts& facts) {
  for (const std::string& address : files.list(pci_devices)) {
    if (is_one_of(kind_of(files, pci_devices + address), {"gpu", "nvme", "network"})) {
      add_device(files, address, facts);
    }
  }
  for (const Place& place : facts.places) {
    if (!place.volume) continue;
    for (const Drive& drive : place.volume->drives) add_device(files, drive.address, facts);
  }
  facts.gpus = facts.driver.has_started ? gpus_of_cuda(facts.observed) : gpus_of_kernel(files);
  for (Gpu& gpu : facts.gpus) {
    add_device(files, gpu.address, facts);
    if (facts.device_at(gpu.address) == nullptr) continue;
    const std::string folder = pci_devices + gpu.address;
    gpu.bar1 = bar1_size(files.read(folder + "/resource").value_or(""));
    gpu.p2p_memory = files.exists(folder + "/p2pmem")
                         ? files.number<std::uint64_t>(folder + "/p2pmem/available")
                         : 0;
  }
}

}  // namespace headrace::cli::doctor
