// GDS through the kernel's P2PDMA.

#include <algorithm>
#include <cstdlib>

#include "base/size.hpp"
#include "doctor/rules/rules.hpp"

namespace headrace::cli::doctor {
namespace {

/// The fix that adds a line such as "options nvme_core multipath=N" to `file` in /etc/modprobe.d.
std::string module_option(std::string_view line, std::string_view file) {
  return fmt::format(
      "# Reboot afterwards.\n"
      "echo {} |\n"
      "  sudo tee -a /etc/modprobe.d/{} && sudo update-initramfs -u",
      shell_quote(line), file);
}

/// The key that must be on beside properties.use_pci_p2pdma.
std::string p2pdma_key(const Place& place, const std::string& driver) {
  if (place.volume && place.volume->is_raid()) {
    const std::string& level = place.volume->raid_levels.front();
    return fmt::format("block.{}.use_pci_p2pdma",
                       is_one_of(level, {"raid1", "raid10"}) ? level : "raid");
  }
  if (place.mount && place.mount->type == "virtiofs") return "fs.virtiofs.use_pci_p2pdma";
  return driver == "nvme_rdma" ? "block.nvmeof.use_pci_p2pdma" : "block.nvme.use_pci_p2pdma";
}

Finding check_p2pdma_setting(const PathAndGpu& pair, const std::string& driver) {
  const Check check{"p2pdma-setting", pair.place.path};
  const CuFileSettings& settings = pair.facts.cufile.settings;
  if (!settings.problem.empty()) return check.unseen("whether P2PDMA is turned on", settings.path);
  if (const std::string& version = pair.facts.cufile.version; is_before(version, {1, 13, 0})) {
    return check.fail("P2PDMA needs cuFile 1.13 or later", "libcufile is " + version,
                      fixes::install_cufile(pair.facts));
  }
  const std::string key = p2pdma_key(pair.place, driver);
  const std::string variable = pair.facts.variable("CUFILE_USE_PCIP2PDMA");
  const std::string evidence =
      fmt::format("{}; {}",
                  variable.empty() ? settings.cite("properties.use_pci_p2pdma")
                                   : "CUFILE_USE_PCIP2PDMA is " + variable,
                  settings.cite(key));
  if (asks_for_p2pdma(pair.facts) && settings.is_on(key)) {
    return check.ok("P2PDMA is turned on", evidence);
  }
  return check.fail(
      "P2PDMA is not turned on", evidence,
      (is_one_of(variable, {"", "true"}) ? "" : "unset CUFILE_USE_PCIP2PDMA\n") +
          fixes::edit_settings(
              settings, fmt::format("Set both properties.use_pci_p2pdma and {} to true.", key)));
}

/// Red Hat backported P2PDMA to the kernel of RHEL 9.4, which is 5.14.0-427.
bool has_backported_p2pdma(const std::string& release) {
  const std::string build = field(release, "5.14.0-").value_or("");
  return contains(build, ".el9") &&
         base::parse_integer<int>(build.substr(0, build.find('.'))) >= 427;
}

Finding check_p2pdma_kernel(const PathAndGpu& pair) {
  const Check check{"p2pdma-kernel", pair.place.path};
  const Kernel& kernel = pair.facts.kernel;
  const char* const newer =
      contains(kernel.release, ".el")
          ? "# Move to RHEL 9.4 or later. Reboot afterwards.\nsudo dnf upgrade kernel"
          : "# Reboot afterwards.\nsudo apt-get install \"linux-generic-hwe-$(lsb_release -rs)\"";
  const std::string evidence = "the kernel is " + kernel.release;
  if (is_before(kernel.release, {6, 2, 0}) && !has_backported_p2pdma(kernel.release)) {
    return check.fail("P2PDMA needs Linux 6.2 or later, or RHEL 9.4 or later", evidence, newer);
  }
  if (const auto& volume = pair.place.volume; volume && volume->is_raid() && kernel.is_x86) {
    const Version first{7, volume->is_mirrored() ? 2U : 1U, 0};
    if (is_before(kernel.release, first)) {
      return check.fail(
          fmt::format("P2PDMA through this RAID needs Linux {}.{} or later", first[0], first[1]),
          evidence, fmt::format("# Use nvidia-fs instead:\n{}", fixes::nvidia_fs));
    }
  }
  if (!kernel.symbols) return check.unseen("whether the kernel has P2PDMA", "/proc/kallsyms");
  if (!has(*kernel.symbols, "p2pdma_pgmap_ops") &&
      !has(*kernel.symbols, "pci_p2pdma_add_resource")) {
    return check.fail("The kernel is built without P2PDMA",
                      "/proc/kallsyms has no p2pdma_pgmap_ops", newer);
  }
  return check.ok("The kernel has P2PDMA", evidence + ", and /proc/kallsyms has its symbols");
}

/// The fix keeps the keys that are there, since the last setting of the option replaces the others.
Finding check_registry(const Check& check, const std::string& registry, bool is_before_hopper) {
  Names needed{"RMForceStaticBar1=1", "RmForceDisableIomapWC=1"};
  if (is_before_hopper) needed.emplace_back("ForceP2P=0");
  std::string plain = registry;
  std::erase_if(plain, [](char letter) { return letter == '"' || letter == ' '; });
  Names keys = split_names(plain, ';');
  Names missing;
  for (const std::string& key : needed) {
    const std::string name = base::lower_case(key.substr(0, key.size() - 1));
    const auto is_named = [&](auto& other) { return base::lower_case(other).starts_with(name); };
    const auto found = std::ranges::find_if(keys, is_named);
    // The driver reads a value as C does: 1, 01 and 0x1 are the same.
    if (found != keys.end() &&
        std::strtol(found->c_str() + name.size(), nullptr, 0) == key.back() - '0') {
      continue;
    }
    std::erase_if(keys, is_named);
    keys.push_back(key);
    missing.push_back(key);
  }
  const std::string evidence = "RegistryDwords is " + registry;
  if (missing.empty()) return check.ok("The driver has the registry keys for P2PDMA", evidence);
  return check.fail(
      fmt::format("The driver lacks the registry keys {}, so P2PDMA fails with error 801",
                  join(missing, " and ")),
      evidence,
      (plain.empty() ? "" : "# First take the old NVreg_RegistryDwords out of /etc/modprobe.d.\n") +
          module_option(fmt::format("options nvidia NVreg_RegistryDwords=\"{};\"", join(keys, ";")),
                        "nvidia-p2pdma.conf"));
}

Finding check_p2pdma_driver(const PathAndGpu& pair) {
  const Check check{"p2pdma-driver", pair.gpu != nullptr ? pair.gpu->id : ""};
  const Driver& driver = pair.facts.driver;
  const int generation = pair.gpu != nullptr ? pair.gpu->generation.value_or(9) : 9;
  if (generation < 8) {
    return check.fail("P2PDMA needs an Ampere GPU or a later one", pair.gpu->name,
                      fmt::format("# Use nvidia-fs instead:\n{}", fixes::nvidia_fs));
  }
  if (driver.is_open == false) {
    return check.fail("P2PDMA needs the open kernel module", "the driver is the proprietary one",
                      fixes::open_driver);
  }
  if (is_before(driver.version, {565, 47, 0})) {
    return check.fail("P2PDMA needs driver 565.47 or later", "the driver is " + driver.version,
                      fixes::open_driver);
  }
  if (!pair.facts.kernel.is_x86)
    return check.ok("The driver can do P2PDMA", "this CPU architecture needs no registry keys");
  if (!driver.registry)
    return check.unseen("the driver's registry keys", "/proc/driver/nvidia/params");
  return check_registry(check, *driver.registry, generation < 9);
}

Finding check_p2p_memory(const Gpu& gpu) {
  const Check check{"p2pdma-memory", gpu.id};
  const std::string file = "/sys/bus/pci/devices/" + gpu.address + "/p2pmem/available";
  if (!gpu.p2p_memory) return check.unseen("whether the GPU exports its memory", file);
  if (*gpu.p2p_memory > 0) {
    return check.ok("The GPU exports its memory for P2PDMA",
                    fmt::format("{} is {}", file, *gpu.p2p_memory));
  }
  if (gpu.bar1 && gpu.memory > gpu.bar1) {
    return check.fail(
        "BAR1 is smaller than the GPU's memory, all of which P2PDMA maps",
        fmt::format("{} against {}", base::format_size(*gpu.bar1), base::format_size(*gpu.memory)),
        fixes::bar1);
  }
  return check.fail("The GPU exports no memory for P2PDMA", file + " is missing or 0",
                    "# Set the driver's keys first. If they are set, a boot framebuffer may hold\n"
                    "# BAR1: boot with video=efifb:off. This shows what holds it:\n"
                    "sudo grep -iE 'bootfb|efifb|simple' /proc/iomem");
}

Finding check_multipath(const Kernel& kernel) {
  const Check check{"nvme-multipath"};
  constexpr const char* file = "/sys/module/nvme_core/parameters/multipath";
  const std::string evidence = fmt::format("{} is {}", file, kernel.nvme_multipath);
  if (kernel.nvme_multipath == "N") return check.ok("NVMe multipath is off", evidence);
  if (kernel.nvme_multipath != "Y") return check.unseen("whether NVMe multipath is off", file);
  return check.fail(
      "NVMe multipath is on, and P2PDMA does not work with it", evidence,
      "# A drive with several paths, as over fabrics, then shows as several drives.\n" +
          module_option("options nvme_core multipath=N", "nvme.conf"));
}

}  // namespace

bool asks_for_p2pdma(const Facts& facts) {
  const std::string variable = facts.variable("CUFILE_USE_PCIP2PDMA");
  return variable.empty() ? facts.cufile.settings.is_on("properties.use_pci_p2pdma")
                          : variable == "true";
}

GdsMethod by_p2pdma(const PathAndGpu& pair, const std::string& driver) {
  GdsMethod method{.name = "p2pdma", .is_set_up = asks_for_p2pdma(pair.facts)};
  Findings& required = method.groups.required;
  required = {check_p2pdma_kernel(pair), check_p2pdma_driver(pair)};
  if (pair.facts.kernel.is_x86) {
    if (!driver.empty()) required.push_back(check_multipath(pair.facts.kernel));
    if (pair.gpu != nullptr) required.push_back(check_p2p_memory(*pair.gpu));
  }
  required.push_back(check_p2pdma_setting(pair, driver));
  return method;
}

}  // namespace headrace::cli::doctor
