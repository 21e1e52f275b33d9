// The mount table, and the way from a path down to its mount, its volume and its drives.

#include <algorithm>

#include <fmt/core.h>

#include "doctor/facts/facts.hpp"

namespace headrace::cli::doctor {
namespace {

constexpr std::size_t most_layers = 256;  // A saved machine's links may run in a circle.

std::string last_name(const std::string& path) { return path.substr(path.rfind('/') + 1); }

std::string whole_disk(MachineFiles& files, const std::string& device) {
  return files.exists(device + "/partition") ? device.substr(0, device.rfind('/')) : device;
}

/// With multipath, a namespace is listed under its subsystem, beside links to the controllers.
std::string nvme_controller(MachineFiles& files, const std::string& disk) {
  std::string parent = disk.substr(0, disk.rfind('/'));
  if (files.exists(parent + "/transport")) return parent;
  for (const std::string& name : files.list(parent, "nvme")) {
    const std::string controller = parent + "/" + name;
    if (files.exists(controller + "/transport")) return files.resolve(controller).value_or(parent);
  }
  return parent;
}

Drive gather_drive(MachineFiles& files, const std::string& disk) {
  Drive drive{.name = last_name(disk)};
  drive.is_nvme = drive.name.starts_with("nvme") && !drive.name.starts_with("nvmesh");
  const std::string controller = drive.is_nvme ? nvme_controller(files, disk) : disk;
  if (const Names chain = pci_chain(controller); !chain.empty()) drive.address = chain.back();
  if (!drive.is_nvme) return drive;
  drive.transport = files.line(controller + "/transport");
  if (!is_one_of(drive.transport, {"pcie", "rdma", "tcp", "fc", "loop"})) drive.transport.clear();
  drive.metadata_bytes = files.number<unsigned>(disk + "/metadata_bytes");
  std::string format = files.line(disk + "/integrity/format");
  if (is_one_of(format, {"none", "nop"}) || contains(format, "-DIF-")) {
    drive.integrity = std::move(format);
  }
  return drive;
}

/// The prefix of a device-mapper UUID, such as "LVM-". The rest is private.
std::string mapper_kind(std::string_view uuid) {
  const std::size_t dash = uuid.find('-');
  return dash == std::string_view::npos ? "" : std::string{uuid.substr(0, dash + 1)};
}

std::string raid_level(MachineFiles& files, const std::string& disk) {
  std::string level = files.line(disk + "/md/level");
  const bool is_level =
      is_one_of(level, {"linear", "raid0", "raid1", "raid4", "raid5", "raid6", "raid10"});
  return is_level ? level : "";
}

std::optional<Volume> gather_volume(MachineFiles& files, const std::string& numbers) {
  const auto top = files.resolve("/sys/dev/block/" + numbers);
  if (!top) return std::nullopt;
  Volume volume{
      .name = last_name(*top),
      .block_size = files.number<unsigned>(whole_disk(files, *top) + "/queue/logical_block_size"),
      .udev = files.read("/run/udev/data/b" + numbers, [](auto text) {
        return lines_with(text, {"E:ID_FS_USAGE=", "E:ID_FS_TYPE=", "E:MD_LEVEL="});
      })};
  Names layers{*top};
  for (std::size_t i = 0; i < layers.size() && i < most_layers; ++i) {
    const std::string disk = whole_disk(files, layers[i]);
    const bool is_mapped = files.exists(disk + "/dm");
    if (is_mapped && volume.mapper != "CRYPT") {
      const std::string kind = files.read(disk + "/dm/uuid", mapper_kind).value_or("");
      volume.mapper = kind.substr(0, kind.find('-'));
    }
    const bool is_raid = files.exists(disk + "/md");
    if (is_raid) volume.raid_levels.push_back(raid_level(files, disk));
    const Names members = files.list(disk + "/slaves");
    for (const std::string& member : members) {
      if (auto below = files.resolve(disk + "/slaves/" + member)) layers.push_back(*below);
    }
    if (members.empty() && !is_mapped && !is_raid) {
      volume.drives.push_back(gather_drive(files, disk));
    }
  }
  return volume;
}

}  // namespace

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

void gather_places(MachineFiles& files, Names paths, Facts& facts) {
  const Observations& observed = facts.observed;
  const std::vector<Mount> mounts = parse_mounts(files.read(mount_table).value_or(""));
  const auto root = mount_of(mounts, "/", "");
  if (facts.kernel.container.empty() && root && root->type == "overlay") {
    facts.kernel.container = "the root is an overlay";
  }
  Names known;
  while (observed.values.contains(fmt::format("path.{}", known.size()))) {
    known.push_back(observed.text(fmt::format("path.{}", known.size())));
  }
  if (paths.empty()) paths = known.empty() ? Names{"/"} : known;

  for (std::string& path : paths) {
    std::size_t index = 0;
    while (index < known.size() && known[index] != path) ++index;
    const std::string key = fmt::format("path.{}", index);
    Place place{.path = std::move(path),
                .is_file = observed.flag(key + ".file") == true,
                .opens_direct = observed.flag(key + ".direct"),
                .alignment = observed.number<unsigned>(key + ".alignment"),
                .untried = observed.text(key + ".untried"),
                .key = key};
    place.mount = mount_of(mounts, place.path, observed.text(key + ".mount"));
    if (place.mount) place.volume = gather_volume(files, place.mount->device);
    if (place.volume && place.mount->type == "ext4") {
      const auto mode = files.read("/proc/fs/ext4/" + place.volume->name + "/options",
                                   [](auto text) { return lines_with(text, {"data="}); });
      place.ext4_mode = field(mode.value_or(""), "data=").value_or("");
    }
    facts.places.push_back(std::move(place));
  }
}

}  // namespace headrace::cli::doctor
