#include "doctor/facts/mounts.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "base/text.hpp"

namespace headrace::diagnose {

std::string Mount::option(std::string_view name) const {
  return field(join(options, "\n"), fmt::format("{}=", name)).value_or("");
}

std::vector<Mount> parse_mounts(std::string_view table) {
  std::vector<Mount> mounts;
  for (const std::string_view line : base::split(table, '\n')) {
    // ID PARENT DEVICE ROOT POINT OPTIONS [TAG...] - TYPE [SOURCE] OPTIONS
    const std::size_t dash = line.find(" - ");
    if (dash == std::string_view::npos) continue;
    const Names head = split_names(line.substr(0, dash), ' ');
    const Names tail = split_names(base::trim(line.substr(dash + 3)), ' ');
    if (head.size() < 6 || tail.size() < 2 || !head[4].starts_with('/')) continue;
    mounts.push_back({.id = head[0],
                      .device = head[2],
                      .point = unescape(head[4]),
                      .type = tail[0],
                      .source = tail.size() > 2 ? unescape(tail[1]) : "none",
                      .options = split_names(tail.back(), ',')});
  }
  return mounts;
}

std::string format_mount(const Mount& mount) {
  return fmt::format("{} 1 {} / {} rw - {} {} {}\n", mount.id, mount.device, escape(mount.point),
                     mount.type, escape(mount.source),
                     mount.options.empty() ? "rw" : join(mount.options, ","));
}

std::optional<Mount> mount_of(std::span<const Mount> mounts, std::string_view path,
                              std::string_view id) {
  const auto known = std::ranges::find(mounts, id, &Mount::id);
  if (known != mounts.end()) return *known;
  std::optional<Mount> best;
  for (const Mount& mount : mounts) {
    const bool is_inside =
        mount.point == "/" || path == mount.point || path.starts_with(mount.point + "/");
    if (is_inside && (!best || mount.point.size() >= best->point.size())) best = mount;
  }
  return best;
}

}  // namespace headrace::diagnose
