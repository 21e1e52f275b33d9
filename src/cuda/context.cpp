#include "cuda/context.hpp"

#include <algorithm>
#include <array>
#include <atomic>

#include <fmt/core.h>

#include <headrace/device.hpp>
#include <headrace/error.hpp>

#include "base/text.hpp"
#include "cuda/driver.hpp"

namespace headrace::cuda {
namespace {

CUdevice handle_of(Device device) {
  int count = 0;
  check(driver().device_count(&count), "count the GPUs");
  count = std::min(count, max_devices);
  if (device.is_host() || device.index() < 0 || device.index() >= count) {
    throw Error{{.code = ErrorCode::no_device,
                 .operation = fmt::format("use {} as a GPU", to_string(device)),
                 .cause = count == 1 ? "the only GPU is cuda:0"
                                     : fmt::format("the GPUs are cuda:0 to cuda:{}", count - 1),
                 .hint = "Check `nvidia-smi -L` and CUDA_VISIBLE_DEVICES"}};
  }
  CUdevice handle{};
  check(driver().device_get(&handle, device.index()), "find the GPU");
  return handle;
}

/// Retained for the life of the process, as the CUDA runtime does.
CUcontext primary_context(Device device) {
  static std::array<std::atomic<CUcontext>, max_devices> contexts{};
  const auto index = static_cast<std::size_t>(device.index());
  CUcontext context =
      !device.is_host() && index < contexts.size() ? contexts[index].load() : nullptr;
  if (context == nullptr) {
    check(driver().context_retain(&context, handle_of(device)),
          fmt::format("start a context on {}", to_string(device)));
    contexts.at(index).store(context);
  }
  return context;
}

}  // namespace

ContextScope::ContextScope(Device device) : driver_{&driver()} {
  check(driver_->context_push(primary_context(device)), "enter the GPU's context");
  driver_->exchange_capture_mode(&capture_mode_);
}

ContextScope::~ContextScope() {
  driver_->exchange_capture_mode(&capture_mode_);
  CUcontext popped = nullptr;
  driver_->context_pop(&popped);
}

int attribute(Device device, CUdevice_attribute which) {
  int value = 0;
  check(driver().device_attribute(&value, which, handle_of(device)), "describe the GPU");
  return value;
}

int compute_capability(Device device) {
  return (10 * attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)) +
         attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

int driver_version() {
  int version = 0;
  check(driver().version(&version), "ask for the driver's version");
  return version;
}

std::string name(Device device) {
  std::array<char, 256> text{};
  check(driver().device_name(text.data(), text.size(), handle_of(device)), "name the GPU");
  return text.data();
}

std::string pci_address(Device device) {
  std::array<char, 32> text{};
  check(driver().device_pci_address(text.data(), text.size(), handle_of(device)), "place the GPU");
  return text.data();
}

std::size_t memory_size(Device device) {
  std::size_t bytes = 0;
  check(driver().device_memory(&bytes, handle_of(device)), "ask for the GPU's memory");
  return bytes;
}

double memory_bandwidth(Device device) {
  constexpr double transfers_per_cycle = 2;
  const double hertz = 1e3 * attribute(device, CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE);
  const int bus_bits = attribute(device, CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH);
  return transfers_per_cycle * hertz * bus_bits / 8;
}

std::array<CUuuid, 2> uuids(Device device) {
  std::array<CUuuid, 2> both{};
  check(driver().device_uuid(&both[0], handle_of(device)), "identify the GPU");
  check(driver().instance_uuid(&both[1], handle_of(device)), "identify the GPU");
  return both;
}

}  // namespace headrace::cuda

namespace headrace {

Device Device::parse(std::string_view text) {
  const std::string name = base::lower_case(base::trim(text));
  if (name == "host" || name == "cpu") return host();
  if (name == "cuda") return cuda(0);
  if (constexpr std::string_view prefix = "cuda:"; name.starts_with(prefix)) {
    const auto index = base::parse_integer<int>(name.substr(prefix.size()));
    if (index && *index >= 0) return cuda(*index);
  }
  throw Error{{.code = ErrorCode::invalid_argument,
               .operation = fmt::format("use the device {}", base::quote(text)),
               .cause = "there is no such name",
               .hint = "Use host, cpu, cuda or cuda:N"}};
}

std::string to_string(Device device) {
  return device.is_host() ? "host" : fmt::format("cuda:{}", device.index());
}

int gpu_count() {
  try {
    int count = 0;
    cuda::check(cuda::driver().device_count(&count), "count the GPUs");
    return count;
  } catch (const Error&) {
    return 0;
  }
}

}  // namespace headrace
