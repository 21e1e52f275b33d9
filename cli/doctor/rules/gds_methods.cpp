// Which methods of GDS can serve a path, and the rules of two: nvidia-fs, and RDMA from user space.

#include <array>

#include "base/size.hpp"
#include "doctor/rules/rules.hpp"

namespace headrace::cli::doctor {
namespace {

bool is_loaded(const Kernel& kernel, std::string_view module) {
  return kernel.modules && has(*kernel.modules, module);
}

/// The first nvidia-fs that builds for this kernel.
const char* nvidia_fs_for(std::string_view release) {
  const auto kernel = parse_version(release);
  return kernel >= Version{6, 17, 0} ? "2.28.2" : kernel >= Version{6, 5, 0} ? "2.19.6" : "2.12";
}

Finding explain_no_module(const Facts& facts, const Check& check) {
  const NvidiaFs& module = facts.nvidia_fs;
  const std::string& release = facts.kernel.release;
  constexpr const char* absent = "/proc/driver/nvidia-fs does not exist";
  if (release.empty()) return check.unseen("whether nvidia-fs is loaded", "/proc/modules");
  if (is_loaded(facts.kernel, "nvidia_fs")) {
    return check.fail("nvidia-fs is loaded, but hidden from this process", absent,
                      "# Start the container with: --env NVIDIA_GDS=enabled\n"
                      "ls /proc/driver/nvidia-fs");
  }
  if (module.is_built == true) {
    return check.fail("nvidia-fs is installed, but not loaded", absent,
                      "sudo modprobe nvidia-fs &&\n"
                      "  echo nvidia-fs | sudo tee -a /etc/modules-load.d/nvidia-fs.conf");
  }
  if (module.source_version.empty()) {
    return check.fail("nvidia-fs is not loaded", absent, fixes::nvidia_fs);
  }
  const std::string evidence = fmt::format("/usr/src has nvidia-fs {}, but kernel {} has no module",
                                           module.source_version, release);
  if (const char* first = nvidia_fs_for(release);
      parse_version(module.source_version) < parse_version(first)) {
    return check.fail(fmt::format("nvidia-fs is too old for this kernel, which needs {}", first),
                      evidence, fixes::nvidia_fs);
  }
  return check.fail("nvidia-fs is not built for this kernel", evidence,
                    "sudo apt-get install \"linux-headers-$(uname -r)\" &&\n"
                    "  sudo dkms autoinstall && sudo modprobe nvidia-fs");
}

Finding check_module(const Facts& facts) {
  const Check check{"nvidia-fs"};
  const NvidiaFs& module = facts.nvidia_fs;
  if (!module.is_loaded) return explain_no_module(facts, check);
  if (module.version.empty()) {
    return check.unseen("the version of nvidia-fs", "/proc/driver/nvidia-fs/version");
  }
  const std::string evidence = "/proc/driver/nvidia-fs/version is " + module.version;
  if (is_before(module.version, {2, 12, 0})) {
    return check.fail("nvidia-fs is older than 2.12, which cuFile needs", evidence,
                      fixes::nvidia_fs);
  }
  return check.ok("nvidia-fs is loaded", evidence);
}

/// Missing device nodes prevent every method, since the engine then does not open cuFile.
void check_device_nodes(const NvidiaFs& module, Findings& required) {
  if (!module.is_loaded) return;
  const Check check{"device-nodes"};
  if (module.missing_devices.empty()) {
    return required.push_back(check.ok("The device nodes of nvidia-fs exist", "/dev/nvidia-fs*"));
  }
  required.push_back(check.fail(
      "nvidia-fs is loaded, but its device nodes are missing; cuFile then closes standard input",
      fmt::format("{} and {} more do not exist", module.missing_devices.front(),
                  module.missing_devices.size() - 1),
      "# On the host, this prints the flags to start the container with:\n"
      "printf -- '--device %s ' /dev/nvidia-fs*"));
}

struct Hook {
  std::string_view driver;
  std::string_view symbol;
};

/// What nvidia-fs looks for in each storage driver, by `modules_list` in its nvfs-dma.c.
constexpr auto hooks = std::to_array<Hook>({
    {"nvme", "nvme_v1_register_nvfs_dma_ops"},
    {"nvme", "nvme_v2_register_nvfs_dma_ops"},
    {"nvme_rdma", "nvme_rdma_v1_register_nvfs_dma_ops"},
    {"sfxvdriver", "sfxv_v1_register_nvfs_dma_ops"},
    {"nvmeib_common", "nvmesh_v1_register_nvfs_dma_ops"},
    {"lnet", "lustre_v1_register_nvfs_dma_ops"},
    {"beegfs", "beegfs_v1_register_nvfs_dma_ops"},
    {"rpcrdma", "rpcrdma_register_nvfs_dma_ops"},
    {"scatefs", "scatefs_register_nvfs_dma_ops"},
    {"panfs", "panfs_register_nvfs_dma_ops"},
});

Finding check_hooks(const PathAndGpu& pair, const std::string& driver) {
  const Check check{"storage-driver", pair.place.path};
  const Kernel& kernel = pair.facts.kernel;
  const auto& hooked = pair.facts.nvidia_fs.hooked_drivers;
  const bool is_ofeds = is_one_of(driver, {"nvme", "nvme_rdma", "rpcrdma"});
  if (is_ofeds && kernel.ofed_version.starts_with("26.01")) {
    return check.fail("With DOCA-OFED 26.01, transfers silently use compat mode; 26.04 fixes that",
                      "the OFED modules are " + kernel.ofed_version, fixes::storage_hooks);
  }
  const std::string summary = fmt::format("The driver {} has the hooks for nvidia-fs", driver);
  if (hooked && has(*hooked, driver)) {
    return check.ok(summary, "/proc/driver/nvidia-fs/modules lists it");
  }
  // That list is filled only while a process holds a device of nvidia-fs, so a gap proves nothing.
  if (!kernel.symbols)
    return check.unseen("whether the storage driver has hooks", "/proc/kallsyms");
  Names wanted;
  for (const Hook& hook : hooks) {
    if (hook.driver != driver) continue;
    wanted.emplace_back(hook.symbol);
    if (has(*kernel.symbols, hook.symbol))
      return check.ok(summary, "/proc/kallsyms has " + wanted.back());
  }
  return check.fail(
      fmt::format("The driver {} has no hooks for nvidia-fs, so gdscheck says Unsupported", driver),
      "/proc/kallsyms has no " + join(wanted, " or "),
      is_ofeds ? fixes::storage_hooks
               : "# Install the vendor's client that is built for GDS. It then appears here:\n"
                 "grep _register_nvfs_dma_ops /proc/kallsyms");
}

GdsMethod by_nvidia_fs(const PathAndGpu& pair, const std::string& driver) {
  GdsMethod method{.name = "nvidia-fs", .is_set_up = pair.facts.nvidia_fs.is_loaded};
  method.groups.required.push_back(check_module(pair.facts));
  check_device_nodes(pair.facts.nvidia_fs, method.groups.required);
  if (!driver.empty()) method.groups.required.push_back(check_hooks(pair, driver));
  return method;
}

Finding check_ports(const Kernel& kernel) {
  const Check check{"rdma-ports"};
  Names states;
  for (const auto& [port, state] : kernel.rdma_ports) {
    if (state.empty()) return check.unseen("the RDMA ports", "/sys/class/infiniband");
    states.push_back(fmt::format("{} is {}", port, state));
  }
  const std::string evidence =
      states.empty() ? "/sys/class/infiniband is empty" : join(states, "; ");
  if (contains(evidence, " is ACTIVE")) return check.ok("An RDMA port is active", evidence);
  return check.fail("No RDMA port is active", evidence,
                    "# Check the cable and the subnet manager.\nrdma link show");
}

Finding check_peer_memory(const PathAndGpu& pair) {
  const Check check{"rdma-memory"};
  constexpr const char* summary = "The network card can reach GPU memory";
  if (is_loaded(pair.facts.kernel, "nvidia_peermem")) {
    return check.ok(summary, "nvidia_peermem is loaded");
  }
  if (pair.gpu != nullptr && pair.gpu->has_dmabuf == true) {
    return check.ok(summary, "the GPU has dma-buf");
  }
  if (!pair.facts.kernel.modules) return check.unseen("nvidia_peermem", "/proc/modules");
  return check.fail("The network card cannot reach GPU memory",
                    "nvidia_peermem is not loaded, and the GPU shows no dma-buf",
                    fixes::peer_memory);
}

Finding check_addresses(const PathAndGpu& pair) {
  const Check check{"rdma-addresses", pair.place.path};
  const CuFileSettings& settings = pair.facts.cufile.settings;
  if (!settings.problem.empty()) return check.unseen("cuFile's RDMA addresses", settings.path);
  for (const auto& [key, value] : settings.values) {
    if (key.ends_with("rdma_dev_addr_list") && !value.items.empty()) {
      return check.ok("cuFile knows the RDMA addresses", settings.cite(key));
    }
  }
  return check.fail(
      "cuFile has no RDMA address", settings.cite("properties.rdma_dev_addr_list"),
      fixes::edit_settings(settings,
                           "Put this host's RDMA addresses in properties.rdma_dev_addr_list."));
}

GdsMethod by_rdma(const PathAndGpu& pair) {
  const Facts& facts = pair.facts;
  GdsMethod method{.name = "rdma", .is_set_up = true};
  Findings& required = method.groups.required;
  // The engine opens cuFile only if one of the two is there.
  if (!asks_for_p2pdma(facts)) required.push_back(check_module(facts));
  check_device_nodes(facts.nvidia_fs, required);
  required.insert(required.end(),
                  {check_ports(facts.kernel), check_peer_memory(pair), check_addresses(pair)});
  const std::uint64_t limit = facts.kernel.locked_memory_limit.value_or(base::gib);
  if (limit < base::gib) {
    method.groups.advice.push_back(Check{"memlock"}.warn(
        "The limit on locked memory is low for RDMA",
        fmt::format("it is {} KiB", limit / base::kib),
        "# In a container, start it with: --ulimit memlock=-1, or --cap-add IPC_LOCK\n"
        "sudo prlimit --pid $$ --memlock=unlimited"));
  }
  return method;
}

}  // namespace

std::vector<GdsMethod> check_methods(const PathAndGpu& pair) {
  const std::string driver = storage_driver(pair.place);
  if (is_one_of(driver, {"wekafsio", "mmfslinux"})) return {by_rdma(pair)};
  GdsMethod kernel = by_p2pdma(pair, driver);
  check_device_nodes(pair.facts.nvidia_fs, kernel.groups.required);
  if (pair.place.mount && pair.place.mount->type == "virtiofs") return {kernel};
  GdsMethod module = by_nvidia_fs(pair, driver);
  if (is_one_of(driver, {"nvme_rdma", "rpcrdma"})) {
    module.groups.required.push_back(check_ports(pair.facts.kernel));
  }
  if (!is_one_of(driver, {"", "nvme", "nvme_rdma"})) return {module};
  return {kernel, module};
}

}  // namespace headrace::cli::doctor
