#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "doctor/facts/sources.hpp"
#include "doctor/text.hpp"

// What is known of a machine, with no judgement. An empty optional or string means unknown.
namespace headrace::cli::doctor {

inline constexpr const char* mount_table = "/proc/self/mountinfo";

struct Mount {
  std::string id{};
  std::string device{};  ///< "259:1".
  std::string point{};
  std::string type{};
  std::string source{};
  Names options{};  ///< The file system's own.

  /// The value of `name=value`, or empty.
  [[nodiscard]] std::string option(std::string_view name) const;
};

/// Skips lines that it cannot read.
[[nodiscard]] std::vector<Mount> parse_mounts(std::string_view table);

/// The line of the table that `parse_mounts` would make `mount` of.
[[nodiscard]] std::string format_mount(const Mount& mount);

/// The mount with this `id`, or else the innermost and latest that holds `path`.
[[nodiscard]] std::optional<Mount> mount_of(std::span<const Mount> mounts, std::string_view path,
                                            std::string_view id);

/// A cufile.json, by dotted key: "properties.allow_compat_mode".
struct CuFileSettings {
  static constexpr std::size_t largest = std::size_t{1} << 20;

  struct Value {
    std::size_t line = 0;
    Names items{};  ///< One, or an array's. None for an object.
  };

  std::string path{};
  std::optional<std::string> text{};  ///< Without comments. Empty if there is no file.
  std::string problem{};              ///< Why it cannot be parsed, and on which line.
  std::map<std::string, Value, std::less<>> values{};

  [[nodiscard]] Names items(std::string_view key) const;
  [[nodiscard]] bool is_on(std::string_view key) const { return has(items(key), "true"); }

  /// "/etc/cufile.json line 12: key is true", or that it is not set.
  [[nodiscard]] std::string cite(std::string_view key) const;
};

[[nodiscard]] CuFileSettings parse_settings(std::string path,
                                            const std::optional<std::string>& text);

struct Kernel {
  std::string release{};
  bool is_x86 = true;
  std::string container{};         ///< The evidence of a container, if there is one.
  std::optional<Names> modules{};  ///< The loaded modules that bear on GDS.
  std::optional<Names> symbols{};  ///< The kernel's symbols that bear on GDS.
  std::string nvme_multipath{};    ///< "Y" or "N".
  std::string ofed_version{};
  std::map<std::string, std::string> rdma_ports{};  ///< "mlx5_0/1" is "ACTIVE".
  std::optional<std::uint64_t> locked_memory_limit{};
};

struct Driver {
  std::string version{};  ///< Of the kernel module.
  std::optional<bool> is_open{};
  std::optional<std::string> registry{};
  std::string library_version{};
  std::optional<int> cuda_version{};  ///< 12080.
  std::optional<int> start_error{};   ///< The result of cuInit.
  std::string problem{};              ///< Why Headrace could not start it.
  bool has_started = false;
};

struct NvidiaFs {
  bool is_loaded = false;
  std::string version{};
  Names missing_devices{};
  std::optional<Names> hooked_drivers{};
  std::optional<Names> acs_bridges{};
  std::optional<bool> is_built{};  ///< For the running kernel.
  std::string source_version{};    ///< The newest that is installed.
};

struct CuFile {
  std::string version{};
  std::string problem{};  ///< Why it does not load.
  std::optional<bool> has_statistics{};
  CuFileSettings settings{};
};

struct Log {
  std::string path{};
  std::string text{};
  bool is_named = false;  ///< Given with --log, so it may be from another machine.
};

struct Link {
  double speed = 0;  ///< GT/s.
  unsigned width = 0;

  [[nodiscard]] bool is_known() const noexcept { return speed > 0 && width > 0; }
};

struct PciDevice {
  std::string kind{};  ///< "gpu", "nvme", "network", "bridge" or "other".
  std::string root{};  ///< Its root complex: "pci0000:16".
  Names chain{};       ///< The addresses from the root port down to its own.
  std::optional<unsigned> numa_node{};
  std::string cpus{};
  Link link{};
  Link best_link{};
  std::string iommu{};  ///< "off", or its group's type.
};

struct Gpu {
  std::string id{};  ///< "cuda:0", or its address if CUDA has not been asked.
  std::string name{};
  std::string address{};
  std::optional<int> generation{};  ///< The major compute capability.
  std::optional<bool> has_rdma{};
  std::optional<bool> has_dmabuf{};
  std::optional<std::uint64_t> memory{};
  std::optional<std::uint64_t> bar1{};
  std::optional<std::uint64_t> bar1_used{};
  std::optional<std::uint64_t> p2p_memory{};
  std::optional<double> busy_link_speed{};
  Names nvlinks{};  ///< The far end of each active link.

  /// Volta shares its major compute capability with Turing, so it is known by its names.
  [[nodiscard]] bool is_before_turing() const {
    return generation.value_or(7) < 7 ||
           !lines_with(name, {"V100", "TITAN V", "P100", "P40"}).empty();
  }
};

struct Drive {
  std::string name{};
  bool is_nvme = false;
  std::string transport{};
  std::string address{};
  std::optional<unsigned> metadata_bytes{};
  std::string integrity{};  ///< "none", or a format such as "T10-DIF-TYPE1-CRC".
};

struct Volume {
  std::string name{};
  std::optional<std::string> mapper{};  ///< "LVM" or "CRYPT", if there is a device-mapper layer.
  Names raid_levels{};                  ///< Such as "raid0", for each md layer from the top down.
  std::vector<Drive> drives{};
  std::optional<unsigned> block_size{};
  std::optional<std::string> udev{};

  [[nodiscard]] bool is_raid() const noexcept { return !raid_levels.empty(); }
  [[nodiscard]] bool is_mirrored() const noexcept {
    return has(raid_levels, "raid1") || has(raid_levels, "raid10");
  }
};

/// A path that the doctor examines, and what it is stored on.
struct Place {
  std::string path{};
  bool is_file = false;
  std::optional<Mount> mount{};
  std::string ext4_mode{};
  std::optional<Volume> volume{};
  std::optional<bool> opens_direct{};
  std::optional<unsigned> alignment{};
  std::string untried{};  ///< Why no transfer could be tried.
  std::string key{};      ///< Of its observations: "path.0".
};

struct Facts {
  Observations observed{};
  Kernel kernel{};
  Driver driver{};
  NvidiaFs nvidia_fs{};
  CuFile cufile{};
  std::map<std::string, PciDevice> pci{};  ///< GPUs, drives, network cards and their bridges.
  std::vector<Gpu> gpus{};
  std::vector<Place> places{};
  std::optional<Log> log{};
  std::string child_failure{};  ///< How the process that ran CUDA ended, if badly.

  [[nodiscard]] const PciDevice* device_at(const std::string& address) const {
    const auto found = pci.find(address);
    return found == pci.end() ? nullptr : &found->second;
  }

  /// In lower case; empty if it is not set.
  [[nodiscard]] std::string variable(const std::string& name) const {
    return base::lower_case(observed.text("env." + name));
  }
};

/// Gathers all facts but the log. It never fails: what cannot be read stays unknown.
/// `paths` are absolute; none means those that were observed, or else the root.
[[nodiscard]] Facts gather(MachineFiles& files, const Observations& observed, Names paths);

/// The parts of `gather`.

void gather_places(MachineFiles& files, Names paths, Facts& facts);
void gather_devices(MachineFiles& files, Facts& facts);

/// The PCI addresses in a path under /sys/devices, from the top down.
[[nodiscard]] Names pci_chain(std::string_view path);

}  // namespace headrace::cli::doctor
