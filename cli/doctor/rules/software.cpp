// The platform, NVIDIA's driver, cuFile and the GPU.

#include <algorithm>

#include "base/size.hpp"
#include "doctor/rules/rules.hpp"

namespace headrace::cli::doctor {
namespace {

// Errors of cuInit.
constexpr int driver_too_old = 35;
constexpr int no_device = 100;
constexpr int system_not_ready = 802;
constexpr int driver_mismatch = 803;

constexpr const char* driver_file = "/proc/driver/nvidia/version";

/// The fabric manager starts only if its version is the driver's.
std::string install_fabric_manager(const std::string& driver_version) {
  const auto version = parse_version(driver_version);
  std::string package = "nvidia-fabricmanager";
  if (version && version < Version{580, 0, 0}) package += fmt::format("-{}", version->front());
  if (version) package += fmt::format("={}-*", driver_version);
  return fmt::format(
      "# Its version must be the driver's, to the last digit.\n"
      "sudo apt-get install {} &&\n"
      "  sudo systemctl enable --now nvidia-fabricmanager",
      shell_quote(package));
}

bool has_card(const Facts& facts) {
  return std::ranges::any_of(facts.pci,
                             [](const auto& device) { return device.second.kind == "gpu"; });
}

Finding explain_no_card(const Facts& facts, const Check& check) {
  const std::string& problem = facts.driver.problem;
  return check.impossible(
      "This machine has no NVIDIA GPU",
      fmt::format("none was found on the PCI bus{}{}", problem.empty() ? "" : "; ", problem),
      facts.kernel.container.empty()
          ? "# Data goes to host memory."
          : "# Data goes to host memory. If the host has a GPU, pass it in with --gpus all.");
}

Finding explain_no_start(const Facts& facts, const Check& check) {
  const Driver& driver = facts.driver;
  const int error = driver.start_error.value_or(0);
  if (error == system_not_ready) {
    return check.fault(
        "The fabric manager is not running, or is of another version than the driver",
        fmt::format("cuInit gave 802; the driver is {}", driver.version),
        install_fabric_manager(driver.version));
  }
  if (error == driver_too_old || driver.cuda_version.value_or(12000) < 12000) {
    return check.fail("The NVIDIA driver is too old", driver.problem, fixes::open_driver);
  }
  if (const auto hidden = facts.observed.values.find("env.CUDA_VISIBLE_DEVICES");
      error == no_device && hidden != facts.observed.values.end()) {
    return check.fail("CUDA_VISIBLE_DEVICES hides every GPU",
                      fmt::format("it is {}; {}", base::quote(hidden->second), driver.problem),
                      "unset CUDA_VISIBLE_DEVICES");
  }
  if (!driver.version.empty() && error != 0 && error != no_device) {
    return check.fault("The NVIDIA driver is loaded, but does not start", driver.problem,
                       "nvidia-smi; sudo dmesg | grep NVRM");
  }
  if (!has_card(facts) && driver.version.empty()) return explain_no_card(facts, check);
  return check.fail("No GPU can be used", driver.problem,
                    facts.kernel.container.empty()
                        ? fixes::open_driver
                        : "# Start the container with --gpus all, and look inside it:\nnvidia-smi");
}

}  // namespace

Finding check_open_module(const Facts& facts) {
  const Check check{"open-module"};
  const Driver& driver = facts.driver;
  if (!driver.is_open) return check.unseen("which kernel module the driver uses", driver_file);
  if (*driver.is_open) {
    return check.ok("The driver uses the open kernel module",
                    fmt::format("{} says Open Kernel Module", driver_file));
  }
  const std::string evidence = fmt::format("{} does not say Open Kernel Module", driver_file);
  if (is_before(facts.nvidia_fs.version, {2, 17, 5})) {
    return check.ok("The driver uses the proprietary kernel module, as this nvidia-fs allows",
                    evidence);
  }
  if (std::ranges::any_of(facts.gpus, &Gpu::is_before_turing)) {
    return check.fail("GDS needs the open kernel module, which supports no GPU before Turing",
                      evidence,
                      "# Keep this driver. Use an nvidia-fs before 2.17.5, or stay with staging:\n"
                      "headrace bench");
  }
  return check.fail(
      "The driver uses the proprietary kernel module, whose nvidia_p2p_* symbols nvidia-fs cannot "
      "use; P2PDMA needs the open one too",
      evidence, fixes::open_driver);
}

Finding check_cufile(const Facts& facts) {
  const Check check{"cufile"};
  const CuFile& cufile = facts.cufile;
  if (!cufile.problem.empty()) {
    return check.fail("cuFile does not load", cufile.problem, fixes::install_cufile(facts));
  }
  const auto version = parse_version(cufile.version);
  if (!version && !cufile.has_statistics) {
    return check.unknown("Cannot see whether cuFile is installed",
                         "it is loaded only where a GPU can be used, and never under WSL",
                         "ldconfig -p | grep libcufile");
  }
  return check.ok("cuFile is installed", "libcufile " + (version ? cufile.version : "loads"));
}

Finding check_gpu(const Gpu& gpu) {
  const Check check{"gpu", gpu.id};
  if (gpu.name.empty()) {
    return check.unseen("the GPU's model", "/proc/driver/nvidia/gpus/" + gpu.address);
  }
  const auto word = [](std::optional<bool> flag) {
    return !flag ? "unknown" : *flag ? "yes" : "no";
  };
  const std::string evidence = fmt::format("{} at {}; GPUDirect RDMA: {}; dma-buf: {}", gpu.name,
                                           gpu.address, word(gpu.has_rdma), word(gpu.has_dmabuf));
  constexpr const char* other_gpu = "# Only data-centre and workstation GPUs have GDS.";
  if (contains(gpu.name, "GeForce")) {
    return check.impossible("GeForce cards have no GDS: pinning their memory fails with error -22",
                            evidence, other_gpu);
  }
  if (gpu.has_rdma == false && gpu.has_dmabuf != true) {
    return check.impossible("This GPU does not offer its memory to other devices", evidence,
                            other_gpu);
  }
  return check.ok("This GPU can do GDS", evidence);
}

Finding check_bar1(const Gpu& gpu) {
  const Check check{"bar1", gpu.id};
  if (!gpu.bar1) {
    return check.unseen("the size of BAR1", "/sys/bus/pci/devices/" + gpu.address + "/resource");
  }
  std::string evidence = fmt::format("BAR1 has {} MiB", *gpu.bar1 / base::mib);
  if (gpu.bar1_used) evidence += fmt::format(", of which {} are used", *gpu.bar1_used / base::mib);
  if (*gpu.bar1 < base::gib) {
    return check.warn("BAR1 is small, so large registrations fail", evidence, fixes::bar1);
  }
  // P2PDMA maps all of the GPU's memory at the start, which counts as use.
  if (gpu.bar1_used > *gpu.bar1 / 10 * 9 && gpu.p2p_memory.value_or(0) == 0) {
    return check.warn("BAR1 is nearly used up, so large registrations fail", evidence, fixes::bar1);
  }
  return check.ok("BAR1 has room", evidence);
}

Finding check_locked_memory(const Kernel& kernel) {
  const Check check{"memlock"};
  if (!kernel.locked_memory_limit) {
    return check.unseen("the limit on locked memory", "/proc/self/limits");
  }
  const std::uint64_t limit = *kernel.locked_memory_limit;
  const std::string evidence =
      limit == UINT64_MAX ? "it is unlimited" : fmt::format("it is {} KiB", limit / base::kib);
  if (limit >= base::mib)
    return check.ok("The limit on locked memory is high enough for io_uring", evidence);
  return check.warn("The limit on locked memory is too low for io_uring on older kernels", evidence,
                    "# In a container, start it with: --ulimit memlock=-1\n"
                    "sudo prlimit --pid $$ --memlock=unlimited");
}

Finding check_platform(const Facts& facts) {
  const Check check{"platform"};
  const Kernel& kernel = facts.kernel;
  if (kernel.release.empty()) return check.unseen("the kernel", "/proc/sys/kernel/osrelease");
  const std::string evidence = fmt::format("the kernel is {}", kernel.release);
  if (contains(base::lower_case(kernel.release), "microsoft")) {
    return check.impossible(
        "WSL has no GDS, and cuFile can abort the process there", evidence,
        "# Only native Linux has GDS. KVIKIO_COMPAT_MODE=ON keeps kvikIO out of cuFile.");
  }
  if (kernel.container.empty()) return check.ok("Linux", evidence);
  return check.ok("Linux, in a container", fmt::format("{}; {}", evidence, kernel.container));
}

Finding check_driver(const Facts& facts) {
  const Check check{"driver"};
  const Driver& driver = facts.driver;
  const std::string evidence =
      fmt::format("the kernel module is {}, and libcuda is {}",
                  driver.version.empty() ? "hidden" : driver.version,
                  driver.library_version.empty() ? "of no known version" : driver.library_version);
  // With NVIDIA's forward-compatibility package the versions differ, and all is well.
  if (driver.has_started) return check.ok("The NVIDIA driver works", evidence);
  const bool differ = !driver.version.empty() && !driver.library_version.empty() &&
                      driver.version != driver.library_version;
  const int error = driver.start_error.value_or(0);
  if (error == driver_mismatch || (differ && error != no_device && error != system_not_ready)) {
    return check.fault("The driver and its libraries differ: packages were upgraded with no reboot",
                       evidence,
                       "# Reboot with sudo reboot, once these processes are done with the GPUs:\n"
                       "sudo fuser -v /dev/nvidia*");
  }
  if (!driver.problem.empty()) return explain_no_start(facts, check);
  if (!facts.child_failure.empty()) {
    return check.fault("The NVIDIA driver did not start",
                       fmt::format("the process that started it {}", facts.child_failure),
                       "nvidia-smi; sudo dmesg | grep NVRM");
  }
  if (!driver.version.empty()) return check.ok("The NVIDIA driver is loaded", evidence);
  if (facts.kernel.modules && !has(*facts.kernel.modules, "nvidia")) {
    // A saved machine may have come without its PCI bus.
    if (!facts.pci.empty() && !has_card(facts)) return explain_no_card(facts, check);
    return check.fail("The NVIDIA driver is not loaded", "/proc/modules does not list nvidia",
                      fixes::open_driver);
  }
  return check.unseen("the NVIDIA driver", driver_file);
}

}  // namespace headrace::cli::doctor
