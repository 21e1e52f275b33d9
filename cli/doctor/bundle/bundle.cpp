#include "doctor/bundle/bundle.hpp"

#include <pwd.h>

#include <cstdlib>
#include <filesystem>

#include "base/size.hpp"
#include "base/system_error.hpp"
#include "doctor/bundle/archive.hpp"
#include "doctor/bundle/redacted_settings.hpp"
#include "doctor/bundle/redaction.hpp"
#include "doctor/live/signal_hold.hpp"
#include "doctor/secrets.hpp"
#include "storage/local/replacement.hpp"

namespace headrace::diagnose {
namespace {

/// No rule reads these, but whoever gives support asks for them.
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
  for (const auto& [key, value] : examination.observed.values) redaction.learn_from(value);
  const Settings& settings = examination.facts.cufile.settings;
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
  for (const auto& [key, value] : examination.observed.values) {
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

}  // namespace

Snapshot make_bundle(const Examination& examination) {
  MachineFiles files = examination.files;
  read_extras(files);
  const std::vector<Mount> mounts = parse_mounts(files.read(mount_table).value_or(""));
  const Redaction redaction = learn_names(examination, mounts);

  Snapshot tree = files.seen();
  for (auto& [path, entry] : tree) {
    // The other files hold only numbers and the kernel's own words.
    if (entry.kind == Entry::Kind::file && path.starts_with("/proc/driver/")) {
      entry.content = without_identifiers(entry.content);
    }
  }
  const auto put = [&](const std::string& path, std::string text) {
    tree[path] = {Entry::Kind::file, std::move(text)};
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

void write_bundle(const Examination& examination, const std::string& path) {
  refuse_other_file(path);
  const std::string archive = make_archive(make_bundle(examination), bundle_folder);
  const SignalHold hold;
  storage::Replacement replacement{path};
  const base::Descriptor file = replacement.create();
  for (std::string_view left = archive; !left.empty();) {
    const ssize_t written = ::write(file.get(), left.data(), left.size());
    if (written <= 0) throw base::system_error(written == 0 ? ENOSPC : errno, "write", path);
    left.remove_prefix(static_cast<std::size_t>(written));
  }
  replacement.publish(file);
}

}  // namespace headrace::diagnose
