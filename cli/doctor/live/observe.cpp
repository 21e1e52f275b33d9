#include "doctor/live/observe.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/utsname.h>

#include <csignal>
#include <cstdlib>
#include <deque>
#include <filesystem>

#include <fmt/core.h>

#include "base/child_process.hpp"
#include "base/size.hpp"
#include "base/system_error.hpp"
#include "doctor/facts/sources.hpp"
#include "platform/mounts.hpp"
#include "scratch.hpp"
#include "storage/local/open_file.hpp"

namespace headrace::cli::doctor {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view last_line = "end\n";

[[noreturn]] void run_as_child(const std::function<void(const Recorder&)>& work, int pipe) {
  ::setpgid(0, 0);
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core_file{};
  ::setrlimit(RLIMIT_CORE, &no_core_file);
  const int output = ::fcntl(pipe, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  ::close(pipe);
  const int nowhere = ::open("/dev/null", O_RDWR);
  for (const int standard : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) ::dup2(nowhere, standard);

  // A pipe keeps short writes whole, so threads need no lock.
  const auto send = [output](std::string_view text) {
    if (::write(output, text.data(), text.size()) < 0) ::_exit(1);
  };
  const Recorder record = [&](auto key, auto value) { send(Observations::line(key, value)); };
  try {
    work(record);
  } catch (const std::exception& error) {
    record("child.failure", fmt::format("failed: {}", error.what()));
  }
  send(last_line);
  ::close(output);  // The parent need not wait for the driver to shut down.
  ::_exit(0);
}

/// Runs `work` in a forked child, since drivers hang and crash on the very machines that need a
/// doctor. What it records is kept however it ends, and a bad end becomes `child.failure`.
void run_in_child(const std::function<void(const Recorder&)>& work, std::chrono::seconds time_limit,
                  Observations& observed) {
  std::optional<Cleanup> kill_descendants;
  const auto start = [&](const base::Descriptor& output) {
    const pid_t child = ::fork();
    if (child < 0) return child;
    if (child == 0) run_as_child(work, output.get());
    ::setpgid(child, child);  // Both processes do this, since either may run first.
    kill_descendants.emplace([child] { ::kill(-child, SIGKILL); });
    return child;
  };
  const auto [output, is_in_time, status] = base::supervise_child(start, time_limit);
  observed.add_lines(output);
  if (output.ends_with(last_line)) return;
  observed.values["child.failure"] = !is_in_time ? fmt::format("hung for {} s", time_limit.count())
                                     : WIFSIGNALED(status)
                                         ? fmt::format("crashed with signal {}", WTERMSIG(status))
                                         : "crashed";
}

/// Finds a file to read in a folder that cannot be written: the shallowest on the same mount.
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

  std::deque<Scratch> scratch;
  std::vector<TestPath> test_paths;
  for (std::size_t i = 0; i < real.size(); ++i) {
    TestPath test_path{.key = fmt::format("path.{}", i)};
    observed.values[test_path.key] = real[i];
    if (const auto mount = platform::mount_id(real[i])) {
      observed.values[test_path.key + ".mount"] = std::to_string(*mount);
    }
    std::error_code ignored;
    const bool is_folder = fs::is_directory(real[i], ignored);
    observed.values[test_path.key + ".file"] = is_folder ? "0" : "1";
    if (is_folder) {
      try {
        test_path.scratch = scratch.emplace_back(real[i], Scratch::Kind::folder).path();
      } catch (const Error&) {
        test_path.file = some_file_in(real[i]);
      }
    } else if (fs::file_size(real[i], ignored) > 0) {
      test_path.file = real[i];
    }
    if (test_path.scratch.empty() && test_path.file.empty()) {
      observed.values[test_path.key + ".untried"] =
          is_folder ? "the folder cannot be written, and has no file to read" : "the file is empty";
    } else {
      test_paths.push_back(std::move(test_path));
    }
  }

  // cuFile's log says why it fell back. It goes to memory, and the user's own is left alone.
  const base::Descriptor log{::memfd_create("cufile.log", MFD_CLOEXEC)};
  const std::string log_path = fmt::format("/proc/{}/fd/{}", ::getpid(), log.get());
  const auto work = [&](const Recorder& record) {
    const bool can_log = ::access(log_path.c_str(), W_OK) == 0;
    ::setenv("CUFILE_LOGFILE_PATH", can_log ? log_path.c_str() : "/dev/null", 1);
    run_test_transfers(test_paths, record);
  };
  run_in_child(work, time_limit, observed);
  observed.values["child.log"] = read_regular(log_path, 64 * base::kib).value_or("");
  return observed;
}

}  // namespace headrace::cli::doctor
