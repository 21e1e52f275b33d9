#include "doctor/live/observe.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#include <cstdlib>
#include <deque>
#include <filesystem>

#include <fmt/core.h>

#include "base/size.hpp"
#include "base/system_error.hpp"
#include "doctor/facts/machine_files.hpp"
#include "doctor/live/trials.hpp"
#include "storage/local/open_file.hpp"

namespace headrace::diagnose {
namespace {

namespace fs = std::filesystem;

/// A new hidden folder that goes, with all it holds, at the end of the scope. cuFile opens files
/// again by name, so nameless ones will not do.
class ScratchFolder {
 public:
  explicit ScratchFolder(const fs::path& parent) : path_{parent / ".headrace-XXXXXX"} {
    if (::mkdtemp(path_.data()) == nullptr) path_.clear();
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() {
    std::error_code ignored;
    if (!path_.empty()) fs::remove_all(path_, ignored);
  }

  /// Empty if it could not be made.
  [[nodiscard]] const std::string& path() const noexcept { return path_; }

 private:
  std::string path_;
};

/// For a folder that cannot be written. The shallowest come first, and none from another mount.
std::string some_file_in(const fs::path& top) {
  struct stat home{};
  if (::stat(top.c_str(), &home) != 0) return "";
  int looks_left = 1000;
  for (std::deque<fs::path> folders{top}; !folders.empty() && looks_left > 0; folders.pop_front()) {
    std::error_code error;
    for (fs::directory_iterator entry{folders.front(), error};
         !error && entry != end(entry) && looks_left > 0; entry.increment(error), --looks_left) {
      struct stat status{};
      const char* const path = entry->path().c_str();
      if (::lstat(path, &status) != 0 || status.st_dev != home.st_dev) continue;
      if (S_ISDIR(status.st_mode)) folders.emplace_back(path);
      // The files of /proc and /sys have no blocks, and reading some of them acts on a device.
      const bool has_data = status.st_size >= 4096 && status.st_blocks > 0;
      if (S_ISREG(status.st_mode) && has_data && ::access(path, R_OK) == 0) return path;
    }
  }
  return "";
}

void observe_process(Observations& observed) {
  if (utsname system{}; ::uname(&system) == 0) observed.values["machine"] = system.machine;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    const std::string_view setting = *variable;
    const std::string_view name = setting.substr(0, setting.find('='));
    if (name.starts_with("CUFILE_") ||
        is_one_of(name, {"CUDA_VISIBLE_DEVICES", "HEADRACE_ROUTE"})) {
      observed.values[fmt::format("env.{}", name)] =
          setting.substr(std::min(name.size() + 1, setting.size()));
    }
  }
  const auto settings = observed.values.find("env.CUFILE_ENV_PATH_JSON");
  std::error_code ignored;
  if (settings != observed.values.end()) settings->second = fs::absolute(settings->second, ignored);
}

Names real_paths(const Names& paths) {
  Names real;
  for (const std::string& path : paths) {
    std::error_code error;
    const std::string found = fs::canonical(path, error);
    if (error) throw base::system_error(path.empty() ? ENOENT : error.value(), "examine", path);
    if (!fs::is_directory(found, error)) storage::refuse_irregular(path);
    if (!has(real, found)) real.push_back(found);
  }
  return real;
}

}  // namespace

Observations observe(const Names& paths, std::chrono::seconds time_limit) {
  Observations observed;
  observe_process(observed);
  const Names real = real_paths(paths);

  const SignalHold hold;
  std::deque<ScratchFolder> scratch;
  std::vector<Sample> samples;
  for (std::size_t i = 0; i < real.size(); ++i) {
    Sample sample{.key = fmt::format("path.{}", i)};
    observed.values[sample.key] = real[i];
    if (struct statx status{}; ::statx(AT_FDCWD, real[i].c_str(), 0, STATX_MNT_ID, &status) == 0 &&
                               (status.stx_mask & STATX_MNT_ID) != 0) {
      observed.values[sample.key + ".mount"] = std::to_string(status.stx_mnt_id);
    }
    std::error_code ignored;
    const bool is_folder = fs::is_directory(real[i], ignored);
    observed.values[sample.key + ".file"] = is_folder ? "0" : "1";
    if (is_folder) {
      sample.scratch = scratch.emplace_back(real[i]).path();
      if (sample.scratch.empty()) sample.file = some_file_in(real[i]);
    } else if (fs::file_size(real[i], ignored) > 0) {
      sample.file = real[i];
    }
    if (sample.scratch.empty() && sample.file.empty()) {
      observed.values[sample.key + ".untried"] =
          is_folder ? "the folder cannot be written, and has no file to read" : "the file is empty";
    } else {
      samples.push_back(std::move(sample));
    }
  }

  // cuFile's log says why it fell back. It goes to memory, and the user's own is left alone.
  const base::Descriptor log{::memfd_create("cufile.log", MFD_CLOEXEC)};
  const std::string log_path = fmt::format("/proc/{}/fd/{}", ::getpid(), log.get());
  const auto work = [&](const Tell& tell) {
    const bool can_log = ::access(log_path.c_str(), W_OK) == 0;
    ::setenv("CUFILE_LOGFILE_PATH", can_log ? log_path.c_str() : "/dev/null", 1);
    run_trials(samples, tell);
  };
  run_isolated(work, time_limit, hold, observed);
  observed.values["child.log"] = read_regular(log_path, 64 * base::kib).value_or("");
  return observed;
}

}  // namespace headrace::diagnose
