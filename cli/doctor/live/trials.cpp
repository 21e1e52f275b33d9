#include "doctor/live/trials.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <filesystem>
#include <future>
#include <random>

#include <fmt/core.h>

#include <headrace/buffer.hpp>
#include <headrace/error.hpp>
#include <headrace/file.hpp>

#include "base/clock.hpp"
#include "cuda/context.hpp"
#include "cuda/cufile.hpp"
#include "doctor/live/nvml.hpp"
#include "doctor/words.hpp"
#include "platform/system_files.hpp"
#include "storage/local/open_file.hpp"

namespace headrace::diagnose {
namespace {

using Bytes = std::vector<std::byte>;

constexpr std::size_t trial_size = base::mib;

/// Its name ends in the version of the driver that it came with.
std::string libcuda_version(const cuda::Driver& api) {
  Dl_info info{};
  if (::dladdr(reinterpret_cast<void*>(api.init), &info) == 0) return "";
  std::error_code ignored;
  const std::string name = std::filesystem::canonical(info.dli_fname, ignored).filename();
  const std::string version = field(name, "libcuda.so.").value_or("");
  return parse_version(version) >= Version{100, 0, 0} ? version : "";
}

/// The number of GPUs.
int start_cuda(const Tell& tell) try {
  if (const cuda::Driver api; api.library.problem().empty()) {
    if (int version = 0; api.version(&version) == CUDA_SUCCESS) {
      tell("cuda.version", std::to_string(version));
    }
    tell("cuda.library", libcuda_version(api));
    tell("cuda.error", std::to_string(api.init(0)));
  }
  int count = 0;
  cuda::check(cuda::driver().device_count(&count), "count the GPUs");
  return count;
} catch (const Error& error) {
  tell("cuda.problem", error.details().cause);
  return 0;
}

/// Loads cuFile, which is harmless, and does not open it.
void describe_cufile(const Tell& tell) try {
  const cuda::CuFileTable& api = cuda::cufile();
  tell("cufile.statistics", api.statistics != nullptr ? "1" : "0");
  if (int version = 0; api.version != nullptr && api.version(&version).err == CU_FILE_SUCCESS) {
    tell("cufile.version", fmt::format("{}.{}", version / 1000, version % 1000 / 10));
  }
} catch (const Error& error) {
  tell("cufile.problem", error.details().cause);
}

/// Gives the GPU's address.
std::string describe_gpu(Device gpu, const Tell& tell) {
  const std::string key = fmt::format("gpu.{}.", gpu.index());
  std::string address = base::lower_case(cuda::pci_address(gpu));
  tell(key + "name", cuda::name(gpu));
  tell(key + "address", address);
  for (const auto& [name, which] :
       {std::pair{"major", CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
        {"rdma", CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED},
        {"dmabuf", CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED}}) {
    tell(key + name, std::to_string(cuda::attribute(gpu, which)));
  }
  return address;
}

/// An idle GPU slows its link, so this looks while it copies.
void describe_busy_gpu(Device gpu, const Tell& tell) {
  const std::string key = fmt::format("gpu.{}.", gpu.index());
  std::size_t free = 0;
  std::size_t total = 0;
  cuda::check(cuda::ContextScope { gpu } -> memory_info(&free, &total), "ask for the GPU's memory");
  tell(key + "memory", std::to_string(total));
  const platform::SystemFiles system;
  const std::string speed = fmt::format("/sys/bus/pci/devices/{}/current_link_speed",
                                        base::lower_case(cuda::pci_address(gpu)));
  if (!system.exists(speed)) return;
  const Buffer source{trial_size, gpu, {.kind = MemoryKind::pinned}};
  Buffer destination{trial_size, gpu};
  for (const auto start = base::Clock::now(); base::seconds_since(start) < 0.1;) {
    copy(destination, source);
  }
  tell(key + "link_speed", base::trim(system.read(speed)));
}

/// Whole blocks, where there are any, read with no help from the engine.
Bytes start_of(const std::string& path) {
  const storage::OpenFile file{path, O_RDONLY};
  const std::size_t size = std::min(trial_size, file.version().size);
  Bytes bytes(size < 4 * base::kib ? size : base::align_down(size, 4 * base::kib));
  file.read_fully({.offset = 0, .memory = bytes.data(), .length = bytes.size()});
  return bytes;
}

void require_same(const Bytes& found, const Bytes& expected) {
  const auto wrong = std::ranges::mismatch(found, expected).in2;
  if (wrong == expected.end()) return;
  throw std::runtime_error{fmt::format("byte {} arrived wrong", wrong - expected.begin())};
}

/// Runs `move` by the route gds, or else as the engine chooses. True if it was direct.
bool try_transfer(const std::function<Report(const TransferOptions&)>& move, Device device,
                  const std::string& key, const Tell& tell) try {
  std::optional<Report> report;
  try {
    if (!device.is_host()) report = move({.route = Route::gds});
  } catch (const Error& error) {
    constexpr std::string_view preamble = "the route gds was forced, but ";
    tell(key + "refusal", field(error.details().cause, preamble).value_or(error.details().cause));
  }
  if (!report) report = move({.route = device.is_host() ? Route::host : Route::staged});
  const auto most =
      std::ranges::max_element(report->routes, {}, [](auto& route) { return route.second; });
  if (most == report->routes.end()) throw std::runtime_error{"the file has become empty"};
  tell(key + "route", most->first);
  return most->first == to_string(Route::gds);
} catch (const std::exception& error) {
  tell(key + "error", error.what());
  return false;
}

void try_sample(const Sample& sample, Device device, const Engine& engine, const Tell& tell) {
  const std::string key = fmt::format("{}.{}.", sample.key, to_string(device));
  Bytes expected;
  Buffer memory;
  const auto read = [&](const TransferOptions& options) {
    expected = start_of(sample.file);
    memory = Buffer{expected.size(), device};
    fill(memory, 0xa5);
    Report report = File{sample.file, Mode::read, engine}.read(memory, 0, options);
    Bytes found(expected.size());
    copy(found, memory);
    require_same(found, expected);
    return report;
  };
  const auto write = [&](const TransferOptions& options) {
    const std::string path = fmt::format("{}/written-{}", sample.scratch, device.index());
    Report report = File{path, Mode::write, engine}.write(memory, 0, options);
    require_same(start_of(path), expected);
    return report;
  };
  if (try_transfer(read, device, key + "read.", tell) && !sample.scratch.empty()) {
    try_transfer(write, device, key + "write.", tell);
  }
}

void try_device(std::span<const Sample> samples, Device device, const Tell& tell) {
  const Engine engine{{.threads = 1, .staging_limit = 32 * base::mib}};
  for (const Sample& sample : samples) try_sample(sample, device, engine, tell);
  try {
    if (!device.is_host()) describe_busy_gpu(device, tell);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the transfers have met it too.
  }
}

/// Makes the file if need be, and tries O_DIRECT on it. False if it cannot be made or read.
bool prepare(Sample& sample, const Tell& tell) try {
  if (!sample.scratch.empty()) {
    sample.file = sample.scratch + "/sample";
    Bytes bytes(trial_size);
    std::ranges::generate(bytes, [random = std::minstd_rand{std::random_device{}()}]() mutable {
      return static_cast<std::byte>(random() >> 8);
    });
    const storage::OpenFile file{sample.file, O_RDWR | O_CREAT};
    file.write_fully({.offset = 0, .memory = bytes.data(), .length = bytes.size()});
  }
  start_of(sample.file);  // What a plain read cannot do is no fault of a route.
  const storage::OpenFile file{sample.file, O_RDONLY};
  tell(sample.key + ".direct", file.direct() ? "1" : "0");
#ifdef STATX_DIOALIGN
  struct statx status{};
  if (::statx(AT_FDCWD, sample.file.c_str(), 0, STATX_DIOALIGN, &status) == 0 &&
      (status.stx_mask & STATX_DIOALIGN) != 0 && status.stx_dio_offset_align > 0) {
    tell(sample.key + ".alignment", std::to_string(status.stx_dio_offset_align));
  }
#endif
  return true;
} catch (const Error& error) {
  tell(sample.key + ".untried", error.what());
  return false;
}

}  // namespace

void run_trials(std::span<const Sample> samples, const Tell& tell) {
  std::vector<Sample> ready;
  for (Sample sample : samples) {
    if (prepare(sample, tell)) ready.push_back(std::move(sample));
  }
  const int gpus = start_cuda(tell);
  if (gpus == 0) return try_device(ready, Device::host(), tell);

  Names addresses;
  for (int index = 0; index < gpus; ++index) {
    addresses.push_back(describe_gpu(Device::cuda(index), tell));
  }
  tell("cuda.gpus", std::to_string(gpus));
  const std::string release = platform::SystemFiles{}.read("/proc/sys/kernel/osrelease");
  if (!holds(base::lower_case(release), "microsoft")) describe_cufile(tell);

  // Side by side, since each GPU takes a second or two.
  std::vector<std::future<void>> tasks;
  tasks.push_back(std::async(std::launch::async, [&] { ask_nvml(addresses, tell); }));
  for (int index = 0; index < gpus; ++index) {
    tasks.push_back(std::async(std::launch::async,
                               [&, index] { try_device(ready, Device::cuda(index), tell); }));
  }
  for (std::future<void>& task : tasks) task.get();
}

}  // namespace headrace::diagnose
