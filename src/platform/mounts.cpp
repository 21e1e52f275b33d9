#include "platform/mounts.hpp"

#include <fcntl.h>

#include <fmt/core.h>

#include "base/descriptor.hpp"
#include "base/text.hpp"
#include "platform/system_files.hpp"

namespace headrace::platform {

// statx tells this only from Linux 5.8.
std::optional<std::uint64_t> mount_id(const std::filesystem::path& path) {
  const base::Descriptor file{::open(path.c_str(), O_PATH | O_CLOEXEC)};
  if (!file) return std::nullopt;
  constexpr std::string_view label = "mnt_id:";
  const std::string facts = SystemFiles{}.read(fmt::format("/proc/self/fdinfo/{}", file.get()));
  for (const std::string_view line : base::split(facts, '\n')) {
    if (line.starts_with(label)) {
      return base::parse_integer<std::uint64_t>(base::trim(line.substr(label.size())));
    }
  }
  return std::nullopt;
}

}  // namespace headrace::platform
