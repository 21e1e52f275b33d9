// Gathers all facts, and itself those of the kernel, NVIDIA's two modules and cuFile.

#include <algorithm>
#include <limits>

#include <fmt/core.h>

#include "doctor/facts/facts.hpp"

namespace headrace::cli::doctor {
namespace {

/// `text` if it is a version, else empty.
std::string if_version(std::string_view text) {
  return std::string{parse_version(text) ? text : ""};
}

/// The newest version that follows `prefix` in the names of these folders.
std::string newest_named(MachineFiles& files, std::initializer_list<const char*> folders,
                         std::string_view prefix) {
  std::string newest;
  for (const char* folder : folders) {
    for (const std::string& name : files.list(folder, prefix)) {
      const std::string version = name.substr(prefix.size());
      if (parse_version(version) > parse_version(newest)) newest = version;
    }
  }
  return newest;
}

std::string library_version(MachineFiles& files, std::string_view prefix) {
  return newest_named(files,
                      {"/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64",
                       "/usr/local/cuda/lib64"},
                      prefix);
}

/// The word at `index` of each line that has one. Nothing if there is no text.
std::optional<Names> column(const std::optional<std::string>& text, std::size_t index) {
  if (!text) return std::nullopt;
  Names names;
  for (const std::string_view line : base::split(*text, '\n')) {
    const auto words = base::split(line, ' ');
    if (index < words.size()) names.emplace_back(words[index]);
  }
  return names;
}

/// The symbols that bear on GDS, without their addresses. Every kernel has `_stext`, so keeping it
/// tells a table without such symbols from a garbled one.
std::string gds_symbols(std::string_view table) {
  std::string kept;
  const std::string lines = lines_with(
      table, {"_nvfs_dma_ops", " p2pdma_pgmap_ops", " pci_p2pdma_add_resource", " _stext"});
  const Names names = *column(lines, 2);
  for (const std::string& name : names) kept += "0 t " + name.substr(0, name.find('\t')) + "\n";
  return kept;
}

/// The modules that bear on GDS, without sizes and addresses. A garbled table becomes "?".
std::string gds_modules(std::string_view table) {
  std::string kept;
  for (const std::string_view line : base::split(table, '\n')) {
    if (lines_with(line, {" Live", " Loading", " Unloading"}).empty()) return "?\n";
    const std::string_view name = line.substr(0, line.find(' '));
    if (!lines_with(name, {"nvidia", "nvme", "nouveau", "mlx", "rdma"}).empty()) {
      kept += fmt::format("{} 0 0 - Live\n", name);
    }
  }
  return kept;
}

/// From "4: ACTIVE".
std::string port_state(std::string_view line) {
  const auto words = base::split(line, ' ');
  const bool is_state =
      words.size() == 2 && is_one_of(words[0], {"0:", "1:", "2:", "3:", "4:", "5:"});
  return std::string{is_state ? words[1] : ""};
}

std::optional<std::uint64_t> locked_memory_limit(MachineFiles& files) {
  const std::string limits =
      field(files.read("/proc/self/limits").value_or(""), "Max locked memory").value_or("");
  if (limits.starts_with("unlimited")) return std::numeric_limits<std::uint64_t>::max();
  return base::parse_integer<std::uint64_t>(limits.substr(0, limits.find(' ')));
}

Kernel gather_kernel(MachineFiles& files, const Observations& observed) {
  Kernel kernel{.release = if_version(files.line("/proc/sys/kernel/osrelease")),
                .is_x86 = observed.text("machine") != "aarch64",
                .modules = column(files.read("/proc/modules", gds_modules), 0),
                .symbols = column(files.read("/proc/kallsyms", gds_symbols), 2),
                .nvme_multipath = files.line("/sys/module/nvme_core/parameters/multipath"),
                .ofed_version = if_version(files.line("/sys/module/mlx_compat/version")),
                .locked_memory_limit = locked_memory_limit(files)};
  if (kernel.modules && has(*kernel.modules, "?")) kernel.modules.reset();
  if (kernel.symbols && kernel.symbols->empty()) kernel.symbols.reset();
  if (kernel.ofed_version.empty()) {
    kernel.ofed_version = if_version(files.line("/sys/module/mlx5_core/version"));
  }
  // A kernel built without multipath has no such parameter.
  if (kernel.nvme_multipath.empty() && files.exists("/sys/module/nvme_core/parameters") &&
      !files.exists("/sys/module/nvme_core/parameters/multipath")) {
    kernel.nvme_multipath = "N";
  }
  for (const char* sign : {"/.dockerenv", "/run/.containerenv"}) {
    if (files.exists(sign)) kernel.container = fmt::format("{} exists", sign);
  }
  for (const std::string& card : files.list("/sys/class/infiniband")) {
    const std::string ports = "/sys/class/infiniband/" + card + "/ports/";
    for (const std::string& port : files.list(ports)) {
      kernel.rdma_ports[card + "/" + port] = port_state(files.line(ports + port + "/state"));
    }
  }
  return kernel;
}

Driver gather_driver(MachineFiles& files, const Observations& observed) {
  Driver driver{.cuda_version = observed.number<int>("cuda.version"),
                .start_error = observed.number<int>("cuda.error"),
                .problem = observed.text("cuda.problem"),
                .has_started = observed.number<int>("cuda.gpus") > 0};
  const std::string banner =
      field(files.read("/proc/driver/nvidia/version").value_or(""), "NVRM version:").value_or("");
  for (const std::string_view word : base::split(banner, ' ')) {
    if (driver.version.empty()) driver.version = if_version(word);
  }
  if (!driver.version.empty()) driver.is_open = contains(banner, "Open Kernel Module");
  driver.registry = field(files.read("/proc/driver/nvidia/params").value_or(""), "RegistryDwords:");
  driver.library_version = observed.values.empty() ? library_version(files, "libcuda.so.")
                                                   : if_version(observed.text("cuda.library"));
  return driver;
}

NvidiaFs gather_nvidia_fs(MachineFiles& files, const std::string& release) {
  const std::string folder = "/proc/driver/nvidia-fs/";
  NvidiaFs module{
      .is_loaded = files.exists(folder),
      .version = if_version(field(files.line(folder + "version"), "version:").value_or("")),
      .acs_bridges = column(files.read(folder + "bridges"), 0),
      .source_version = newest_named(files, {"/usr/src"}, "nvidia-fs-")};
  if (module.acs_bridges && pci_chain(join(*module.acs_bridges, "/")) != *module.acs_bridges) {
    module.acs_bridges.reset();
  }
  module.hooked_drivers = column(files.read(folder + "modules"), 0);
  if (module.hooked_drivers) {
    Names& names = *module.hooked_drivers;
    if (std::ranges::all_of(names, [](const auto& name) { return name.ends_with(':'); })) {
      for (std::string& name : names) name.pop_back();
    } else {
      module.hooked_drivers.reset();
    }
  }
  constexpr unsigned most_devices = 64;
  const unsigned count = files.number<unsigned>(folder + "devcount").value_or(1);
  for (unsigned i = 0; module.is_loaded && i < std::clamp(count, 1U, most_devices); ++i) {
    std::string node = fmt::format("/dev/nvidia-fs{}", i);
    if (!files.exists(node)) module.missing_devices.push_back(std::move(node));
  }
  const auto built = files.read("/lib/modules/" + release + "/modules.dep", [](auto text) {
    return lines_with(text, {"/nvidia-fs.ko", "/nvidia_fs.ko"});
  });
  if (built) module.is_built = !built->empty();
  return module;
}

CuFile gather_cufile(MachineFiles& files, const Observations& observed) {
  std::string path = observed.text("env.CUFILE_ENV_PATH_JSON");
  if (path.empty()) path = "/etc/cufile.json";
  return {.version = observed.values.empty() ? library_version(files, "libcufile.so.")
                                             : if_version(observed.text("cufile.version")),
          .problem = observed.text("cufile.problem"),
          .has_statistics = observed.flag("cufile.statistics"),
          .settings = parse_settings(path, files.peek(path, CuFileSettings::largest + 1))};
}

}  // namespace

Facts gather(MachineFiles& files, const Observations& observed, Names paths) {
  Facts facts{.observed = observed, .child_failure = observed.text("child.failure")};
  facts.kernel = gather_kernel(files, observed);
  facts.driver = gather_driver(files, observed);
  facts.nvidia_fs = gather_nvidia_fs(files, facts.kernel.release);
  facts.cufile = gather_cufile(files, observed);
  gather_places(files, std::move(paths), facts);
  gather_devices(files, facts);
  return facts;
}

}  // namespace headrace::cli::doctor
