#include "cuda/driver.hpp"

#include <atomic>

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/per_process.hpp"

namespace headrace::cuda {
namespace {

constexpr int oldest_version = 12000;
constexpr pid_t nobody = 0;
constexpr pid_t retired = -1;

/// The process in which the driver was seen running. A forked child inherits its parent's number.
std::atomic<pid_t> owner{nobody};

const Driver& table() {
  static const auto* const loaded = new base::Lazy<Driver>;
  return loaded->get([] { return Driver{}; });
}

void take_ownership() {
  pid_t expected = nobody;
  owner.compare_exchange_strong(expected, base::process_id());
}

Error unusable(std::string cause, std::string hint) {
  return Error{{.code = ErrorCode::no_device,
                .operation = "use a GPU",
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

Error forked() {
  return unusable("this process was forked after CUDA had started",
                  "Start it by spawn or exec, or use host memory in it");
}

void check_installation(const Driver& api) {
  if (!api.library.is_loaded()) {
    throw unusable(fmt::format("no NVIDIA driver is installed ({})", api.library.problem()),
                   "Install driver 525 or later, on Ubuntu with `sudo ubuntu-drivers install`. Or "
                   "give the container `--gpus all`, or use the host");
  }
  constexpr const char* upgrade =
      "Install driver 525 (CUDA 12.0) or later, on Ubuntu with `sudo ubuntu-drivers install`";
  int version = 0;
  if (api.version != nullptr && api.version(&version) == CUDA_SUCCESS && version < oldest_version) {
    throw unusable(fmt::format("the NVIDIA driver is too old: it supports CUDA {}.{}",
                               version / 1000, version % 1000 / 10),
                   upgrade);
  }
  if (!api.library.problem().empty()) {
    throw unusable(fmt::format("libcuda.so.1 is unfit: {}", api.library.problem()), upgrade);
  }
}

void start(const Driver& api) {
  switch (const CUresult result = api.init(0)) {
    case CUDA_SUCCESS: return;
    case CUDA_ERROR_NOT_INITIALIZED: throw forked();
    case CUDA_ERROR_NO_DEVICE:
      throw unusable("the NVIDIA driver sees no GPU",
                     "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES, or use the host");
    case CUDA_ERROR_STUB_LIBRARY:
      throw unusable("libcuda.so.1 is the toolkit's stub, not a driver",
                     "Take the stubs folder out of LD_LIBRARY_PATH");
    default:
      throw unusable(fmt::format("the NVIDIA driver did not start: {}", describe(result)),
                     "Check `nvidia-smi`; after a driver update, reboot");
  }
}

}  // namespace

const Driver& driver() {
  const Driver& api = table();
  const pid_t process = owner.load();
  if (process == base::process_id()) return api;
  if (process == retired) throw unusable("the process is exiting", "");
  if (process != nobody) throw forked();
  check_installation(api);
  start(api);
  take_ownership();
  return api;
}

const Driver* running_driver() {
  const Driver& api = table();
  if (!api.library.problem().empty()) return nullptr;
  int count = 0;
  if (owner.load() == nobody && api.device_count(&count) == CUDA_SUCCESS) take_ownership();
  return owner.load() == base::process_id() ? &api : nullptr;
}

bool driver_is_installed() { return table().library.is_loaded(); }

void retire_driver() noexcept { owner.store(retired); }

std::string describe(CUresult result) {
  const char* name = nullptr;
  const char* text = nullptr;
  if (table().error_name(result, &name) != CUDA_SUCCESS ||
      table().error_string(result, &text) != CUDA_SUCCESS) {
    return fmt::format("CUDA error {}", static_cast<int>(result));
  }
  return fmt::format("{} ({})", name, text);
}

void check(CUresult result, std::string_view operation, std::source_location where) {
  if (result == CUDA_SUCCESS) return;
  const bool is_full = result == CUDA_ERROR_OUT_OF_MEMORY;
  throw Error{{.code = is_full ? ErrorCode::out_of_memory : ErrorCode::device,
               .operation = std::string{operation},
               .cause = describe(result),
               .hint = is_full ? "See what holds the GPU's memory with `nvidia-smi`"
                               : "Earlier GPU work may be the cause; check it, and `nvidia-smi`"},
              where};
}

bool check_done(CUresult result, std::string_view operation, std::source_location where) {
  if (result == CUDA_ERROR_NOT_READY) return false;
  check(result, operation, where);
  return true;
}

}  // namespace headrace::cuda
