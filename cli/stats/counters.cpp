#include "stats/counters.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <set>
#include <tuple>

#include <fmt/core.h>

#include "base/descriptor.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "platform/system_files.hpp"
#include "transfer/counters/layout.hpp"

namespace headrace::cli::stats {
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
    throw refusal(id, ErrorCode::permission_denied, "only its owner and root may read them",
                  "Run this as that user, or with sudo. In a container, root needs CAP_SYS_PTRACE");
  }
  if (error) throw refusal(id, ErrorCode::not_found, "there is no such process");
  return links;
}

/// Empty unless the link leads to a sealed memfd that is not among those `seen`.
base::Descriptor open_sealed(const fs::path& link, std::set<ino_t>& seen) {
  // The link may lead anywhere by now, and opening a pipe or a device could hang or do harm.
  const base::Descriptor reference{::open(link.c_str(), O_PATH | O_CLOEXEC)};
  struct stat status{};
  if (!reference || ::fstat(reference.get(), &status) != 0 || !S_ISREG(status.st_mode)) return {};
  if (!seen.insert(status.st_ino).second) return {};
  base::Descriptor file{::open(reference.proc_path().c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)};
  const int seals = file ? ::fcntl(file.get(), F_GET_SEALS) : -1;
  return seals != -1 && (seals & F_SEAL_SHRINK) != 0 ? std::move(file) : base::Descriptor{};
}

/// A copy, unlike a mapping, cannot fault or change, and costs the other process no memory.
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

/// Calls `change` on each number of `row`, with the same number of `other`.
template <typename Change>
void combine(CounterRow& row, const CounterRow& other, const Change& change) {
  change(row.operations, other.operations);
  change(row.bytes, other.bytes);
  change(row.errors, other.errors);
  change(row.nanoseconds, other.nanoseconds);
  for (std::size_t i = 0; i < row.size_bytes.size(); ++i) {
    change(row.size_bytes[i], other.size_bytes[i]);
    change(row.latency_nanoseconds[i], other.latency_nanoseconds[i]);
  }
}

void merge(CounterRow row, std::vector<CounterRow>& rows) {
  const auto same = std::ranges::find_if(rows, std::bind_front(&CounterRow::has_key_of, &row));
  if (same == rows.end()) return rows.push_back(std::move(row));
  combine(*same, row, [](std::uint64_t& sum, std::uint64_t more) { sum += more; });
}

/// Returns whether the table is the process's own, and not one that it has inherited.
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
                  "Use the headrace command of the same release as that process");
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
  std::ranges::sort(process.rows, {}, [](const CounterRow& row) {
    return std::tie(row.device, row.route, row.direction);
  });
  return process;
}

/// "Reads Bandwidth(MiB/s)" becomes "reads_bandwidth_mib_s".
std::string name_from(std::string_view text) {
  std::string name;
  for (const char letter : base::lower_case(text)) {
    if ((letter >= 'a' && letter <= 'z') || (letter >= '0' && letter <= '9')) {
      name += letter;
    } else if (!name.empty() && !name.ends_with('_')) {
      name += '_';
    }
  }
  if (name.ends_with('_')) name.pop_back();
  return name;
}

void add(NvidiaFs::Numbers& numbers, std::string_view text, std::string_view value) {
  const auto number = base::parse_integer<std::uint64_t>(value);
  if (const std::string name = name_from(text); number && !name.empty()) numbers[name] = *number;
}

/// Adds each word that reads `key=number`.
void add_pairs(NvidiaFs::Numbers& numbers, std::string_view label, std::string_view text) {
  for (const std::string_view word : base::split(text, ' ')) {
    const std::size_t sign = word.find('=');
    if (sign == std::string_view::npos) continue;
    add(numbers, std::string{label}.append(" ").append(word.substr(0, sign)),
        word.substr(sign + 1));
  }
}

}  // namespace

Process read_process(pid_t id) {
  if (auto process = find_counters(id)) return std::move(*process);
  throw refusal(
      id, ErrorCode::not_found, "it publishes none",
      "Counters appear with a process's first Headrace transfer, unless memfd_create is blocked");
}

ProcessList read_all_processes() {
  ProcessList visible;
  std::size_t hidden = 0;
  std::error_code error;
  for (fs::directory_iterator entry{"/proc", error}; !error && entry != end(entry);
       entry.increment(error)) {
    const auto id = base::parse_integer<pid_t>(entry->path().filename().native());
    if (!id) continue;
    try {
      if (auto process = find_counters(*id)) visible.processes.push_back(std::move(*process));
    } catch (const Error& failure) {
      if (failure.code() == ErrorCode::permission_denied) ++hidden;
      if (failure.code() == ErrorCode::bad_format) visible.notes.emplace_back(failure.what());
    }
  }
  if (error) throw base::system_error(error.value(), "list the processes in", "/proc");
  if (hidden > 0) {
    visible.notes.push_back(
        fmt::format("you lack the permission to check {} of this machine's processes", hidden));
  }
  std::ranges::sort(visible.processes, {}, &Process::id);
  return visible;
}

CounterRow gain_since(const ProcessList& earlier, pid_t id, CounterRow row) {
  const auto process = std::ranges::find(earlier.processes, id, &Process::id);
  if (process == earlier.processes.end()) return row;
  const auto before =
      std::ranges::find_if(process->rows, std::bind_front(&CounterRow::has_key_of, &row));
  if (before == process->rows.end() || before->bytes > row.bytes) return row;

  combine(row, *before, [](std::uint64_t& now, std::uint64_t then) { now -= std::min(now, then); });
  return row;
}

std::optional<std::uint64_t> quantile_limit(const Histogram& histogram, double share) {
  const double total = std::accumulate(
      histogram.begin(), histogram.end(), 0.0,
      [](double sum, std::uint64_t count) { return sum + static_cast<double>(count); });
  double reached = 0;
  for (std::size_t bucket = 0; bucket < histogram.size(); ++bucket) {
    reached += static_cast<double>(histogram[bucket]);
    if (reached > 0 && reached >= share * total) return bucket_limit(bucket);
  }
  return std::nullopt;
}

std::optional<NvidiaFs> read_nvidia_fs(const platform::SystemFiles& system) {
  if (!system.exists("/proc/driver/nvidia-fs")) return std::nullopt;
  std::string text = system.read("/proc/driver/nvidia-fs/stats");
  std::ranges::replace(text, '\t', ' ');

  NvidiaFs found;
  for (const std::string_view line : base::split(text, '\n')) {
    const std::size_t colon = line.find(':');
    if (colon == std::string_view::npos) continue;
    const std::string_view label = line.substr(0, colon);
    const std::string_view rest = base::trim(line.substr(colon + 1));
    if (label.starts_with("GPU ")) {
      add_pairs(found.gpus[base::printable(base::split(line, ' ')[1])], "", rest);
    } else if (label == "IO stats" && rest.starts_with("Disabled")) {
      found.notes.emplace_back(
          "nvidia-fs is not counting reads and writes. To turn that on: "
          "echo 1 | sudo tee /sys/module/nvidia_fs/parameters/rw_stats_enabled");
    } else {
      add(found.counters, label, rest);
      add_pairs(found.counters, label, rest);
    }
  }
  if (found.counters.empty()) {
    found.notes.emplace_back(
        "nvidia-fs is loaded, but its counters are unknown: "
        "/proc/driver/nvidia-fs/stats is unreadable or garbled");
  }
  return found;
}

}  // namespace headrace::cli::stats
