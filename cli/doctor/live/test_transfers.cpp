#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <future>
#include <span>
#include <string>

#include <fmt/core.h>

#include <headrace/buffer.hpp>
#include <headrace/error.hpp>
#include <headrace/file.hpp>

#include "base/clock.hpp"
#include "base/shared_library.hpp"
#include "cuda/context.hpp"
#include "cuda/cufile.hpp"
#include "doctor/live/observe.hpp"
#include "doctor/text.hpp"
#include "platform/system_files.hpp"
#include "storage/local/open_file.hpp"
#include "test_data.hpp"

namespace headrace::cli::doctor {
namespace {

// NVML's header is not among those that the build fetches, and these layouts are part of its ABI.
struct Bar1Memory {
  std::uint64_t total, free, used;
};

struct PciInfo {
  std::array<char, 16> short_address;
  unsigned domain, bus, device, device_id, subsystem_id;
  std::array<char, 32> address;
};

/// The functions of libnvidia-ml. Each returns 0 for success.
struct Nvml {
  base::SharedLibrary library{"libnvidia-ml.so.1"};

  int (*init)() = library.required("nvmlInit_v2");
  int (*find)(const char*, void**) = library.required("nvmlDeviceGetHandleByPciBusId_v2");
  int (*bar1)(void*, Bar1Memory*) = library.required("nvmlDeviceGetBAR1MemoryInfo");
  int (*link_state)(void*, unsigned, int*) = library.required("nvmlDeviceGetNvLinkState");
  int (*peer_type)(void*, unsigned, int*) = library.required("nvmlDeviceGetNvLinkRemoteDeviceType");
  int (*peer)(void*, unsigned, PciInfo*) = library.required("nvmlDeviceGetNvLinkRemotePciInfo_v2");
};

std::string far_end(const Nvml& nvml, void* gpu, unsigned link) {
  constexpr int a_switch = 2;
  if (int type = 0; nvml.peer_type(gpu, link, &type) == 0 && type == a_switch) return "NVSwitch";
  PciInfo peer{};
  // A peer outside a virtual machine has an address of all ones.
  if (nvml.peer(gpu, link, &peer) != 0 || peer.domain == ~0U) return "unknown";
  return fmt::format("{:04x}:{:02x}:{:02x}.0", peer.domain, peer.bus, peer.device);
}

/// Records the use of BAR1 and the NVLinks of the GPUs at `addresses`, as far as NVML knows them.
void ask_nvml(std::span<const std::string> addresses, const Recorder& record) {
  constexpr unsigned most_links = 36;
  const Nvml nvml;
  if (!nvml.library.problem().empty() || nvml.init() != 0) return;
  for (std::size_t index = 0; index < addresses.size(); ++index) {
    void* gpu = nullptr;
    if (nvml.find(addresses[index].c_str(), &gpu) != 0) continue;
    if (Bar1Memory memory{}; nvml.bar1(gpu, &memory) == 0) {
      record(fmt::format("gpu.{}.bar1_used", index), std::to_string(memory.used));
    }
    Names peers;
    for (unsigned link = 0; link < most_links; ++link) {
      int is_active = 0;
      if (nvml.link_state(gpu, link, &is_active) == 0 && is_active == 1) {
        peers.push_back(far_end(nvml, gpu, link));
      }
    }
    record(fmt::format("gpu.{}.nvlinks", index), join(peers, " "));
  }
}

constexpr std::size_t test_size = base::mib;

/// The library's file name ends in the version of the driver that it came with.
std::string libcuda_version(const cuda::Driver& api) {
  Dl_info info{};
  if (::dladdr(reinterpret_cast<void*>(api.init), &info) == 0) return "";
  std::error_code ignored;
  const std::string name = std::filesystem::canonical(info.dli_fname, ignored).filename();
  const std::string version = field(name, "libcuda.so.").value_or("");
  return parse_version(version) >= Version{100, 0, 0} ? version : "";
}

/// Returns the number of GPUs.
int start_cuda(const Recorder& record) try {
  if (const cuda::Driver api; api.library.problem().empty()) {
    if (int version = 0; api.version(&version) == CUDA_SUCCESS) {
      record("cuda.version", std::to_string(version));
    }
    record("cuda.library", libcuda_version(api));
    record("cuda.error", std::to_string(api.init(0)));
  }
  int count = 0;
  cuda::check(cuda::driver().device_count(&count), "count the GPUs");
  return count;
} catch (const Error& error) {
  record("cuda.problem", error.details().cause);
  return 0;
}

/// Loads cuFile, which is harmless, and does not open it.
void describe_cufile(const Recorder& record) try {
  const cuda::CuFileTable& api = cuda::cufile();
  record("cufile.statistics", api.statistics != nullptr ? "1" : "0");
  if (int version = 0; api.version != nullptr && api.version(&version).err == CU_FILE_SUCCESS) {
    record("cufile.version", fmt::format("{}.{}", version / 1000, version % 1000 / 10));
  }
} catch (const Error& error) {
  record("cufile.problem", error.details().cause);
}

/// Returns the GPU's address.
std::string describe_gpu(Device gpu, const Recorder& record) {
  const std::string key = fmt::format("gpu.{}.", gpu.index());
  std::string address = base::lower_case(cuda::pci_address(gpu));
  record(key + "name", cuda::name(gpu));
  record(key + "address", address);
  for (const auto& [name, which] :
       {std::pair{"major", CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
        {"rdma", CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED},
        {"dmabuf", CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED}}) {
    record(key + name, std::to_string(cuda::attribute(gpu, which)));
  }
  return address;
}

/// An idle GPU slows its PCIe link, so this reads the link's speed right after some copies.
void describe_busy_gpu(Device gpu, const Recorder& record) {
  const std::string key = fmt::format("gpu.{}.", gpu.index());
  std::size_t free = 0;
  std::size_t total = 0;
  cuda::check(cuda::ContextScope { gpu } -> memory_info(&free, &total), "ask for the GPU's memory");
  record(key + "memory", std::to_string(total));
  const platform::SystemFiles system;
  const std::string speed = fmt::format("/sys/bus/pci/devices/{}/current_link_speed",
                                        base::lower_case(cuda::pci_address(gpu)));
  if (!system.exists(speed)) return;
  const Buffer source{test_size, gpu, {.kind = MemoryKind::pinned}};
  Buffer destination{test_size, gpu};
  for (const auto start = base::Clock::now(); base::seconds_since(start) < 0.1;) {
    copy(destination, source);
  }
  record(key + "link_speed", base::trim(system.read(speed)));
}

/// Whole blocks, where there are any, read with no help from the engine.
Bytes start_of(const std::string& path) {
  const storage::OpenFile file{path, O_RDONLY};
  const std::size_t size = std::min(test_size, file.version().size);
  return read_plainly(file, 0, size < 4 * base::kib ? size : base::align_down(size, 4 * base::kib));
}

/// Runs `move` by the route gds, or else as the engine chooses. True if it was direct.
bool try_transfer(const std::function<Report(const TransferOptions&)>& move, Device device,
                  const std::string& key, const Recorder& record) try {
  std::optional<Report> report;
  try {
    if (!device.is_host()) report = move({.route = Route::gds});
  } catch (const Error& error) {
    constexpr std::string_view preamble = "the route gds was forced, but ";
    record(key + "refusal", field(error.details().cause, preamble).value_or(error.details().cause));
  }
  if (!report) report = move({.route = device.is_host() ? Route::host : Route::staged});
  const auto most =
      std::ranges::max_element(report->routes, {}, [](auto& route) { return route.second; });
  if (most == report->routes.end()) throw std::runtime_error{"the file has become empty"};
  record(key + "route", most->first);
  return most->first == to_string(Route::gds);
} catch (const std::exception& error) {
  record(key + "error", error.what());
  return false;
}

void try_path(const TestPath& test_path, Device device, const Engine& engine,
              const Recorder& record) {
  const std::string key = fmt::format("{}.{}.", test_path.key, to_string(device));
  Bytes expected;
  Buffer memory;
  const auto read = [&](const TransferOptions& options) {
    expected = start_of(test_path.file);
    memory = Buffer{expected.size(), device};
    fill(memory, 0xa5);
    Report report = File{test_path.file, Mode::read, engine}.read(memory, 0, options);
    require_bytes("what was read", memory, expected);
    return report;
  };
  const auto write = [&](const TransferOptions& options) {
    const std::string path = fmt::format("{}/written-{}", test_path.scratch, device.index());
    Report report = File{path, Mode::write, engine}.write(memory, 0, options);
    require_bytes("what was written", start_of(path), expected);
    return report;
  };
  if (try_transfer(read, device, key + "read.", record) && !test_path.scratch.empty()) {
    try_transfer(write, device, key + "write.", record);
  }
}

void try_device(std::span<const TestPath> test_paths, Device device, const Recorder& record) {
  const Engine engine{{.threads = 1, .staging_limit = 32 * base::mib}};
  for (const TestPath& test_path : test_paths) try_path(test_path, device, engine, record);
  try {
    if (!device.is_host()) describe_busy_gpu(device, record);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the transfers have met it too.
  }
}

/// What the offsets of O_DIRECT must be multiples of. It is 0 if unknown, as before Linux 6.1.
std::uint32_t direct_io_alignment(const std::string& path) {
  // STATX_DIOALIGN and stx_dio_offset_align are newer than the headers that a wheel is built with.
  constexpr unsigned wanted = 0x2000;
  constexpr std::size_t field_offset = 0x9c;
  struct statx status{};
  std::uint32_t alignment = 0;
  if (::statx(AT_FDCWD, path.c_str(), 0, wanted, &status) == 0 && (status.stx_mask & wanted) != 0) {
    std::memcpy(&alignment, &std::as_bytes(std::span{&status, 1})[field_offset], sizeof alignment);
  }
  return alignment;
}

/// Makes the file if need be, and tries O_DIRECT on it. False if it cannot be made or read.
bool prepare(TestPath& test_path, const Recorder& record) try {
  if (!test_path.scratch.empty()) {
    test_path.file = test_path.scratch + "/sample";
    Bytes bytes = random_bytes(test_size);
    const storage::OpenFile file{test_path.file, O_RDWR | O_CREAT};
    file.write_fully({.offset = 0, .memory = bytes.data(), .length = bytes.size()});
  }
  start_of(test_path.file);  // If even a plain read fails, no route is to blame.
  const storage::OpenFile file{test_path.file, O_RDONLY};
  record(test_path.key + ".direct", file.direct() ? "1" : "0");
  if (const std::uint32_t alignment = direct_io_alignment(test_path.file); alignment > 0) {
    record(test_path.key + ".alignment", std::to_string(alignment));
  }
  return true;
} catch (const Error& error) {
  record(test_path.key + ".untried", error.what());
  return false;
}

}  // namespace

void run_test_transfers(std::span<const TestPath> test_paths, const Recorder& record) {
  std::vector<TestPath> ready;
  for (TestPath test_path : test_paths) {
    if (prepare(test_path, record)) ready.push_back(std::move(test_path));
  }
  const int gpus = start_cuda(record);
  if (gpus == 0) return try_device(ready, Device::host(), record);

  Names addresses;
  for (int index = 0; index < gpus; ++index) {
    addresses.push_back(describe_gpu(Device::cuda(index), record));
  }
  record("cuda.gpus", std::to_string(gpus));
  const std::string release = platform::SystemFiles{}.read("/proc/sys/kernel/osrelease");
  if (!contains(base::lower_case(release), "microsoft")) describe_cufile(record);

  // Side by side, since each GPU takes a second or two.
  std::vector<std::future<void>> tasks;
  tasks.push_back(std::async(std::launch::async, [&] { ask_nvml(addresses, record); }));
  for (int index = 0; index < gpus; ++index) {
    tasks.push_back(std::async(std::launch::async,
                               [&, index] { try_device(ready, Device::cuda(index), record); }));
  }
  for (std::future<void>& task : tasks) task.get();
}

}  // namespace headrace::cli::doctor
