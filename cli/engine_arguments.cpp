#include "engine_arguments.hpp"

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/text.hpp"
#include "cuda/context.hpp"

namespace headrace::cli {

Target choose_target(std::optional<Device> device) {
  Target host{.device = Device::host(), .description = "host memory", .notes = {}};
  if (device && device->is_host()) return host;
  try {
    const Device gpu = device.value_or(Device::cuda(0));
    return {.device = gpu,
            .description = fmt::format("{} ({})", to_string(gpu), base::printable(cuda::name(gpu))),
            .notes = {}};
  } catch (const Error& error) {
    if (device || error.code() != ErrorCode::no_device) throw;
    host.notes.push_back(
        fmt::format("no GPU can be used, so host memory was filled: {}", error.details().cause));
    return host;
  }
}

}  // namespace headrace::cli
