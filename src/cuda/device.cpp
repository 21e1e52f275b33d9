#include <fmt/core.h>

#include <headrace/device.hpp>
#include <headrace/error.hpp>

#include "base/text.hpp"
#include "cuda/driver.hpp"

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
