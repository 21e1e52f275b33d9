#include "stats/processes.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <tuple>

#include <fmt/core.h>

#include "base/descriptor.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "platform/system_files.hpp"
#include "transfer/counters/layout.hpp"

namespace headrace::monitor {
namespace {

namespace fs = std::filesystem;
namespace layout = transfer::counter_layout;

/// A process has one table for each copy of the library in it.
constexpr std::size_t most_tables = 16;

Error refusal(pid_t id, ErrorCode code, std::string cause, std::string hint = {}) {
  return Error{{.code = code,
                .operation = fmt::format("read the counters of process {}", id),
                .cause = std::move(cause),
                .hint = std::move(hint)}};
}

std::string read_about(pid_t id, std::string_view file) {
  return platform::SystemFiles{}.read(fmt::format("/proc/{}/{}", id, file));
}

/// What getpid gives in that process, which may be in a container.
pid_t own_id_of(pid_t id) {
  const std::string status = read_about(id, "status");
  for (const std::string_view line : base::split(status, '\n')) {
    if (!line.starts_with("NStgid:")) continue;
    return base::parse_integer<pid_t>(base::split(line, '\t').back()).value_or(id);
  }
  return id;
}

/// Whether it has no memory, like one that has ended but has not been waited for.
bool has_no_memory(pid_t id) {
  const std::string status = read_about(id, "status");
  return !status.empty() && status.find("\nVmSize:") == std::string::npos;
}

/// The process's descriptors that have the name of a table.
std::vector<fs::path> candidates_in(pid_t id) {
  const std::string wanted = fmt::format("/memfd:{} (deleted)", layout::memfd_name);
  std::vector<fs::path> links;
  std::error_code error;
  for (fs::directory_iterator entry{fmt::format("/proc/{}/fd", id), error};
       !error && entry != end(entry) && links.size() < most_tables; entry.increment(error)) {
    if (fs::read_symlink(entry->path(), error) == wanted) links.push_back(entry->path());
    if (error == std::errc::permission_denied) break;
  }
  // Root owns the descriptors of a process that is ending, so a refusal may mean only that.
  if (links.empty() && has_no_memory(id)) {
    throw refusal(id, ErrorCode::not_found, "it has ended, or is a thread of the kernel");
  }
  if (error == std::errc::permission_denied &&
      platform::SystemFiles{}.exists(fmt::format("/proc/{}", id))) {
    throw refusal(id, ErrorCode::permission_denied, "only its owner and root may",
                  "Run this as that user, or with sudo. In a container, root needs CAP_SYS_PTRACE");
  }
  if (error) throw refusal(id, ErrorCode::not_found, "there is no such process");
  return links;
}

/// Empty unless the link leads to a sealed memfd that is not among those `seen`.
base::Descriptor open_sealed(const fs::path& link, std::set<ino_t>& seen) {
  // The link may lead anywhere by now, and opening a pipe or a device could hang or do harm.
  const base::Descriptor place{::open(link.c_str(), O_PATH | O_CLOEXEC)};
  struct stat status{};
  if (!place || ::fstat(place.get(), &status) != 0 || !S_ISREG(status.st_mode)) return {};
  if (!seen.insert(status.st_ino).second) return {};
  base::Descriptor file{::open(place.proc_path().c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)};
  const int seals = file ? ::fcntl(file.get(), F_GET_SEALS) : -1;
  return seals != -1 && (seals & F_SEAL_SHRINK) != 0 ? std::move(file) : base::Descriptor{};
}

/// A copy, unlike a mapping, cannot fault, holds still, and costs the other process no memory.
template <typename Part>
bool copy_out(const base::Descriptor& file, Part& part) {
  const auto read = [&] { return ::pread(file.get(), &part, sizeof part, 0); };
  return base::uninterrupted(read) == static_cast<ssize_t>(sizeof part);
}

std::string pci_address_in(const layout::Block& block) {
  const std::string text{block.pci_address.begin(), std::ranges::find(block.pci_address, '\0')};
  const bool is_address = text.find_first_not_of("0123456789abcdefABCDEF:.") == std::string::npos;
  return is_address ? base::lower_case(text) : "";
}

void merge(Row row, std::vector<Row>& rows) {
  const auto same = std::ranges::find_if(rows, std::bind_front(&Row::has_key_of, &row));
  if (same == rows.end()) return rows.push_back(std::move(row));
  same->operations += row.operations;
  same->bytes += row.bytes;
  same->errors += row.errors;
  same->nanoseconds += row.nanoseconds;
  for (std::size_t i = 0; i < row.size_bytes.size(); ++i) {
    same->size_bytes[i] += row.size_bytes[i];
    same->latency_nanoseconds[i] += row.latency_nanoseconds[i];
  }
}

/// Gives whether the table is the process's own, and not one that it has inherited.
bool add_table(const base::Descriptor& file, Process& process) {
  const auto damaged = [&] {
    return refusal(process.id, ErrorCode::bad_format, "they are damaged");
  };
  layout::Header header{};
  if (!copy_out(file, header) || header.magic != layout::magic) throw damaged();
  if (header.process != own_id_of(process.id)) return false;
  if (header.version != layout::version) {
    throw refusal(process.id, ErrorCode::bad_format,
                  fmt::format("their layout is version {}, and this program reads version {}",
                              header.version, layout::version),
                  "Use the headrace command of the release that it runs");
  }
  const auto table = std::make_unique<layout::Table>();
  if (!copy_out(file, *table)) throw damaged();
  for (std::size_t index = 0; index < layout::device_count; ++index) {
    layout::Block& block = table->blocks[index];
    for (const Counters& counters : layout::used_rows(block, layout::device_of(index))) {
      layout::Row& row = layout::row_of(block, counters.route, counters.direction);
      merge({counters, layout::total_of(row).nanoseconds, pci_address_in(block)}, process.rows);
    }
  }
  return true;
}

std::optional<Process> find_counters(pid_t id) {
  Process process{.id = id};
  bool publishes = false;
  std::set<ino_t> seen;
  for (const fs::path& link : candidates_in(id)) {
    if (const base::Descriptor file = open_sealed(link, seen))
      publishes |= add_table(file, process);
  }
  if (!publishes) return std::nullopt;
  process.name = base::trim(read_about(id, "comm"));
  std::ranges::sort(process.rows, {},
                    [](const Row& row) { return std::tie(row.device, row.route, row.direction); });
  return process;
}

}  // namespace

Process read_process(pid_t id) {
  if (auto process = find_counters(id)) return std::move(*process);
  throw refusal(
      id, ErrorCode::not_found, "it publishes none",
      "A process does so from its first Headrace transfer, unless memfd_create is blocked");
}

Census take_census() {
  Census census;
  std::size_t hidden = 0;
  std::error_code error;
  for (fs::directory_iterator entry{"/proc", error}; !error && entry != end(entry);
       entry.increment(error)) {
    const auto id = base::parse_integer<pid_t>(entry->path().filename().native());
    if (!id) continue;
    try {
      if (auto process = find_counters(*id)) census.processes.push_back(std::move(*process));
    } catch (const Error& failure) {
      if (failure.code() == ErrorCode::permission_denied) ++hidden;
      if (failure.code() == ErrorCode::bad_format) census.notes.emplace_back(failure.what());
    }
  }
  if (error) throw base::system_error(error.value(), "list the processes in", "/proc");
  if (hidden > 0) {
    census.notes.push_back(
        fmt::format("this user may not look into {} of this machine's processes", hidden));
  }
  std::ranges::sort(census.processes, {}, &Process::id);
  return census;
}

}  // namespace headrace::monitor
