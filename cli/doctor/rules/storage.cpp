// The file system, the block devices below it, and how it is mounted.

#include "doctor/rules/rules.hpp"

namespace headrace::cli::doctor {
namespace {

constexpr unsigned gds_block = 4096;

bool is_on_blocks(const Mount& mount) { return is_one_of(mount.type, {"ext4", "xfs"}); }

/// The kernel driver of a ScaleFlux or NVMesh drive. Empty for other drives.
std::string vendor_driver(const Drive& drive) {
  if (drive.name.starts_with("sfd")) return "sfxvdriver";
  return drive.name.starts_with("nvmesh") ? "nvmeib_common" : "";
}

/// What cuFile does with a file system that it cannot serve directly.
std::string cufile_behaviour_on(const std::string& type, const std::string& cufile_version) {
  const bool is_layer = is_one_of(type, {"tmpfs", "ramfs", "overlay", "squashfs"});
  if (!is_layer && !is_one_of(type, {"zfs", "btrfs"})) return "";
  const Version first{1, is_layer ? 16U : 17U, 0};
  if (parse_version(cufile_version) >= first) return "; cuFile serves it in compat mode only";
  return fmt::format("; before {}.{}, cuFile refuses its files with error 5027", first[0],
                     first[1]);
}

Finding check_file_system(const Facts& facts, const Place& place) {
  const Check check{"file-system", place.path};
  if (!place.mount) return check.unseen("the file system", mount_table);
  const Mount& mount = *place.mount;
  const std::string evidence =
      fmt::format("{} is mounted at {} as {}", mount.source, mount.point, mount.type);
  if (mount.type.starts_with("nfs") && !mount.option("proto").starts_with("rdma")) {
    return check.fail(
        "NFS needs the RDMA transport for GDS",
        fmt::format("{}, with proto={}", evidence, mount.option("proto")),
        fmt::format("# If the server offers RDMA, add proto=rdma,port=20049 to this mount's\n"
                    "# options, and mount it again.\n"
                    "findmnt --mountpoint {}; sudoedit /etc/fstab",
                    shell_quote(mount.point)));
  }
  if (mount.type == "panfs" && is_before(facts.cufile.version, {1, 19, 0})) {
    return check.fail("PanFS needs cuFile 1.19.1 or later",
                      fmt::format("{}; libcufile is {}", evidence, facts.cufile.version),
                      fixes::newest_cufile);
  }
  if (is_on_blocks(mount) || mount.type == "virtiofs" || !storage_driver(place).empty()) {
    return check.ok(fmt::format("{} can do GDS", mount.type), evidence);
  }
  return check.fail(
      fmt::format("{} cannot do GDS{}", mount.type,
                  cufile_behaviour_on(mount.type, facts.cufile.version)),
      evidence,
      fmt::format("{}{}",
                  facts.kernel.container.empty()
                      ? ""
                      : "# Give the container a volume of the host: -v /mnt/nvme:/data\n",
                  fixes::bare_nvme));
}

Finding check_drives(const Volume& volume, const Check& check) {
  Names names;
  for (const Drive& drive : volume.drives) {
    if (!drive.is_nvme && vendor_driver(drive).empty()) {
      const char* const kind = drive.name.starts_with("vd")   ? "a virtio disk"
                               : drive.name.starts_with("sd") ? "a SATA or SCSI disk"
                                                              : "not an NVMe drive";
      return check.fail(
          fmt::format("The data is on {}, which is {} and has no GDS", drive.name, kind),
          fmt::format("/sys/block/{} has no NVMe controller", drive.name), fixes::bare_nvme);
    }
    if (drive.is_nvme && drive.transport.empty()) {
      return check.unseen("the drive's transport",
                          "/sys/block/" + drive.name + "/device/transport");
    }
    if (drive.is_nvme && !is_one_of(drive.transport, {"pcie", "rdma"})) {
      return check.fail(
          "NVMe over fabrics needs the RDMA transport for GDS",
          fmt::format("{} uses {}", drive.name, drive.transport),
          "# Connect to the target with: nvme connect -t rdma\nsudo nvme list-subsys");
    }
    names.push_back(
        fmt::format("{} ({})", drive.name, drive.is_nvme ? drive.transport : vendor_driver(drive)));
  }
  if (names.empty()) return check.unseen("the drives", "/sys/block/" + volume.name + "/slaves");
  return check.ok(
      volume.is_raid() ? "The data is on a RAID of NVMe drives" : "The data is directly on NVMe",
      fmt::format("{} is on {}", volume.name, join(names, ", ")));
}

Finding check_block_stack(const CuFile& cufile, const Place& place) {
  const Check check{"block-device", place.path};
  if (!place.volume) {
    return check.unseen("the block device", "/sys/dev/block/" + place.mount->device);
  }
  const Volume& volume = *place.volume;
  if (volume.mapper) {
    const char* const kind = volume.mapper == "LVM"     ? "an LVM volume"
                             : volume.mapper == "CRYPT" ? "an encrypted volume"
                                                        : "a mapped volume";
    return check.fail(fmt::format("The data is on {}, and cuFile refuses device-mapper devices as "
                                  "\"Unsupported block device\"",
                                  kind),
                      fmt::format("{} is, or is on top of, a device-mapper device", volume.name),
                      fixes::bare_nvme);
  }
  if (has(volume.raid_levels, "")) {
    return check.unseen("the RAID's level", "/sys/block/" + volume.name + "/md/level");
  }
  const std::string layers = fmt::format("{} is {}", volume.name, join(volume.raid_levels, " on "));
  for (const std::string& level : volume.raid_levels) {
    if (is_one_of(level, {"raid0", "raid1", "raid10"})) continue;
    return check.fail("Of the RAID levels, only RAID0, RAID1 and RAID10 can do GDS", layers,
                      fixes::bare_nvme);
  }
  if (volume.is_mirrored() && is_before(cufile.version, {1, 19, 0})) {
    return check.fail("RAID1 and RAID10 need cuFile 1.19 or later",
                      fmt::format("{}; libcufile is {}", layers, cufile.version),
                      fixes::newest_cufile);
  }
  return check_drives(volume, check);
}

void check_metadata(const Place& place, GroupedFindings& groups) {
  const Check check{"nvme-metadata", place.path};
  Names clean;
  std::string unseen;
  for (const Drive& drive : place.volume->drives) {
    if (!drive.is_nvme) continue;
    const std::string folder = "/sys/block/" + drive.name;
    if (!drive.metadata_bytes && drive.integrity.empty()) {
      unseen = folder + "/metadata_bytes";
    } else if (drive.metadata_bytes ? drive.metadata_bytes == 0U : drive.integrity == "none") {
      clean.push_back(drive.name);
    } else {
      return groups.required.push_back(
          check.fail(fmt::format("{} is formatted with protection metadata", drive.name),
                     drive.metadata_bytes
                         ? fmt::format("{}/metadata_bytes is {}", folder, *drive.metadata_bytes)
                         : fmt::format("{}/integrity/format is {}", folder, drive.integrity),
                     fmt::format("# Find a format with no metadata. Then nvme format --lbaf=N\n"
                                 "# ERASES THE DRIVE, so move the data off first.\n"
                                 "sudo nvme id-ns -H {}",
                                 shell_quote("/dev/" + drive.name))));
    }
  }
  if (!unseen.empty()) {
    groups.advice.push_back(check.unseen("the drive's format", unseen));
  } else if (!clean.empty()) {
    groups.required.push_back(
        check.ok("No drive has protection metadata", "there is none on " + join(clean, ", ")));
  }
}

Finding check_ext4_mode(const Place& place) {
  const Check check{"ext4-mode", place.path};
  const Mount& mount = *place.mount;
  const std::string listed = mount.option("data");
  const std::string evidence = fmt::format("the mount's options are {}", join(mount.options, ","));
  if (listed == "ordered") return check.ok("ext4 is mounted with data=ordered", evidence);
  const std::string mode = listed.empty() ? place.ext4_mode : listed;
  return check.fail(is_one_of(mode, {"", "ordered"})
                        ? "data=ordered is not given explicitly for this ext4 mount, so cuFile "
                          "says \"mount option not found in mount table\""
                        : fmt::format("ext4 runs with data={}, and GDS needs data=ordered", mode),
                    evidence, fixes::ordered_mode);
}

Finding check_udev(const Place& place) {
  const Check check{"udev", place.path};
  const Volume& volume = *place.volume;
  const std::string file = "/run/udev/data/b" + place.mount->device;
  if (!volume.udev) {
    return check.fail(
        "udev has no record of the device, so cuFile refuses its files with error 5027",
        file + " is missing or unreadable", fixes::udev);
  }
  for (const std::string_view key : {"ID_FS_USAGE", "ID_FS_TYPE", "MD_LEVEL"}) {
    const bool is_raid_key = key == "MD_LEVEL";
    if (field(*volume.udev, fmt::format("E:{}=", key))) continue;
    if (is_raid_key && (!volume.is_raid() || !volume.name.starts_with("md"))) continue;
    return check.fail(
        fmt::format("udev's record of the device lacks {}, which cuFile needs", key),
        fmt::format("{} has no E:{}", file, key),
        is_raid_key ? "# Take --no-devices out of the rule's mdadm call, then trigger udev again.\n"
                      "sudoedit /lib/udev/rules.d/63-md-raid-arrays.rules && sudo udevadm trigger"
                    : fixes::udev);
  }
  return check.ok("udev knows the device", file + " names its file system");
}

void check_direct_io(const Place& place, GroupedFindings& groups) {
  const Check check{"direct-io", place.path};
  if (place.opens_direct == false) {
    return groups.required.push_back(check.fail("Files here cannot be opened with O_DIRECT",
                                                "a test open was refused", fixes::bare_nvme));
  }
  const auto alignment =
      place.alignment || !place.volume ? place.alignment : place.volume->block_size;
  const std::string needs =
      alignment ? fmt::format("; it needs {}-byte alignment", *alignment) : "";
  const std::string evidence =
      (place.opens_direct ? "a test open succeeded" : "no file was opened") + needs;
  if (alignment > gds_block) {
    groups.advice.push_back(check.warn("Direct I/O here needs more than the 4 KiB alignment of GDS",
                                       evidence, "lsblk -o NAME,LOG-SEC,MOUNTPOINT"));
  } else if (place.opens_direct) {
    groups.advice.push_back(check.ok("O_DIRECT works", evidence));
  } else {
    groups.advice.push_back(check.unknown("Cannot see whether O_DIRECT works", evidence,
                                          "headrace doctor " + shell_quote(place.path)));
  }
}

}  // namespace

std::string storage_driver(const Place& place) {
  if (!place.mount) return "";
  const std::string& type = place.mount->type;
  if (type.starts_with("nfs")) return "rpcrdma";
  if (type == "lustre") return "lnet";
  if (type == "gpfs") return "mmfslinux";
  if (type == "wekafs") return "wekafsio";
  if (is_one_of(type, {"beegfs", "scatefs", "panfs"})) return type;
  if (!is_on_blocks(*place.mount)) return "";
  if (!place.volume || place.volume->drives.empty()) return "nvme";
  const Drive& drive = place.volume->drives.front();
  if (!drive.is_nvme) return vendor_driver(drive);
  return drive.transport == "rdma" ? "nvme_rdma" : "nvme";
}

void check_storage(const Facts& facts, const Place& place, GroupedFindings& groups) {
  groups.required.push_back(check_file_system(facts, place));
  if (place.mount && is_on_blocks(*place.mount)) {
    groups.required.push_back(check_block_stack(facts.cufile, place));
    if (place.volume) check_metadata(place, groups);
  }
  check_direct_io(place, groups);
}

void check_mount(const Place& place, GroupedFindings& groups) {
  if (!place.mount || !is_on_blocks(*place.mount)) return;
  if (place.mount->type == "ext4") groups.required.push_back(check_ext4_mode(place));
  if (place.volume) groups.required.push_back(check_udev(place));
}

}  // namespace headrace::cli::doctor
