#include <pwd.h>
#include <zlib.h>

#include <cstdlib>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include <fmt/core.h>

#include "base/size.hpp"
#include "base/system_error.hpp"
#include "base/thread.hpp"
#include "doctor/examination.hpp"
#include "doctor/facts/sources.hpp"
#include "doctor/redaction.hpp"
#include "storage/local/replacement.hpp"

namespace headrace::cli::doctor {
namespace {

constexpr std::size_t block = 512;
constexpr std::size_t longest_name = 100;

/// One tar header, and the content behind it.
std::string member(char type, std::string_view name, std::string_view content,
                   std::string_view target = {}) {
  std::string bytes(block, '\0');
  const auto put = [&](std::size_t offset, std::string_view text) {
    text.copy(&bytes[offset], longest_name);
  };
  put(0, name);
  put(100, type == '0' ? "0000644" : "0000755");
  put(108, "0000000");  // The owner,
  put(116, "0000000");  // and the group.
  put(124, fmt::format("{:011o}", content.size()));
  put(136, "00000000000");  // The time.
  put(148, "        ");     // The checksum counts as spaces in itself.
  bytes[156] = type;
  put(157, target);
  put(257, "ustar");
  put(263, "00");
  unsigned checksum = 0;
  for (const char byte : bytes) checksum += static_cast<unsigned char>(byte);
  put(148, fmt::format("{:06o}{}", checksum, '\0'));
  bytes += content;
  bytes.resize(base::align_up(bytes.size(), block));
  return bytes;
}

/// The bytes of a tar archive that unpacks to `tree` under `folder`. It names no owner and no time.
std::string make_archive(const Snapshot& tree, std::string_view folder) {
  std::string tar;
  for (const auto& [path, entry] : tree) {
    const std::string name = fmt::format("{}{}", folder, path);
    const bool is_link = entry.kind == SnapshotEntry::Kind::link;
    // As in GNU tar, a name that the header cannot hold is a member of its own before it.
    if (name.size() >= longest_name) tar += member('L', "long name", name + '\0');
    if (is_link && entry.content.size() >= longest_name) {
      tar += member('K', "long target", entry.content + '\0');
    }
    tar += is_link
               ? member('2', name, "", entry.content)
               : member(entry.kind == SnapshotEntry::Kind::file ? '0' : '5', name, entry.content);
  }
  return tar.append(2 * block, '\0');
}

/// Whether the regular file at `path` starts as such an archive does, after gunzip. Throws if it
/// cannot be opened.
bool is_archive_of(const std::string& path, std::string_view folder) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file{::gzopen(path.c_str(), "rbe"), ::gzclose};
  if (!file) throw base::system_error(errno, "open", path);
  std::string header(block, '\0');
  ::gzread(file.get(), header.data(), block);
  // zlib also reads a file that is not compressed, which it calls direct.
  return ::gzdirect(file.get()) == 0 && header.starts_with(fmt::format("{}/", folder));
}

/// No rule reads these, but they help with a bug report.
void read_extras(MachineFiles& files) {
  for (const char* name : {"stats", "peer_distance", "peer_affinity"}) {
    files.read(std::string{"/proc/driver/nvidia-fs/"} + name);
  }
  files.read("/proc/meminfo");
  files.read("/etc/os-release", [](auto text) { return lines_with(text, {"PRETTY_NAME="}); });
  files.read("/proc/cmdline", [](std::string_view text) {
    return lines_with(join(split_names(text, ' '), "\n"),
                      {"iommu", "pci=", "nvme_core.", "rootflags=data="});
  });
}

Redaction learn_names(const Examination& examination, const std::vector<Mount>& mounts) {
  const auto peek = [&](const char* path) {
    return examination.files.peek(path, base::mib).value_or("");
  };
  Redaction redaction;
  for (const char* file : {"/proc/sys/kernel/hostname", "/etc/hostname"}) {
    redaction.add_host(base::trim(peek(file)));
  }
  for (const std::string& line : split_names(peek("/etc/passwd"), '\n')) {
    const auto fields = base::split(line, ':');
    const unsigned id =
        fields.size() > 2 ? base::parse_integer<unsigned>(fields[2]).value_or(0) : 0;
    if (id >= 1000 && id != 65534) redaction.add_user(fields[0]);  // People, not services.
  }
  if (examination.is_live) {
    if (const passwd* self = ::getpwuid(::getuid())) redaction.add_user(self->pw_name);
    for (const char* variable : {"USER", "LOGNAME", "SUDO_USER"}) {
      if (const char* name = std::getenv(variable)) redaction.add_user(name);
    }
  }
  for (const Mount& mount : mounts) redaction.learn_from(mount.source + " " + mount.point);
  for (const auto& [key, value] : examination.facts.observed.values) redaction.learn_from(value);
  const CuFileSettings& settings = examination.facts.cufile.settings;
  redaction.learn_from(settings.text.value_or(""));
  for (const auto& [key, value] : settings.values) {
    for (const std::string& item : value.items) {
      if (key.ends_with("rdma_dev_addr_list")) redaction.add_host(item);
      if (names_a_secret(key)) redaction.add_secret(item);
    }
  }
  if (examination.facts.log) redaction.learn_from(examination.facts.log->text);
  return redaction;
}

std::string redacted(const Examination& examination, const Redaction& redaction) {
  std::string text;
  for (const auto& [key, value] : examination.facts.observed.values) {
    // The bundle has the file at the usual place.
    if (key == "env.CUFILE_ENV_PATH_JSON" && examination.facts.cufile.settings.text) continue;
    if (names_a_secret(key)) continue;
    if (key == "child.log") {
      text += Observations::line(key, redaction.log(value));
      continue;
    }
    const bool is_hardware = key.starts_with("gpu.") || key == "machine" || key.ends_with(".route");
    text += Observations::line(key, is_hardware ? value : redaction.text(value));
  }
  return text;
}

/// The flag is easily taken to name an input, as in `--bundle model.safetensors`.
void refuse_other_file(const std::string& path) {
  std::error_code error;
  const auto size = std::filesystem::file_size(path, error);
  if (error || size == 0 || is_archive_of(path, bundle_folder)) return;
  throw Error{{.code = ErrorCode::invalid_argument,
               .operation = "write a bundle to",
               .path = path,
               .cause = "that would replace a file which is not a bundle",
               .hint = "Give --bundle a new name, such as support.tar.gz"}};
}

Snapshot make_bundle(const Examination& examination) {
  MachineFiles files = examination.files;
  read_extras(files);
  const std::vector<Mount> mounts = parse_mounts(files.read(mount_table).value_or(""));
  const Redaction redaction = learn_names(examination, mounts);

  Snapshot tree = files.seen();
  for (auto& [path, entry] : tree) {
    // The other files hold only numbers and the kernel's own words.
    if (entry.kind == SnapshotEntry::Kind::file && path.starts_with("/proc/driver/")) {
      entry.content = without_identifiers(entry.content);
    }
  }
  const auto put = [&](const std::string& path, std::string text) {
    tree[path] = {SnapshotEntry::Kind::file, std::move(text)};
  };
  if (const auto table = files.resolve(mount_table)) {
    std::string lines;
    for (const Mount& mount : mounts) lines += format_mount(redaction.mount(mount));
    put(*table, lines);
  }
  const Facts& facts = examination.facts;
  if (const auto& text = facts.cufile.settings.text) {
    put("/etc/cufile.json", redacted_settings(*text, redaction));
  }
  if (facts.log) put(saved_log, redaction.log(facts.log->text));
  put(Observations::saved_at, redacted(examination, redaction));
  return tree;
}

}  // namespace

void write_bundle(const Examination& examination, const std::string& path) {
  refuse_other_file(path);
  const std::string archive = make_archive(make_bundle(examination), bundle_folder);
  const base::SignalsBlocked until_published;
  storage::Replacement replacement{path};
  const base::Descriptor file = replacement.create();
  gzFile packed = ::gzdopen(::dup(file.get()), "wb");  // zlib closes its descriptor.
  const bool is_written = ::gzfwrite(archive.data(), archive.size(), 1, packed) == 1;
  if (::gzclose(packed) != Z_OK || !is_written) throw base::system_error(errno, "write", path);
  replacement.publish(file);
}

}  // namespace headrace::cli::doctor
