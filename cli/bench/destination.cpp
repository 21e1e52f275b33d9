#include "bench/destination.hpp"

#include <fmt/core.h>

#include <headrace/error.hpp>

#include "base/size.hpp"
#include "platform/limits.hpp"

namespace headrace::bench {

Buffer allocate_within_means(std::uint64_t size, Device device) {
  const auto available =
      device.is_host() ? platform::available_memory(platform::SystemFiles{}) : std::nullopt;
  if (!available || size <= *available) return {size, device};
  throw Error{{.code = ErrorCode::out_of_memory,
               .operation = fmt::format("allocate {} on host", base::format_size(size)),
               .cause = fmt::format("only {} are available", base::format_size(*available)),
               .hint = "Free some memory, or take a part with --size"}};
}

}  // namespace headrace::bench
