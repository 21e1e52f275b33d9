#include "doctor/examination.hpp"

#include <fcntl.h>

#include <filesystem>

#include "base/size.hpp"
#include "base/system_error.hpp"
#include "doctor/facts/facts.hpp"
#include "doctor/live/observe.hpp"
#include "storage/local/open_file.hpp"

namespace headrace::cli::doctor {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t log_tail = 4 * base::mib;

std::string root_of(const std::string& sysroot) {
  std::error_code error;
  const fs::path root = fs::canonical(sysroot, error);
  if (error) throw base::system_error(sysroot.empty() ? ENOENT : error.value(), "examine", sysroot);
  if (!fs::is_directory(root, error)) {
    throw Error{{.code = ErrorCode::invalid_argument,
                 .operation = "examine",
                 .path = sysroot,
                 .cause = "--sysroot takes a folder",
                 .hint = "Unpack a bundle first, with `tar -xf`"}};
  }
  return fs::is_directory(root / bundle_folder, error) ? root / bundle_folder : root;
}

/// A saved machine has no working folder, so paths start at its root.
Names from_the_root(Names paths) {
  for (std::string& path : paths) {
    path = "/" + join(split_names(fs::path{"/" + path}.lexically_normal().native(), '/'), "/");
  }
  return paths;
}

/// With logging.dir set, cuFile writes one log for each process.
std::string newest_log_in(const fs::path& folder) {
  std::string newest;
  auto latest = fs::file_time_type::min();
  std::error_code error;
  for (fs::directory_iterator entry{folder, error}; !error && entry != end(entry);
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (!name.starts_with("cufile") || !name.ends_with(".log")) continue;
    std::error_code ignored;
    if (const auto time = entry->last_write_time(ignored); time > latest) {
      latest = time;
      newest = entry->path();
    }
  }
  return newest;
}

std::optional<Log> find_log(const Examination& examination) {
  if (!examination.is_live) {
    const auto text = examination.files.peek(saved_log, log_tail);
    return text ? std::optional{Log{saved_log, *text}} : std::nullopt;
  }
  const std::string folder = join(examination.facts.cufile.settings.items("logging.dir"), "");
  for (const std::string& path : Names{examination.facts.observed.text("env.CUFILE_LOGFILE_PATH"),
                                       newest_log_in(folder), "cufile.log"}) {
    if (const auto text = read_regular(path, log_tail)) return Log{path, *text};
  }
  return std::nullopt;
}

Log named_log(const std::string& path) {
  const storage::OpenFile readable{path, O_RDONLY};  // Throws if it cannot be read.
  return {.path = path, .text = read_regular(path, log_tail).value_or(""), .is_named = true};
}

}  // namespace

Examination examine(const ExaminationOptions& options) {
  const auto log = options.log ? std::optional{named_log(*options.log)} : std::nullopt;
  Examination examination{.is_live = !options.sysroot};
  Observations observed;
  Names paths;
  if (options.sysroot) {
    examination.files = MachineFiles{root_of(*options.sysroot)};
    observed.add_lines(examination.files.peek(Observations::saved_at, log_tail).value_or(""));
    paths = from_the_root(options.paths);
  } else {
    observed = observe(options.paths.empty() ? Names{"."} : options.paths,
                       std::chrono::seconds{options.timeout_seconds});
  }
  examination.facts = gather(examination.files, observed, paths);
  examination.facts.log = log ? log : find_log(examination);
  return examination;
}

}  // namespace headrace::cli::doctor
